"""Runs both notebooks in a Jupyter kernel. `run_notebooks.py` does so with real installations."""

import os
import shutil

import pytest

from tests.cloud.images import create_images
from tests.cloud.notebook_kernel import (
    COLAB_MODULES,
    PROJECT,
    assert_shows_images,
    execute_notebook,
    get_error,
    read_rows,
)
from tests.servers.cloud_storage import SECRET, read_directory

TRAIN_OPTIONS = {"steps": 60, "batch_size": 16}
COMPETITION = "kaggle://competitions/shades"


def add_python_path(directory):
    os.environ["PYTHONPATH"] += f"{os.pathsep}{directory}"


@pytest.fixture
def colab_root(kaggle, tmp_path):
    add_python_path(PROJECT / "tests/servers/fake_pip")
    add_python_path(COLAB_MODULES)
    os.environ["COLAB_RELEASE_TAG"] = "test"
    shutil.copytree(
        PROJECT / "requirements", tmp_path / "content/drive/MyDrive/shardline/requirements"
    )
    return tmp_path


@pytest.fixture
def kaggle_root(kaggle, files, tmp_path):
    kaggle.input_root = tmp_path / "kaggle/input"
    os.environ.update(kaggle.get_notebook_environment(), FAKE_PIP_PYTHON_VERSION="3.12")
    add_python_path(PROJECT / "tests/servers/fake_pip")
    sample_submission = {"sample_submission.csv": b"id,label\nb,dark\na,dark\n"}
    kaggle.add_version("competitions/shades", files | sample_submission)
    kaggle.mount("competitions/shades", "competitions/shades")
    shutil.copytree(
        PROJECT / "requirements", kaggle.input_root / "datasets/alice/my-copy/requirements"
    )
    return tmp_path


@pytest.fixture
def files(tmp_path):
    contents = read_directory(create_images(tmp_path / "images" / "train", 200, 8).parent)
    contents["test/a.png"] = contents.pop("train/dark/0.png")
    contents["test/b.png"] = contents.pop("train/light/1.png")
    return contents


def test_colab_trains_on_private_kaggle_dataset(colab_root, kaggle, files):
    kaggle.add_version("alice/shades", files, private=True)
    os.environ["COLAB_SECRET_KAGGLE_API_TOKEN"] = os.environ.pop("KAGGLE_API_TOKEN")
    parameters = {"DATA": "kaggle://alice/shades", "TRAIN_OPTIONS": TRAIN_OPTIONS}
    notebook = execute_notebook("colab", colab_root, parameters)
    assert_shows_images(notebook)
    run = colab_root / "content/drive/MyDrive/shardline-runs/shades"
    labels = dict(read_rows(run / "predictions.csv")[1:])
    assert labels.keys() == files.keys()
    assert (labels["test/a.png"], labels["test/b.png"]) == ("dark", "light")
    assert kaggle.download_count == 1
    assert SECRET not in str(notebook)
    assert not any(SECRET.encode() in data for data in read_directory(run).values())


def test_colab_ignores_secret_timeout_and_stops_without_tpu(colab_root, kaggle):
    os.environ["COLAB_PAGE_CLOSED"] = "1"
    notebook = execute_notebook("colab", colab_root, {"DATA": "kaggle://alice/shades"})
    assert "no TPU" in get_error(notebook) and not kaggle.proxy.requests


def test_kaggle_copy_predicts_offline_on_other_python_version(kaggle_root, kaggle):
    working_directory = kaggle_root / "kaggle/working"
    expected_rows = [["id", "label"], ["b", "light"], ["a", "dark"]]
    parameters = {"DATA": COMPETITION, "TRAIN_OPTIONS": TRAIN_OPTIONS}
    assert_shows_images(execute_notebook("kaggle", kaggle_root, parameters))
    assert read_rows(working_directory / "submission.csv") == expected_rows

    (kaggle.input_root / "notebooks/alice").mkdir(parents=True)
    working_directory.rename(kaggle.input_root / "notebooks/alice/training")
    shutil.rmtree(os.environ["SHARDLINE_CACHE"])
    os.environ.update(FAKE_PIP_OFFLINE="1", FAKE_PIP_PYTHON_VERSION="3.13")
    assert not get_error(execute_notebook("kaggle", kaggle_root, {"DATA": COMPETITION}))
    assert read_rows(working_directory / "submission.csv") == expected_rows
    assert not (working_directory / "run").exists() and not kaggle.proxy.requests


@pytest.mark.parametrize(
    ("environment", "expected_error"),
    [({"FAKE_PIP_OFFLINE": "1"}, "the package index is unreachable"), ({}, "no TPU")],
)
def test_kaggle_stops_at_first_failed_step(kaggle_root, environment, expected_error):
    notebook = execute_notebook("kaggle", kaggle_root, {"DATA": COMPETITION}, environment)
    assert expected_error in get_error(notebook)
    assert not (kaggle_root / "kaggle/working/run").exists()
