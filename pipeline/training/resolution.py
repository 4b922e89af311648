"""Matches a training request with what its output directory holds. Nothing here writes."""

import glob
import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from image_shards import storage
from image_shards.dataset import Dataset
from image_shards.errors import UserError
from image_shards.loading import is_tfrecord_data
from pipeline.config.options import SettingOptions, TrainOptions, select_options
from pipeline.config.recipes import merge_recipe
from pipeline.devices.selection import DeviceConfig
from pipeline.lineage.ancestry import create_lineage, move_examples
from pipeline.lineage.exclusions import find_training_exclusions
from pipeline.lineage.files import Lineage
from pipeline.planning.batch_size import BatchPlan
from pipeline.planning.datasets import check_stored_size, open_training_data
from pipeline.planning.plan import TrainingPlan, create_plan, resolve_init_from
from pipeline.runs.config import RunConfig, find_config
from pipeline.runs.directory import (
    check_same_run,
    check_unused,
    get_fold_directory,
    has_results,
    read_config,
)
from pipeline.tasks.registry import create_task


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `train`, for one fold at most."""

    data: list[str]
    options: TrainOptions
    devices: DeviceConfig
    deadline: float  # On the monotonic clock.

    @cached_property
    def overrides(self) -> SettingOptions:
        overrides: SettingOptions = select_options(SettingOptions, self.options)
        return overrides


@dataclass(frozen=True)
class ResolvedRun:
    request: RunRequest
    requested: SettingOptions  # The overrides, over the recipe, over any stored settings.
    dataset: Dataset
    stored: RunConfig | None = None  # Of the run to resume.

    def create_plan(
        self,
        devices: DeviceConfig,
        batch: BatchPlan | None = None,
        activation_count: int | None = None,
    ) -> TrainingPlan:
        options = self.request.options
        return create_plan(
            self.requested, options, self.dataset, devices, self.stored, batch, activation_count
        )

    def check_new_run(self) -> None:
        """Raises UserError for invalid settings, before any framework is imported."""
        self.create_plan(self.request.devices, BatchPlan(1, 1, 1, is_fixed=True))
        # Other data is converted at the training size.
        if "image_size" in self.requested and any(map(is_tfrecord_data, self.request.data)):
            check_stored_size(self.requested, self.dataset)

    def collect_inherited(self) -> Lineage:
        """The examples that the `--init_from` run and its ancestors trained on."""
        source = resolve_init_from(self.requested).get("init_from")
        return create_lineage(
            source,
            self.request.data,
            self.dataset,
            is_fold="fold" in self.requested,
            has_extra_data="extra_train_data" in self.requested,
        )

    def find_exclusions(self, lineage: Lineage) -> dict[str, np.ndarray]:
        """For each split that is evaluated, marks the examples that are in `lineage`."""
        options = self.requested
        dataset = move_examples(self.dataset, lineage)
        exclusions = find_training_exclusions(lineage, dataset, "fold" in options)
        needs_validation = "fold" in options or options.get("patience")
        if needs_validation and "validation" in exclusions and exclusions["validation"].all():
            flag = f"--fold={options['fold']}" if "fold" in options else "--patience"
            raise UserError(
                f"{flag} needs validation examples, but --init_from or its ancestors trained on "
                "all or nearly all of them, or other training data repeats them. Start from a run "
                "that "
                "held them out, such as a --fold=all directory with the same folds."
            )
        return exclusions


def resolve_new_run(request: RunRequest, dataset: Dataset | None = None) -> ResolvedRun:
    requested = merge_recipe(request.overrides)
    return ResolvedRun(request, requested, dataset or open_training_data(request.data, requested))


def resolve_run(request: RunRequest, directory: str, dataset: Dataset | None = None) -> ResolvedRun:
    """Finds the stored run that `request` resumes, if there is one.

    Args:
        request: The arguments of `train`.
        directory: The run directory.
        dataset: The data of `request`, if it has already been opened.

    Raises:
        UserError: `directory` holds another run, or other files.
    """
    if not (stored := find_config(directory)):
        check_unused(directory)
    if not stored or not has_results(directory):
        if "resume_from" not in request.options:
            return resolve_new_run(request, dataset)
        stored = read_config(directory := request.options["resume_from"])
    # Settings that select the data, such as the fold, need not be repeated.
    requested = stored.settings.to_options() | merge_recipe(request.overrides)
    if not dataset or dataset.fingerprint != stored.data_fingerprint:
        dataset = open_training_data(request.data, requested, stored)
    check_same_run(directory, stored, request.overrides, dataset, request.data)
    return ResolvedRun(request, requested, dataset, stored)


def choose_default_directory(
    data: list[str], options: TrainOptions, fold: str, dataset: Dataset
) -> str:
    """A directory named by a hash of the options and the data, so that the same call resumes."""
    name = Path(options.get("recipe") or options.get("model") or data[0]).stem
    prefix = storage.join("runs", f"{re.sub('[:#]', '-', name)}-")

    def get_path(fingerprint: str) -> str:
        identity = [select_options(SettingOptions, options), fold, fingerprint]
        identity += [options.get("simulate"), options.get("max_minutes")]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return prefix + digest[:8]

    directory = get_path(dataset.fingerprint)
    # Under the defaults of an earlier version, the same source had another fingerprint.
    for path in () if os.path.exists(directory) else sorted(glob.glob(glob.escape(prefix) + "*")):
        with suppress(UserError):
            stored = read_config(get_fold_directory(path, 0) if fold == "all" else path)
            # Only 0.1.0 cropped by default, but it stretched images with masks.
            may_be_released = stored.image.resize == "crop" or create_task(stored).is_per_pixel
            if may_be_released and path == get_path(stored.data_fingerprint):
                stored_data = open_training_data(data, stored.settings.to_options(), stored)
                if stored_data.fingerprint == stored.data_fingerprint:
                    return path
    return directory
