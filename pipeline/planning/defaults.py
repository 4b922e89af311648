"""Settings that follow from the dataset, for whatever the user and the recipe leave open."""

import math
import re
from functools import partial

from image_models.spec import ModelSpec
from image_shards.dataset import Dataset, ImageSpec
from image_shards.errors import UserError
from pipeline.augmentation.registry import parse_augmentations
from pipeline.config.options import SettingOptions
from pipeline.config.settings import Settings
from pipeline.planning.datasets import sample_training_labels
from pipeline.planning.model_selection import ModelSelection, select_model
from pipeline.tasks.registry import create_task
from pipeline.utils.plugins import is_plugin

SMALL_SIDE = 64
# The learning rate at a batch of 128. It follows the square root of the batch size.
LEARNING_RATES = {"muon": 0.24 * math.sqrt(128 / 2000), "adamw": 2e-3, "sgd": 0.1}
INIT_FROM_FACTOR = 0.5
SIDED_WORDS = ("left", "right", "clockwise", "anticlockwise", "counterclockwise")
OPPOSITE_SIDES = {"left": "right", "east": "west"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def choose_model(
    requested: SettingOptions, dataset: Dataset, image: ImageSpec, on_cpu: bool
) -> ModelSelection:
    """Resolves every option that does not depend on the batch size."""
    task = create_task(dataset, requested.get("task"))
    is_small = min(image.height, image.width) <= SMALL_SIDE
    model_options, spec = select_model(requested, task.is_per_pixel, is_small, on_cpu)
    # Muon is tuned for cross-entropy from random weights, and diverges on squared errors.
    has_standard_loss = task.predicts_probabilities and not is_plugin(requested.get("loss", ""))
    is_tuned = has_standard_loss and "init_from" not in requested
    optimizer = requested.get("optimizer", spec.default_optimizer if is_tuned else "adamw")
    augment = ("flip," if _may_flip(dataset, image) else "") + (
        "shift" if is_small else "scale,colour"
    )
    options: SettingOptions = {
        "optimizer": optimizer,
        "schedule": "linear" if optimizer == "muon" else "cosine",
        "warmup": 0.0 if optimizer == "muon" else 0.1,
        "weight_decay": {"muon": 0.0, "adamw": 0.05, "sgd": 5e-3}[optimizer],
        "label_smoothing": 0.0 if "loss" in requested else task.default_label_smoothing,
        "weight_averaging": 0.0,
        "balance_classes": False,
        "augment": "none" if model_options["freeze"] and not task.is_per_pixel else augment,
        "test_augment": "none",
        "metric": requested.get("metric")
        or task.choose_default_metric(partial(sample_training_labels, dataset)),
        "patience": 0,
        "seed": 0,
    }
    options |= requested | model_options
    _check_combination(options, spec, dataset)
    return ModelSelection(options, spec)


def has_constant_features(options: SettingOptions, is_per_pixel: bool) -> bool:
    """Whether the backbone gives one vector for an image, the same in every epoch."""
    return options["freeze"] and not is_per_pixel and not parse_augmentations(options["augment"])


def choose_head_learning_rate(spec: ModelSpec, batch_size: int) -> float:
    """AdamW's peak learning rate for a linear layer on frozen features."""
    return spec.fine_tuning.head_rate * math.sqrt(batch_size / 128)


def choose_schedule(model: ModelSelection, dataset: Dataset, batch_size: int) -> Settings:
    """The length of the run and its learning rate, once the batch size is known."""
    settings, task = model.options, create_task(dataset, model.options.get("task"))
    example_count = dataset.splits["train"].example_count
    fine_tuning = model.spec.fine_tuning
    is_fine_tuning = settings["pretrained"] != "none" or "init_from" in settings
    steps_per_epoch = settings.get("steps_per_epoch", math.ceil(example_count / batch_size))
    if schedule := task.default_schedule:
        epoch_count, min_steps = schedule
    elif has_constant_features(settings, task.is_per_pixel):
        epoch_count, min_steps = 10, 300
    elif is_fine_tuning:
        epoch_count, min_steps = 5, 100
    else:
        epoch_count, min_steps = (4, 200) if settings["optimizer"] == "muon" else (15, 300)
    default_steps = max(
        epoch_count * math.ceil(example_count / batch_size), min(min_steps, 4 * example_count)
    )
    epochs = settings.get("epochs", math.ceil(default_steps / steps_per_epoch))
    steps = settings.get("steps", epochs * steps_per_epoch)
    rate = LEARNING_RATES[settings["optimizer"]] * math.sqrt(batch_size / 128)
    if settings["freeze"]:
        if settings["optimizer"] == "adamw" and not task.is_per_pixel:
            rate = choose_head_learning_rate(model.spec, batch_size)
    elif "init_from" in settings:
        rate *= INIT_FROM_FACTOR
        if fine_tuning.fits_head_first and settings["optimizer"] == "adamw":
            rate = min(rate, fine_tuning.max_rate)
    elif is_fine_tuning and settings["optimizer"] == "adamw":
        rate = min(rate * fine_tuning.rate_scale, fine_tuning.max_rate)
    settings = settings | {
        "batch_size": batch_size,
        "steps_per_epoch": steps_per_epoch,
        "steps": steps,
        "epochs": math.ceil(steps / steps_per_epoch),
        "learning_rate": settings.get("learning_rate", float(f"{rate:.3g}")),
    }
    return Settings.from_options(settings)


def _may_flip(dataset: Dataset, image: ImageSpec) -> bool:
    """A mirror image keeps its class in photographs, but not in writing, signs or scans."""
    is_small = min(image.height, image.width) <= 2 * SMALL_SIDE
    has_symbols = is_small and all(len(name) == 1 or name.isdigit() for name in dataset.classes)
    return image.channels == 3 and not has_symbols and not _has_sided_classes(dataset.classes)


def _has_sided_classes(classes: tuple[str, ...]) -> bool:
    """Whether a name has a word such as `left`, or two differ by one, as `turnleft` does."""
    words = {word.lower() for name in classes for word in _WORD.findall(name)}
    names = {name.lower() for name in classes}
    return not words.isdisjoint(SIDED_WORDS) or any(
        side in name and name.replace(side, opposite) in names
        for name in names
        for side, opposite in OPPOSITE_SIDES.items()
    )


def _check_combination(settings: SettingOptions, spec: ModelSpec, dataset: Dataset) -> None:
    model = settings["model"]
    if settings["optimizer"] == "muon" and spec.default_optimizer != "muon":
        raise UserError(f"--optimizer=muon suits only the quicknet models, not {model}.")
    if settings["optimizer"] == "muon" and settings["weight_decay"]:
        raise UserError("muon sets its own decay. Use --weight_decay with --optimizer=adamw.")
    if settings["patience"] and "validation" not in dataset.splits:
        raise UserError("--patience needs a validation split, and this dataset has none.")
