"""The initial weights and class weights of a new run."""

import math
from dataclasses import replace

import keras
import numpy as np

from image_models.activations import count_activations
from image_models.backbones.transformer import transfer_positions
from image_models.registry import get_model_spec
from image_models.spec import PretrainedError
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.config.options import SettingOptions
from pipeline.config.settings import Settings
from pipeline.data.loader import Loader
from pipeline.engines.base import Engine
from pipeline.planning.batch_size import LOSS_VALUES_PER_LOGIT
from pipeline.planning.defaults import has_constant_features
from pipeline.planning.model_selection import create_pretrained_error
from pipeline.planning.plan import TrainingPlan
from pipeline.runs.directory import read_config
from pipeline.runs.model_io import create_model, get_input_spec, load_model
from pipeline.tasks.base import Task

INITIALIZATION_PIXELS = 2**19


def initialize_model(
    engine: Engine, settings: Settings, task: Task, loader: Loader, requested: SettingOptions
) -> keras.Model:
    """Builds a model, with weights from the data and from `--init_from` where those apply."""
    image = loader.image_spec
    model = create_model(settings, image, task, requested)
    # Also with --init_from, whose weights may have another shape.
    if initialize_from_data := get_model_spec(settings.model).initialize_from_data:
        image_count = max(8, INITIALIZATION_PIXELS // (image.height * image.width))
        images = next(loader.iterate_in_order(image_count, ["image"]))["image"]
        initialize_from_data(model, engine.all_gather_object(images)[0])  # Equal on all hosts.
    if settings.init_from:
        _transfer_weights(model, settings.init_from, task)
    return model


def measure_activation_count(plan: TrainingPlan) -> int | None:
    """Builds the model to count the values that a step stores for one example.

    Returns None if the batch size does not depend on that count, or if the registry has it.
    """
    settings, task = plan.settings, plan.task
    image = get_input_spec(plan.image, settings.crop_size)
    is_known = get_model_spec(settings.backbone or settings.model).activations_per_pixel
    is_cached = has_constant_features(settings.to_options(), task.is_per_pixel)
    if plan.batch.is_fixed or is_known or is_cached:
        return None
    try:
        model = create_model(replace(settings, pretrained=None), image, task)
    except PretrainedError as error:
        raise create_pretrained_error(f"--pretrained={settings.pretrained}", error) from None
    count = count_activations(model, (image.height, image.width, image.channels))
    return count + LOSS_VALUES_PER_LOGIT * math.prod(task.get_output_shape(image))


def _transfer_weights(model: keras.Model, source_run: str, task: Task) -> None:
    """Copies the weights of equal shape. The head is copied only for the same classes."""
    source = load_model(source_run)
    values = source.get_weights()
    if len(values) != len(model.weights):
        raise UserError(
            f"--init_from={source_run} holds another network than --model: {len(values)} weight "
            f"arrays, not {len(model.weights)}. Omit --model."
        )
    head = next(layer for layer in reversed(model.layers) if layer.weights)
    has_same_classes = read_config(source_run).classes == task.classes
    skipped_ids = set() if has_same_classes else {id(weight) for weight in head.weights}
    copied_count = 0
    for weight, value in zip(model.weights, values, strict=True):
        if tuple(weight.shape) == value.shape and id(weight) not in skipped_ids:
            weight.assign(value)
            copied_count += 1
    nested_models = [[x for x in y.layers if isinstance(x, keras.Model)] for y in (source, model)]
    for source_backbone, backbone in zip(*nested_models, strict=False):
        copied_count += transfer_positions(source_backbone, backbone)
    logger.info(f"Took {copied_count} of {len(model.weights)} weight arrays from {source_run}.")


def compute_class_weights(engine: Engine, task: Task, loader: Loader) -> np.ndarray:
    """Loss weights that fall with the square root of a class's frequency, and average to 1."""
    batches = loader.iterate_in_order(64, ["label"])
    host_counts = sum(task.count_classes(batch["label"]) for batch in batches)
    counts = np.sum(engine.all_gather_object(host_counts), axis=0)
    weights = np.maximum(counts, 1) ** -0.5
    mean = (weights * counts).sum(axis=-1, keepdims=True) / counts.sum(axis=-1, keepdims=True)
    return np.asarray(weights / mean, np.float32)
