"""Errors, help and imports of the `python -m` commands."""

import json

import pytest

from tests.pipeline import helpers


def test_command_reports_a_user_error_without_a_traceback():
    process = helpers.start_python("-m", "pipeline.train", "--data=/no/such/directory")
    output, stderr = process.communicate()
    assert (process.returncode, output) == (1, "")
    assert stderr == "Error: /no/such/directory does not exist. Check the path.\n"


@pytest.mark.parametrize("command", ["train", "evaluate", "predict", "export"])
def test_help_imports_no_framework(command):
    process = helpers.start_python("-X", "importtime", "-m", f"pipeline.{command}", "--help")
    output, imports = process.communicate()
    assert "--run" in output or "--steps_per_execution" in output
    assert not {"keras", "tensorflow", "jax"} & set(imports.split())


def test_command_skips_optional_packages_but_leaves_them_importable():
    script = """
import gc, sys
from pipeline.utils.cli import run_command
from pipeline.engines.factory import import_tensorflow
def main():
    import_tensorflow().keras.Model
    skipped = "sklearn" not in sys.modules
    import sklearn
    return [skipped, gc.isenabled()]
run_command(main)
"""
    process = helpers.start_python("-c", script, env={"KERAS_BACKEND": "tensorflow"})
    assert json.loads(helpers.wait_for_output(process)) == [True, True]
