"""The files of a run directory, and the directories that train rejects."""

import json
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from image_shards.errors import UserError
from pipeline.runs.model_io import load_model
from pipeline.train import train
from tests.pipeline import helpers


def test_finished_run_contains_every_output_file(finished_run):
    names = {
        "model.weights.h5",
        "config.json",
        "history.csv",
        "report.html",
        "checkpoints",
    }
    assert names < set(os.listdir(finished_run))
    metrics = json.loads((finished_run / "metrics.json").read_text())
    assert (metrics["steps"], metrics["batch_size"], metrics["replicas"]) == (20, 32, 1)
    assert (metrics["validation"]["examples"], metrics["test"]["examples"]) == (30, 21)
    assert metrics["test"]["accuracy"] > 0.9
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("val_loss")
    assert [event.step for event in events] == [5, 10, 15, 20]
    assert [e.value for e in events] == pytest.approx(
        [float(r["val_loss"]) for r in helpers.read_history(finished_run)]
    )


def test_finished_run_is_not_modified_and_rejects_other_settings(finished_run, shards, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in finished_run.rglob("*")}
    assert (
        train(shards, finished_run, model="quicknet_tiny", epochs=4, max_minutes=5)["steps"] == 20
    )
    with pytest.raises(UserError, match="--epochs=5, where the run has 4; --seed=1, where"):
        train(shards, finished_run, epochs=5, seed=1)
    with pytest.raises(UserError, match="--data holds other examples"):
        train(helpers.create_shards(tmp_path, train=9, test=3), finished_run)
    assert before == {path: path.stat().st_mtime_ns for path in finished_run.rglob("*")}


def test_train_rejects_a_directory_that_is_not_a_run(shards, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not a Shardline run"):
        train(shards, tmp_path)
    assert os.listdir(tmp_path) == ["config.json"]


def test_load_model_rejects_a_newer_format(tmp_path):
    (tmp_path / "config.json").write_text('{"shardline_run_format": 99}')
    with pytest.raises(UserError, match="newer Shardline"):
        load_model(tmp_path)
