"""Reads the settings, scores and history of a run, or of all folds of a run."""

import csv
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from image_shards import storage
from pipeline.runs.config import RunConfig
from pipeline.runs.directory import list_fold_runs, read_config, read_metrics
from pipeline.runs.history import HISTORY_FILE
from pipeline.types import EpochRecord, Metrics


@dataclass(frozen=True)
class RunSummary:
    """What a comparison shows of one run.

    Attributes:
        config: With folds, that of the first.
        history: With folds, each epoch's mean over the folds that reached it.
        validation: With folds, the out-of-fold metrics. Empty if there are none, as is `test`.
        steps: With folds, their sum. None if the run is unfinished, as is `seconds`.
    """

    config: RunConfig
    history: list[EpochRecord]
    validation: Metrics
    test: Metrics
    steps: int | None
    seconds: float | None
    fold_count: int


def read_summary(run: str) -> RunSummary:
    """Raises UserError if `run` is not a run directory."""
    folds = list_fold_runs(run)
    config, metrics = read_config(folds[0] if folds else run), read_metrics(run) or {}
    parts = [read_metrics(fold) or {} for fold in folds] or [metrics]
    is_finished = bool(metrics) and all(parts)
    return RunSummary(
        config,
        _average_histories([read_history(directory) for directory in folds or [run]]),
        metrics.get("cross_validation" if folds else "validation", {}),
        metrics.get("test", {}),
        sum(part["steps"] for part in parts) if is_finished else None,
        sum(part["training_seconds"] for part in parts) if is_finished else None,
        len(folds),
    )


def read_history(run: str) -> list[EpochRecord]:
    """The rows of history.csv without their empty cells. Empty before the first epoch ends."""
    try:
        lines = storage.read_bytes(storage.join(run, HISTORY_FILE)).decode().splitlines()
    except FileNotFoundError:
        return []
    return [{key: float(x) for key, x in row.items() if x} for row in csv.DictReader(lines)]


def _average_histories(histories: list[list[EpochRecord]]) -> list[EpochRecord]:
    values: dict[float, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for history in histories:
        for record in history:
            for key, value in record.items():
                values[record["epoch"]][key].append(value)
    return [{key: fmean(x) for key, x in record.items()} for record in values.values()]
