"""The requirements, the installed package, and the network guard of the tests."""

import configparser
import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from shardline.__main__ import COMMANDS
from tests.pipeline.helpers import write_class_directories

ROOT = Path(__file__).parent.parent
PACKAGE_DIRECTORIES = {
    "image_models": ROOT / "models/image_models",
    "image_shards": ROOT / "datasets/image_shards",
    **{name: ROOT / name for name in ("pipeline", "shardline", "tools")},
}
USER_MODELS = """
import keras

def build(shape, classes):
    pixels = keras.Input(shape, dtype="uint8")
    x = keras.layers.Flatten()(keras.layers.Rescaling(1 / 255)(pixels))
    return keras.Model(pixels, keras.layers.Dense(classes)(x))
"""
IMPORT_ALL_MODULES = """
import importlib, pkgutil, sys
for name in sys.argv[1:]:
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        print(importlib.import_module(module.name).__file__)
"""


def run_process(*command, **settings):
    """Returns the standard output."""
    return subprocess.check_output(list(map(str, command)), text=True, **settings)


def read_setup_options():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    return setup["options"]


def list_files(directory):
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def parse_requirements(text):
    """The requirement specifiers in `text`, with those of the files that it includes."""
    requirements = set()
    for line in filter(None, (line.partition("#")[0].strip() for line in text.splitlines())):
        if line.startswith("-r "):
            requirements |= parse_requirements((ROOT / "requirements" / line[3:]).read_text())
        else:
            requirements.add(line)
    return requirements


@pytest.mark.parametrize(
    ("platform", "expected_omissions"),
    [
        ("colab", {"tensorflow", "tensorflow-datasets", "importlib-resources"}),
        ("kaggle", {"tensorflow"}),
        ("tpu-vm", {"tensorflow"}),
    ],
)
def test_platform_requirements_cover_install_requires(platform, expected_omissions):
    required = parse_requirements(read_setup_options()["install_requires"])
    listed = parse_requirements(f"-r {platform}.txt\n-r no-deps.txt")
    assert {Requirement(line).name for line in required - listed} == expected_omissions


def test_colab_requirements_install_no_tensorflow():
    names = {Requirement(line).name for line in parse_requirements("-r colab.txt")}
    assert "jax" in names
    # KerasHub depends on tensorflow-text, which depends on TensorFlow.
    assert not [name for name in names if name.startswith(("tensorflow", "keras-hub"))]


def test_setup_lists_every_package():
    expected = {
        ".".join(path.parent.relative_to(directory.parent).parts)
        for directory in PACKAGE_DIRECTORIES.values()
        for path in directory.rglob("*.py")
    }
    assert set(read_setup_options()["packages"].split()) == expected


def test_installed_wheel_runs_beside_a_users_models_module(tmp_path):
    """One test, so that the wheel is built once however the tests are distributed."""
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    clone, site = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignore), tmp_path / "site"
    flags = ("--no-deps", "--no-build-isolation", "--no-index", "--target", site)
    run_process(sys.executable, "-m", "pip", "install", *flags, clone)
    names = {path.name for path in site.iterdir() if "-" not in path.name}
    assert names == {*PACKAGE_DIRECTORIES, "bin"}
    for name, directory in PACKAGE_DIRECTORIES.items():
        assert list_files(site / name) == list_files(clone / directory.relative_to(ROOT))

    directory = write_class_directories(tmp_path / "project/photos", train=12, test=3).parent
    (directory / "models.py").write_text(USER_MODELS)
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"}
    run_python = partial(run_process, sys.executable, cwd=directory, env=environment)
    run_shardline = partial(run_process, site / "bin/shardline", cwd=directory, env=environment)

    files = run_python("-c", IMPORT_ALL_MODULES, *PACKAGE_DIRECTORIES).splitlines()
    top_level_files = {site / name / "__init__.py" for name in PACKAGE_DIRECTORIES}
    assert set(map(Path, files)) == set(site.glob("*/**/*.py")) - top_level_files

    assert "blue, green, red" in run_shardline("convert", "--source=photos", "--output=shards")
    flags = ("--data=shards", "--output=run", "--model=models:build", "--steps=2")
    assert json.loads(run_shardline("train", *flags))["steps"] == 2
    run_python("-m", "pipeline.predict", "--run=run", "--data=photos/test")
    assert len((directory / "predictions.csv").read_text().splitlines()) == 1 + 3
    shutil.copytree(directory / "run", directory / "copy")
    assert "test_accuracy" in run_shardline("compare", "run", "copy")
    plan = run_python("-m", "shardline", "train", "--recipe=cifar10_94", "--dry_run")
    assert json.loads(plan)["model"] == "quicknet_medium"
    for name, (module, _) in COMMANDS.items():
        assert run_shardline(name, "--help") == run_python("-m", module, "--help") != ""

    # In a clone, `datasets/` must not shadow Hugging Face's package of that name.
    (site / "datasets").mkdir()
    (site / "datasets/__init__.py").write_text("OWNER = 'another package'")
    script = "import datasets; print(datasets.OWNER)"
    assert run_python("-c", script, cwd=ROOT) == "another package\n"


def test_network_guard_rejects_and_logs_a_non_loopback_host(outside_requests):
    # Raising the audit event directly tests the guard without a DNS lookup.
    with pytest.raises(ConnectionRefusedError):
        sys.audit("socket.getaddrinfo", "outside.invalid", 80, 0, 0, 0)
    assert "outside.invalid" in outside_requests.read_text()
    outside_requests.write_text("")
    assert socket.getaddrinfo("localhost", 80)
