import csv

import pytest

from image_shards.errors import UserError
from pipeline.tasks.registry import TASKS
from pipeline.tasks.single_label import SingleLabelTask
from shardline import evaluate, predict, train
from tests.pipeline import helpers


class ConstantLossTask(SingleLabelTask):
    def compute_loss(self, logits, labels, class_weights=None, label_smoothing=0.0):
        return 0 * logits[:, 0] + 7

    def format_label(self, probabilities):
        return super().format_label(probabilities).upper()


def test_new_task_needs_only_a_class_and_a_registry_entry(shards, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "constant", ConstantLossTask)
    metrics = train(
        shards, run := tmp_path / "run", task="constant", model=helpers.LINEAR_MODEL, steps=1
    )
    assert metrics["test"]["loss"] == evaluate(run, shards)["loss"] == 7
    with open(predict(run, shards, tmp_path / "predictions.csv")) as file:
        assert {row["label"].isupper() for row in csv.DictReader(file)} == {True}


def test_task_that_does_not_suit_the_labels_is_refused(shards):
    with pytest.raises(UserError, match="needs regression labels, but --data has single_label"):
        train(shards, task="regression", dry_run=True)
