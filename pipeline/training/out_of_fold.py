"""Stores each fold's validation outputs, and scores them together."""

import io
import math
from typing import Any

import numpy as np

from image_shards import storage
from image_shards.dataset import Split
from pipeline.engines.factory import import_keras
from pipeline.runs.directory import get_fold_directory, read_config
from pipeline.runs.files import (
    FOLD_OUTPUTS_FILE,
    METRICS_FILE,
    is_file_intact,
    read_json,
    write_json,
)
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import MetricAccumulator
from pipeline.tasks.registry import create_task
from pipeline.training.report.writers import write_folds_report
from pipeline.types import Batch
from pipeline.utils.csv_writer import open_csv_writer

PREDICTIONS_FILE = "oof_predictions.csv"


def save_fold_outputs(run: str, outputs: Batch, split: Split, is_excluded: np.ndarray) -> None:
    """Stores the `MetricAccumulator.get_outputs` of the examples of `split` that were scored."""
    if "id" in outputs:
        # The loader numbers records that have no id, from 0 in every fold.
        has_id = [bool(shard.layout.id_key) for shard in split.shards]
        has_id_by_row = np.repeat(has_id, [shard.example_count for shard in split.shards])
        ids = np.where(has_id_by_row[~is_excluded], outputs["id"].astype(str), "")
        outputs = outputs | {"id": ids, "is_excluded": is_excluded}
    with storage.write_atomically(storage.join(run, FOLD_OUTPUTS_FILE)) as local_path:
        np.savez(local_path, **outputs)


def read_fold_outputs(run: str, task: Task) -> Batch:
    data = storage.read_bytes(storage.join(run, FOLD_OUTPUTS_FILE))
    outputs = dict(np.load(io.BytesIO(data)))
    if "loss" not in outputs:  # Earlier versions stored only the logits.
        import_keras()
        from keras import ops

        logits, labels = (ops.convert_to_tensor(outputs[name]) for name in ("logits", "label"))
        losses = ops.convert_to_numpy(task.compute_loss(logits, ops.cast(labels, "int32")))
        outputs["loss"] = losses.reshape(len(losses), -1).sum(axis=1)
    return outputs


def score_folds(run: str, fold_count: int, should_write: bool) -> dict[str, Any]:
    """Scores all out-of-fold predictions as one split, and returns the content of metrics.json."""
    directories = [get_fold_directory(run, index) for index in range(fold_count)]
    config = read_config(directories[0])
    task, metric = create_task(config), config.settings.metric
    folds = [read_fold_outputs(directory, task) for directory in directories]
    accumulator = _accumulate_folds(task, folds)
    if (fitted_task := task.fit_postprocessing(accumulator, metric)) != task:
        task, accumulator = fitted_task, _accumulate_folds(fitted_task, folds)
    metrics = {
        "metric": metric,
        "folds": [read_json(path, METRICS_FILE)["validation"][metric] for path in directories],
        "cross_validation": accumulator.compute_metrics(),
    }
    if task.parameters:
        metrics["task_parameters"] = task.parameters
    if is_file_intact(run, METRICS_FILE) and _is_same_result(
        stored := read_json(run, METRICS_FILE), metrics
    ):
        metrics = stored
    if should_write:
        if "id" in folds[0]:
            _write_predictions(storage.join(run, PREDICTIONS_FILE), task, folds)
        write_folds_report(run, directories, task, accumulator)
        write_json(run, METRICS_FILE, metrics)
    return metrics


def _is_same_result(stored: dict[str, Any], metrics: dict[str, Any]) -> bool:
    """A finished run keeps its stored figures, which another version may round differently."""
    losses = [x.get("cross_validation", {}).get("loss", math.nan) for x in (stored, metrics)]
    return stored.get("folds") == metrics["folds"] and math.isclose(*losses, rel_tol=1e-5)


def _accumulate_folds(task: Task, folds: list[Batch]) -> MetricAccumulator:
    accumulator = task.create_accumulator()
    for outputs in folds:
        accumulator.add_batch(outputs)
    return accumulator


def _write_predictions(path: str, task: Task, folds: list[Batch]) -> None:
    start_index = 0  # Folds are consecutive parts of train, so `predict` gives the same indices.
    with open_csv_writer(path) as write_row:
        write_row(task.get_table_header(["id", "fold"], probabilities=True))
        for fold_index, outputs in enumerate(folds):
            is_excluded = outputs.get("is_excluded", np.zeros(len(outputs["id"]), bool))
            indices = (start_index + np.flatnonzero(~is_excluded)).tolist()
            start_index += len(is_excluded)
            predictions = task.get_scored_predictions(outputs).astype(np.float32)
            for image_id, index, prediction in zip(
                outputs["id"], indices, predictions, strict=True
            ):
                for row in task.format_table_rows(prediction, probabilities=True):
                    write_row([str(image_id) or index, fold_index, *row])
