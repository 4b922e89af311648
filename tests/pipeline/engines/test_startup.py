"""Framework start-up failures, each in a new process."""

import os
import subprocess
import sys

import pytest

BUSY_TPU_SCRIPT = """
import jax, jax.extend, jaxlib.xla_client
from image_shards.errors import UserError
from pipeline.devices.detection import create_tpu
from pipeline.devices.selection import DeviceConfig
from pipeline.engines import jax_startup

BUSY = "open(/dev/vfio/0): Device or resource busy"

def create_client():
    if errors:
        raise RuntimeError(errors.pop())
    return jaxlib.xla_client.make_cpu_client()

jax.extend.backend.register_backend_factory("tpu", create_client, fail_quietly=False)
jax_startup.BUSY_POLL_SECONDS = 0
for errors, timeout in [(["No driver"] * 2, 600), ([BUSY] * 2, 0), ([BUSY] * 2, 600)]:
    jax.extend.backend.clear_backends()
    jax_startup.BUSY_TIMEOUT_SECONDS = timeout
    try:
        print(len(jax_startup.initialize_jax(DeviceConfig(create_tpu("v5e", 1), "jax", 1))))
    except UserError:
        print("error")
"""


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_jax_retries_only_a_busy_tpu_until_timeout():
    process = run_python(BUSY_TPU_SCRIPT, JAX_PLATFORMS="")
    assert process.stdout.split() == ["error", "error", "1"], process.stderr


@pytest.mark.parametrize(
    ("last_statement", "is_shown"),
    [("pass", False), ("raise ImportError", True), ("os.kill(os.getpid(), 9)", True)],
)
def test_tensorflow_import_output_is_shown_only_on_failure(tmp_path, last_statement, is_shown):
    module = f"import os\nos.write(2, b'native log')\n{last_statement}\n"
    (tmp_path / "tensorflow.py").write_text(module)
    process = run_python(
        "from pipeline.engines.factory import import_tensorflow; import_tensorflow()",
        PYTHONPATH=f"{os.environ['PYTHONPATH']}{os.pathsep}{tmp_path}",
    )
    assert ("native log" in process.stderr) == bool(process.returncode) == is_shown
