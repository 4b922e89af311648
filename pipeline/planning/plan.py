"""Resolves everything about a run that is known before a framework is loaded."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from image_shards.dataset import Dataset, ImageSpec
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.config.options import (
    SettingOptions,
    TrainOptions,
    parse_image_size,
)
from pipeline.config.settings import Settings
from pipeline.devices.selection import DeviceConfig
from pipeline.planning.batch_size import BatchPlan, estimate_activation_count, plan_batch
from pipeline.planning.datasets import sample_training_labels
from pipeline.planning.defaults import choose_model, choose_schedule, has_constant_features
from pipeline.runs.config import RunConfig
from pipeline.runs.directory import get_fold_directory, list_fold_runs, read_config
from pipeline.runs.model_io import get_input_spec
from pipeline.tasks.base import Task
from pipeline.tasks.registry import create_task
from pipeline.utils.plugins import is_plugin

FEATURE_EXAMPLE_BYTES = 2**24  # Gives a batch of 32 on a CPU, so that an epoch has many steps.
STEPS_PER_EXECUTION = 32


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    task: Task
    devices: DeviceConfig
    batch: BatchPlan
    settings: Settings
    image: ImageSpec
    precision: str
    steps_per_execution: int
    checkpoint_every: int | None
    profile: bool
    callbacks: list[str]  # References to the user's Keras callbacks.

    def to_json(self, dataset: Dataset) -> dict[str, Any]:
        return {
            "accelerator": self.devices.accelerator.name,
            "simulated": self.devices.simulated,
            "backend": self.devices.backend,
            "replicas": self.devices.replica_count,
            "steps_per_execution": self.steps_per_execution,
            "precision": self.precision,
            "task": dataset.task,
            "image": [self.image.height, self.image.width, self.image.channels],
            **self.settings.to_options(),
        }

    def describe(self, dataset: Dataset, uses_own_schedule: bool = False) -> str:
        """`uses_own_schedule` is for a user's optimizer, which planning does not import."""
        settings, image = self.settings, self.image
        rate = f"at {settings.learning_rate:g} with {settings.schedule}"
        output_name = "classes" if self.task.predicts_probabilities else "targets"
        initial_weights = settings.init_from or settings.pretrained or "random weights"
        return (
            f"{self.devices.describe()}, batch {self.batch.size}, {self.precision}.\n"
            f"{settings.model}{' (frozen)' * settings.freeze} from {initial_weights} on "
            f"{dataset.splits['train'].example_count:,} images of {image.height}x{image.width}, "
            f"{len(dataset.classes)} {output_name}, {dataset.task.replace('_', ' ')}: "
            f"{settings.steps} steps in {settings.epochs} epoch{'s' * (settings.epochs > 1)}, "
            f"{settings.optimizer} {'with its own' if uses_own_schedule else rate} schedule, "
            f"augment {settings.augment}."
        )


def create_plan(
    requested: SettingOptions,
    options: TrainOptions,
    dataset: Dataset,
    devices: DeviceConfig,
    stored: RunConfig | None,
    batch: BatchPlan | None = None,
    activation_count: int | None = None,
) -> TrainingPlan:
    """Resolves the settings, or takes those of a stored run.

    Args:
        requested: The user's options over the recipe's.
        options: Supplies the options that may change when a run is resumed.
        dataset: The training data.
        devices: Where the run will train.
        stored: The configuration of the run that is resumed, if any.
        batch: Replaces the planned batch, as after an out-of-memory error.
        activation_count: The values stored for one example, if measured from the model's graph.
    """
    train = dataset.splits.get("train")
    if not train or not train.example_count or not train.is_labeled:
        raise UserError(
            f"--data has no labeled train split. Its splits: {', '.join(dataset.splits)}."
        )
    precision = options.get("precision", devices.precision)
    if stored:
        settings, image = stored.settings, stored.image
        batch = batch or _plan_stored_batch(settings.batch_size, devices)
    else:
        requested, image = resolve_init_from(requested), dataset.image
        if image_size := parse_image_size(requested):
            image = replace(image, height=image_size[0], width=image_size[1])
        if is_plugin(optimizer := requested.get("optimizer", "")):
            requested = requested | {"optimizer": "adamw", "weight_decay": 0.0}  # For its defaults.
        requested_options = _get_inherited_options(requested) | requested
        model = choose_model(requested_options, dataset, image, devices.accelerator.kind == "cpu")
        if batch is None:
            count = activation_count or estimate_activation_count(
                model.options,
                get_input_spec(image, requested.get("crop_size")),
                len(dataset.classes),
            )
            byte_count = count * (2 if precision == "bfloat16" else 4)
            if has_constant_features(model.options, create_task(dataset).is_per_pixel):
                byte_count = FEATURE_EXAMPLE_BYTES
            size = requested.get("batch_size")
            batch = plan_batch(devices, train.example_count, byte_count, size)
            if size and size != batch.size:
                logger.info(
                    f"Batch {size} is rounded to {batch.size}, a multiple of {batch.multiple}."
                )
        settings = choose_schedule(model, dataset, batch.size)
        if is_plugin(optimizer):
            if requested.get("layer_decay", 1) < 1:
                raise UserError(f"--layer_decay needs adamw or sgd, not --optimizer={optimizer}.")
            settings = replace(settings, optimizer=optimizer, layer_decay=1.0)
    task = (
        replace(create_task(stored), loss=settings.loss) if stored else _fit_task(dataset, settings)
    )
    return TrainingPlan(
        task=task,
        devices=devices,
        batch=batch,
        settings=settings,
        image=image,
        precision=precision,
        steps_per_execution=options.get("steps_per_execution", STEPS_PER_EXECUTION),
        checkpoint_every=options.get("checkpoint_every"),
        profile=options.get("profile", False),
        callbacks=options.get("callbacks", []),
    )


def resolve_init_from(options: SettingOptions) -> SettingOptions:
    """With a `--fold=all` directory as `--init_from`, each fold starts from the same fold."""
    source = options.get("init_from")
    if source and "fold" in options and list_fold_runs(source):
        return options | {"init_from": get_fold_directory(source, int(options["fold"]))}
    return options


def _get_inherited_options(requested: SettingOptions) -> SettingOptions:
    """The architecture of the `--init_from` run, and how its backbone was trained."""
    if "init_from" not in requested:
        return {}
    settings = read_config(requested["init_from"]).settings
    options: SettingOptions = {"model": settings.model}
    if settings.backbone:
        options["backbone"] = settings.backbone
    has_same_model = requested.get("model", settings.model) == settings.model
    if has_same_model and requested.keys().isdisjoint(("freeze", "head_steps", "layer_decay")):
        options |= {"freeze": settings.freeze, "layer_decay": settings.layer_decay}
    return options


def _fit_task(dataset: Dataset, settings: Settings) -> Task:
    task = replace(create_task(dataset, settings.task), loss=settings.loss)
    task = task.fit_targets(partial(sample_training_labels, dataset))
    task.check_settings(settings)
    return task


def _plan_stored_batch(batch_size: int, devices: DeviceConfig) -> BatchPlan:
    if batch_size % (replica_count := devices.replica_count):
        raise UserError(
            f"The run's batch size, {batch_size}, is not a multiple of {replica_count} replicas. "
            f"Resume it with --max_devices={math.gcd(batch_size, devices.device_count)}."
        )
    return BatchPlan(batch_size, replica_count, replica_count, is_fixed=True)
