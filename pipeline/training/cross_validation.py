"""Trains every fold of `--fold=all`."""

import time
from dataclasses import replace
from typing import Any

from image_shards.dataset import Dataset, RecordOptions
from image_shards.errors import UserError
from image_shards.loading import get_fold_count
from pipeline.config.options import select_options
from pipeline.runs.directory import (
    check_unused,
    get_fold_directory,
    list_fold_runs,
    read_config,
)
from pipeline.training.out_of_fold import score_folds
from pipeline.training.resolution import RunRequest, resolve_new_run, resolve_run
from pipeline.training.runner import run_training

# Defaults that could differ between folds, or between versions of Shardline.
SHARED_DEFAULTS = (
    "model",
    "pretrained",
    "freeze",
    "head_steps",
    "layer_decay",
    "metric",
    "augment",
)


def select_fold(request: RunRequest, fold_index: int) -> RunRequest:
    options = request.options | {"fold": fold_index}
    if source := options.pop("resume_from", None):
        if not (started_folds := list_fold_runs(source)):
            raise UserError(f"--resume_from={source} holds no folds. Name a --fold=all directory.")
        if fold_index < len(started_folds):
            options["resume_from"] = started_folds[fold_index]
    return replace(request, options=options)


def train_all_folds(request: RunRequest, directory: str, dataset: Dataset | None) -> dict[str, Any]:
    """Returns the out-of-fold metrics. `dataset` is that of fold 0, if it has been opened."""
    if not list_fold_runs(directory):
        check_unused(directory)
    # A stored fold knows --folds, if this command omits it.
    first_run = resolve_run(select_fold(request, 0), get_fold_directory(directory, 0), dataset)
    fold_count = get_fold_count(request.data, **select_options(RecordOptions, first_run.requested))
    if not first_run.stored:
        first_run.check_new_run()
        _check_init_from(request, fold_count, first_run.dataset)
    for index in range(fold_count):
        now = time.monotonic()
        deadline = now + (request.deadline - now) / (fold_count - index)
        fold_request = replace(select_fold(request, index), deadline=deadline)
        dataset = first_run.dataset if index == 0 else None
        result = run_training(
            fold_request, get_fold_directory(directory, index), dataset, directory
        )
        if index == 0:  # The others follow it, also where a resumed command omits options.
            config = read_config(get_fold_directory(directory, 0))
            settings = config.settings.to_options()
            shared: Any = {name: x for name, x in settings.items() if name in SHARED_DEFAULTS}
            request = replace(request, options={**config.overrides, **shared, **request.options})
    return score_folds(directory, fold_count, should_write=result.is_chief)


def _check_init_from(request: RunRequest, fold_count: int, first_dataset: Dataset) -> None:
    """Refuses an `--init_from` that a later fold cannot use, before the first one trains."""
    if not (source := request.options.get("init_from")):
        return
    if (source_count := len(list_fold_runs(source))) not in (0, fold_count):
        raise UserError(
            f"--init_from={source} holds {source_count} folds, but this run has {fold_count}. "
            "Finish that run, or use the same --folds for both."
        )
    for index in range(fold_count):
        run = resolve_new_run(select_fold(request, index), first_dataset if index == 0 else None)
        run.find_exclusions(run.collect_inherited())
