"""Datasets and runs that a release stored must open without loss in every later version."""

import csv
import hashlib
import json
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from image_shards.dataset import ImageSpec
from image_shards.inspection.verify import verify_dataset
from image_shards.loading import open_dataset
from pipeline.evaluate import evaluate
from pipeline.planning.datasets import open_training_data
from pipeline.predict import predict
from pipeline.runs.directory import read_config
from pipeline.train import train
from tests.image_shards.helpers import write_files
from tests.pipeline.helpers import read_history
from tests.released.changed_sources import SOURCES

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    INDEX = json.load(archive.extractfile("./index.json"))
UNFINISHED_RUNS = [name for name in INDEX["data"] if name.startswith("unfinished")]
FINISHED_RUNS = [name for name in INDEX["data"] if name not in UNFINISHED_RUNS]


@pytest.fixture(autouse=True)
def extract_archive(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path / "cache"))


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


@pytest.mark.parametrize(("path", "fingerprint"), INDEX["fingerprints"].items())
def test_dataset_opens_with_its_released_fingerprint(path, fingerprint):
    # Sources without masks were cropped by default.
    is_cropped = path.startswith("sources/") and path != "sources/masks"
    dataset = open_dataset(path, resize="crop" if is_cropped else None)
    assert dataset.fingerprint == fingerprint
    assert len(dataset.classes) == 3
    assert verify_dataset(dataset) == {"external/kaggle": 90, "external/tfds": 12}.get(path, 60)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_reproduces_its_predictions(name):
    has_probabilities = name != "segmentation"
    predict(f"runs/{name}", INDEX["data"][name], "actual.csv", probabilities=has_probabilities)
    actual, expected = read_rows("actual.csv"), read_rows(f"predictions/{name}.csv")
    if not has_probabilities:
        assert actual == expected
        return
    assert actual[0] == expected[0]
    assert [row[:2] for row in actual] == [row[:2] for row in expected]
    actual, expected = (np.array(rows)[1:, 2:].astype(float) for rows in (actual, expected))
    # The release decoded external JPEG records with another library.
    np.testing.assert_allclose(actual, expected, atol=0.01 if name == "external" else 1e-4)


@pytest.mark.parametrize("name", ["single_label", "multi_label", "segmentation", "from_source"])
def test_finished_run_reproduces_its_validation_score(name):
    expected = read_metrics(f"runs/{name}")["validation"]
    actual = evaluate(f"runs/{name}", INDEX["data"][name])
    assert (actual["split"], actual["examples"]) == ("validation", expected["examples"])
    assert actual["loss"] == pytest.approx(expected["loss"], abs=1e-4)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_finished_run_is_not_trained_again(name):
    expected = read_metrics(run := f"runs/{name}")
    train(INDEX["data"][name], run, **({"fold": "all"} if name == "folds" else {}))
    assert read_metrics(run) == expected


@pytest.mark.parametrize("name", UNFINISHED_RUNS)
def test_unfinished_run_resumes(name, capsys):
    earlier_history = read_history(f"runs/{name}")
    metrics = train(INDEX["data"][name], f"runs/{name}")
    assert "The order of examples changes from step 20 on" in capsys.readouterr().err
    assert (metrics["steps"], metrics["validation"]["examples"]) == (32, 6)
    assert metrics["validation"]["accuracy"] > 0.8
    # Newer versions add columns, which are empty in the earlier rows.
    history = [{k: x for k, x in row.items() if x} for row in read_history(f"runs/{name}")]
    assert (history[: len(earlier_history)], len(history)) == (earlier_history, 8)


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [  # As 0.1.0 converted them.
        ("near_duplicates", "a306df07fe14fbea"),
        ("ten_bit_files", "c740831132bac37b"),
        ("ten_bit_array", "8068a1ae9ece1a91"),
        ("missing_labels", "ecc1fa7dd4186b90"),
        ("prices", "f7a6c8bae002947e"),
        ("table_against_folders", "4bad9cc1010ebf7a"),
        ("wide_masks", "1d42ef92cdbc36e6"),
    ],
)
def test_run_reopens_its_source_as_the_release_converted_it(name, fingerprint):
    has_masks = name == "wide_masks"
    stored = replace(
        read_config("runs/unfinished_from_source"),
        task="segmentation" if has_masks else "single_label",
        image=ImageSpec(16, 16, 1, "stretch") if has_masks else ImageSpec(12, 12, 1, "crop"),
        data_fingerprint=fingerprint,
    )
    dataset = open_training_data(
        [write_files("source", SOURCES[name]())], stored.settings.to_options(), stored
    )
    assert (dataset.fingerprint, dataset.image) == (fingerprint, stored.image)


def test_run_in_its_default_directory_is_found_although_the_default_fingerprint_changed():
    stored, source = read_config("runs/unfinished_from_source"), "sources/mixed_sizes"
    identity = json.dumps(
        [stored.overrides, "", stored.data_fingerprint, None, None], sort_keys=True
    )
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    run = shutil.move(
        "runs/unfinished_from_source", f"runs/released_models-build_classifier-{digest}"
    )
    assert train(source, dry_run=True, **stored.overrides)["output"] == run
    Path(source, "red/2.jpg").unlink()
    assert train(source, dry_run=True, **stored.overrides)["output"] != run
