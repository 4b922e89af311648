"""python -m tests.cloud.run_notebooks DIRECTORY

Runs both notebooks with real pip installations, in new environments that have each platform's
Python and package versions. The model is a pretrained ResNet-18. It needs the network, and
python3.12 and python3.13 on the PATH. The executed notebooks are saved in DIRECTORY.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from PIL import Image

from tests.cloud.images import create_images
from tests.cloud.notebook_kernel import (
    COLAB_MODULES,
    PROJECT,
    assert_shows_images,
    execute_notebook,
    get_error,
    read_rows,
)

PLATFORMS = {
    "colab": ("3.13", "jax==0.11.2 keras==3.15.1 numpy==2.4.6 protobuf==7.37.* kaggle==2.0.2"),
    "kaggle-tpu": ("3.12", "jax==0.10.2 tensorflow-cpu==2.20.*"),
    "kaggle-cpu": ("3.13", "tensorflow-cpu==2.20.*"),
}
TRAIN_OPTIONS = {"model": "resnet18", "steps": 30, "batch_size": 16}
# The kernel reaches the package index and the pretrained weights, and no other host.
NETWORK_ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "http_proxy": "http://127.0.0.1:9",
    "https_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1,pypi.org,files.pythonhosted.org,huggingface.co,hf.co",
}


def create_environment(root, platform):
    """Returns the interpreter of a new environment that resembles the image of `platform`."""
    version, packages = PLATFORMS[platform]
    directory, uv = root / f"venv-{platform}", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.check_call([*uv, "venv", "--no-python-downloads", "--python", version, directory])
    python = directory / "bin/python"
    packages = ["pip", "ipykernel", *packages.split()]
    subprocess.check_call([*uv, "pip", "install", "--python", python, *packages])
    return python


def copy_project(destination):
    names = subprocess.check_output(["git", "ls-files"], cwd=PROJECT, text=True).splitlines()
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PROJECT / name, destination / name)


def create_competition(directory):
    create_images(directory / "train", count=100, side=32)
    for path in directory.rglob("*.png"):  # More contrast, so that a few steps learn the classes.
        Image.open(path).point(lambda value: value // 4 + 192 * (value >= 128)).save(path)
    (directory / "test").mkdir()
    (directory / "train/dark/0.png").rename(directory / "test/a.png")
    (directory / "train/light/1.png").rename(directory / "test/b.png")
    (directory / "sample_submission.csv").write_text("id,label\nb,dark\na,dark\n")


def run_on_platform(platform, root, data, environment, output_directory):
    python, home = create_environment(root, platform), root / f"home-{platform}"
    home.mkdir()
    caches = {name: str(home / name) for name in ("SHARDLINE_CACHE", "HF_HOME", "KERAS_HOME")}
    parameters = {"DATA": data, "TRAIN_OPTIONS": TRAIN_OPTIONS}
    name = platform.partition("-")[0]
    notebook = execute_notebook(
        name, root, parameters, NETWORK_ENVIRONMENT | caches | environment, python
    )
    nbformat.write(notebook, output_directory / f"{platform}.ipynb")
    print(f"{platform}: {get_error(notebook) or 'every cell ran'}", flush=True)
    return notebook


def check_colab(root, output_directory):
    drive = root / "content/drive/MyDrive"
    copy_project(drive / "shardline")
    create_competition(drive / "shades")
    environment = {"COLAB_RELEASE_TAG": "test", "PYTHONPATH": str(COLAB_MODULES)}
    assert_shows_images(
        run_on_platform("colab", root, str(drive / "shades"), environment, output_directory)
    )
    labels = dict(read_rows(drive / "shardline-runs/shades/predictions.csv"))
    assert (labels["test/a.png"], labels["test/b.png"]) == ("dark", "light")


def check_kaggle(root, output_directory):
    input_root, working_directory = root / "kaggle/input", root / "kaggle/working"
    copy_project(input_root / "datasets/alice/shardline")
    create_competition(input_root / "competitions/shades")
    data = "kaggle://competitions/shades"
    expected_rows = [["id", "label"], ["b", "light"], ["a", "dark"]]
    environment = {
        "KAGGLE_KERNEL_RUN_TYPE": "Batch",
        "KAGGLE_CACHE_MOUNT_FOLDER": str(input_root),
        "KERAS_BACKEND": "jax",
    }
    assert_shows_images(run_on_platform("kaggle-tpu", root, data, environment, output_directory))
    assert read_rows(working_directory / "submission.csv") == expected_rows

    (input_root / "notebooks/alice").mkdir(parents=True)
    working_directory.rename(input_root / "notebooks/alice/training")
    (connection_log := root / "blocked-connections").touch()
    environment |= {
        "KERAS_BACKEND": "tensorflow",
        "PYTHONPATH": str(PROJECT / "tests/offline"),
        "OUTSIDE_REQUESTS_LOG": str(connection_log),
        "PIP_FIND_LINKS": "",
        "no_proxy": "127.0.0.1",
    }
    assert not get_error(run_on_platform("kaggle-cpu", root, data, environment, output_directory))
    assert read_rows(working_directory / "submission.csv") == expected_rows
    assert not connection_log.read_text()


if __name__ == "__main__":
    (output_directory := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for check in (check_colab, check_kaggle):
        with tempfile.TemporaryDirectory() as root:
            check(Path(root), output_directory)
