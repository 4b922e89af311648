"""The options of `train` as the user gives them, and their validation."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict

from image_models.registry import MODEL_SPECS
from image_shards.dataset import RecordOptions, ResizeMode
from image_shards.errors import UserError
from image_shards.options import get_image_size
from image_shards.utils.validation import check_choice, check_range, validate_options
from pipeline.augmentation.registry import AUGMENTATION_NAMES, parse_augmentations
from pipeline.utils.plugins import is_plugin

TestAugment = Literal["none", "flip", "flip_shift", "dihedral"]
OPTIMIZER_NAMES = ("adamw", "sgd", "muon")
ScheduleName = Literal["cosine", "linear", "constant"]


class SettingOptions(RecordOptions, total=False):
    """The options that identify a run. Omitted ones follow from the recipe, then the dataset."""

    task: Annotated[str, "single_label, multi_label or regression, where the labels are ambiguous."]
    recipe: Annotated[str, "A named set of settings, or a .toml file; any flag overrides it."]
    model: Annotated[str, f"{', '.join(MODEL_SPECS)}; a hub name or directory; or my_module:build."]
    backbone: Annotated[str, "The encoder of a segmentation model: any pretrained --model."]
    pretrained: Annotated[
        str,
        "Backbone weights: a backbone's name, a hub name, a directory or 'none'. For Keras "
        "Applications, 'imagenet' or a file; 'included' if your own model loads its weights.",
    ]
    freeze: Annotated[
        bool,
        "Train only the head. The default for a transformer under a segmentation head, "
        "and for the default transformer on a CPU.",
    ]
    head_steps: Annotated[int, "Steps that fit only the head, before the whole network trains."]
    layer_decay: Annotated[float, "The learning rate's factor for each twelfth of the backbone."]
    init_from: Annotated[str, "Start a new run from this run's weights."]
    extra_train_data: Annotated[
        list[str] | str, "Pseudo-labels or external data, never validated on."
    ]
    image_size: Annotated[str | int, "The size to train at: N for a square, or HxW."]
    crop_size: Annotated[
        int, "For masks: train on random crops of this side, and predict in tiles."
    ]
    resize: Annotated[ResizeMode, "How unconverted images are resized; stretch by default."]
    fold: Annotated[str | int, "The index of the fold to validate on, from 0, or all."]
    epochs: Annotated[int, "The number of epochs to train."]
    steps: Annotated[int, "The number of steps to train, instead of --epochs."]
    steps_per_epoch: Annotated[int, "Steps between validations; one pass by default."]
    batch_size: Annotated[int, "Examples in a step, over all replicas."]
    learning_rate: Annotated[float, "The peak; by default it follows the batch size."]
    optimizer: Annotated[str, "adamw, sgd, muon (for the quicknet models), or my_module:function."]
    schedule: Annotated[ScheduleName, "How the learning rate decays."]
    warmup: Annotated[float, "The fraction of the run over which the learning rate rises."]
    weight_decay: Annotated[float, "Decoupled decay of kernels, for adamw and sgd."]
    loss: Annotated[
        str,
        "cross_entropy or focal; for masks also dice or cross_entropy_dice; for numbers "
        "mse, huber or mae; or my_module:my_loss.",
    ]
    label_smoothing: Annotated[float, "From 0 to 1."]
    weight_averaging: Annotated[float, "Keep a moving average with this decay, such as 0.99."]
    balance_classes: Annotated[bool, "Give rare classes more weight in the loss."]
    augment: Annotated[str, f"none, or any of {','.join(AUGMENTATION_NAMES)},my_module:transform."]
    test_augment: Annotated[TestAugment, "Test-time augmentation for final scores and predictions."]
    metric: Annotated[str, "The validation metric that selects the best weights."]
    patience: Annotated[int, "Stop after this many epochs with no better metric; 0 never stops."]
    seed: Annotated[int, "Determines the initial weights, data order and augmentation."]


class DeviceOptions(TypedDict, total=False):
    tpu: Annotated[
        str,
        "auto (the default): a TPU, else GPUs, else the CPU. Or local, none, a Cloud TPU's name "
        "or grpc://HOST:PORT.",
    ]
    backend: Annotated[Literal["auto", "tensorflow", "jax"], "The engine; auto by default."]
    simulate: Annotated[str, "Simulate a TPU, such as v3-8, on CPU replicas."]
    max_devices: Annotated[int, "Use at most this many devices on each host."]


class TrainOptions(SettingOptions, DeviceOptions, total=False):
    """The keys added here, like the devices, may change when a run is resumed."""

    precision: Annotated[Literal["bfloat16", "float32"], "By default bfloat16 where it is faster."]
    steps_per_execution: Annotated[int, "Maximum steps in one call to the devices; 32 by default."]
    checkpoint_every: Annotated[int, "Checkpoint every this many steps, besides every 3 minutes."]
    max_minutes: Annotated[float, "Shorten the schedule, if necessary, to finish in this time."]
    profile: Annotated[bool, "Write a trace of some steps to the run's tensorboard directory."]
    callbacks: Annotated[list[str], "A Keras callback, as my_module:callback."]
    resume_from: Annotated[str, "Resume from a read-only copy of the run, into --output."]


IMAGE_SIDE_RANGE = (8, 4096)
# Inclusive minimum and maximum.
RANGES: dict[str, tuple[float, float]] = {
    "crop_size": IMAGE_SIDE_RANGE,
    "epochs": (1, 10**6),
    "steps": (1, 10**7),
    "steps_per_epoch": (1, 10**7),
    "batch_size": (1, 2**20),
    "learning_rate": (1e-12, math.inf),
    "head_steps": (0, 10**7),
    "layer_decay": (0.01, 1),
    "warmup": (0, 1),
    "weight_decay": (0, math.inf),
    "label_smoothing": (0, 1),
    "weight_averaging": (0, 0.99999),
    "patience": (0, math.inf),
    "seed": (0, 2**32 - 1),
    "steps_per_execution": (1, 10**6),
    "checkpoint_every": (1, math.inf),
    "max_minutes": (1e-3, math.inf),
}


def check_options(options: Mapping[str, Any], declared: type) -> None:
    """Raises UserError unless `options` are valid for the TypedDict `declared`."""
    validate_options(options, declared, RANGES)
    if "epochs" in options and "steps" in options:
        raise UserError("Set --epochs or --steps, not both.")
    for side in parse_image_size(options) or ():
        check_range("image_size", side, *IMAGE_SIDE_RANGE)
    if is_plugin(optimizer := options.get("optimizer", OPTIMIZER_NAMES[0])):
        if options.get("weight_decay"):
            raise UserError(f"--weight_decay does not reach --optimizer={optimizer}. Set it there.")
    else:
        check_choice("--optimizer", optimizer, OPTIMIZER_NAMES)
    parse_augmentations(options.get("augment", "none"))


def parse_image_size(options: Mapping[str, Any]) -> tuple[int, int] | None:
    """The height and width that `options` request."""
    return (
        get_image_size({"image_size": options["image_size"]}) if "image_size" in options else None
    )


def select_options(declared: type, options: Mapping[str, Any]) -> Any:
    """Returns the items of `options` whose keys the TypedDict `declared` has."""
    return {name: value for name, value in options.items() if name in declared.__annotations__}
