"""Executes the notebooks in a Jupyter kernel, with the platforms' directories below a root."""

import csv
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

PROJECT = Path(__file__).parents[2]
COLAB_MODULES = PROJECT / "tests/servers/colab_notebook"


def execute_notebook(name, root, parameters, environment=None, python=sys.executable):
    """Runs cells until one fails, as Run All does, and returns the notebook with its outputs.

    Args:
        name: "colab" or "kaggle".
        root: The directory that replaces `/` in /content/ and /kaggle/.
        parameters: Values for the variables that the parameters cell assigns.
        environment: Variables to add to the kernel's environment.
        python: The kernel's interpreter.
    """
    notebook = nbformat.read(PROJECT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = re.sub(r"/(kaggle|content)/", rf"{root}/\1/", cell.source)
        for key, value in (
            parameters.items() if "parameters" in cell.metadata.get("tags", []) else ()
        ):
            cell.source, count = re.subn(rf"(?m)^{key} = .*", f"{key} = {value!r}", cell.source)
            assert count == 1, key

    class InterpreterSpecManager(KernelSpecManager):
        def get_kernel_spec(self, kernel_name):
            command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            return KernelSpec(argv=command, language="python")

    working_directory = root / {"colab": "content", "kaggle": "kaggle/working"}[name]
    working_directory.mkdir(parents=True, exist_ok=True)
    manager = AsyncKernelManager(kernel_spec_manager=InterpreterSpecManager())
    variables = os.environ | {"IPYTHONDIR": str(root / "ipython")} | (environment or {})
    with suppress(CellExecutionError):
        NotebookClient(notebook, manager, startup_timeout=600).execute(
            cwd=working_directory, env=variables, cleanup_kc=True
        )
    return notebook


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def get_error(notebook):
    """Returns the type and message of the exception that stopped `notebook`, or None."""
    errors = (output for output in list_outputs(notebook) if output.output_type == "error")
    return next((f"{error.ename}: {error.evalue}" for error in errors), None)


def assert_shows_images(notebook):
    """Asserts that `notebook` ran to its end, and displayed the data, report and predictions."""
    assert not get_error(notebook), get_error(notebook)
    for cell in [cell for cell in notebook.cells if cell.cell_type == "code"][-3:]:
        pages = [output.get("data", {}).get("text/html", "") for output in cell.outputs]
        assert any("data:image/" in page or "<iframe" in page for page in pages), cell.source


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))
