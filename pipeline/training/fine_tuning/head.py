"""Trains a classifier's head on cached features: for a whole run, or before fine-tuning."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import keras
import numpy as np

from image_models.build import split_classifier
from image_models.registry import resolve_model_spec
from image_shards.utils.console import logger
from pipeline.data.loader import Loader
from pipeline.planning.defaults import choose_head_learning_rate, has_constant_features
from pipeline.training.context import RunContext
from pipeline.training.fine_tuning.features import extract_features
from pipeline.training.step.train_step import TrainStep
from pipeline.types import Batch, TrainingInput

# Of the time that --max_minutes leaves. Fine-tuning needs most of it for the whole network.
FROZEN_TIME_FRACTION, HEAD_FIRST_TIME_FRACTION = 0.8, 0.2
MAX_HEAD_FIRST_EXAMPLES = 20_000
MIN_HEAD_BATCH_SIZE = 32


def uses_cached_features(context: RunContext) -> bool:
    """The workers of a TensorFlow pod read only shards, so they recompute the features."""
    plan = context.plan
    return (
        has_constant_features(plan.settings.to_options(), context.task.is_per_pixel)
        and not plan.devices.address
    )


def create_feature_input(
    context: RunContext, model: keras.Model, loader: Loader, first_step: int
) -> TrainingInput:
    """Returns the training split's features, from `first_step` to the end of the run."""
    counts = [context.dataset.splits[name].example_count for name in context.exclusions]
    train_fraction = loader.split.example_count / (loader.split.example_count + sum(counts))
    deadline = _get_partial_deadline(context, FROZEN_TIME_FRACTION * train_fraction)
    examples = extract_features(context, model, loader, deadline=deadline)
    if (count := len(examples["image"])) < loader.example_count:
        logger.warning(
            f"--max_minutes leaves time for the features of only {count:,} of "
            f"{loader.example_count:,} training images. Raise it, or lower --image_size."
        )
    # One more step, since an engine reads its first batch even if no step remains.
    last_step = max(context.plan.settings.steps, first_step + 1)
    return _shuffle_examples(context, examples, context.plan.batch.size, first_step, last_step)


def fit_head(
    context: RunContext, model: keras.Model, loader: Loader, class_weights: np.ndarray | None
) -> None:
    """Trains only the last layer of `model` for `--head_steps`, without augmentation."""
    engine, plan = context.engine, context.plan
    if plan.devices.address:
        logger.warning("--head_steps is skipped on a TensorFlow pod, which reads only shards.")
        return
    step_count = plan.settings.head_steps
    logger.info(f"Training only the head for {step_count:,} steps first.")
    batch_size = plan.batch.size * math.ceil(MIN_HEAD_BATCH_SIZE / plan.batch.size)
    max_count = min(MAX_HEAD_FIRST_EXAMPLES, step_count * batch_size) / engine.host_count
    deadline = _get_partial_deadline(context, HEAD_FIRST_TIME_FRACTION)
    examples = extract_features(context, model, loader, math.ceil(max_count), deadline)
    spec = resolve_model_spec(plan.settings.model, plan.settings.pretrained)
    settings = replace(
        plan.settings,
        steps=step_count,
        batch_size=batch_size,
        optimizer="adamw",
        learning_rate=choose_head_learning_rate(spec, batch_size),
        schedule="cosine",
        augment="none",
        layer_decay=1.0,
        weight_averaging=0.0,
    )
    with engine.scope():
        _, head = split_classifier(model)
        train_step = TrainStep(
            engine, head, context.task, settings, loader.split.example_count, 1, class_weights
        )
    training_input = _shuffle_examples(context, examples, batch_size, 0, step_count)
    steps_per_call = plan.steps_per_execution
    train_function = engine.create_train_function(
        train_step.apply_batch, train_step.variables, training_input, batch_size, steps_per_call
    )
    for step in range(0, step_count, steps_per_call):
        train_function(min(steps_per_call, step_count - step))


def _get_partial_deadline(context: RunContext, fraction: float) -> float:
    now = time.monotonic()
    return now + fraction * (context.deadline - now)


def _shuffle_examples(
    context: RunContext, examples: Batch, batch_size: int, first_step: int, last_step: int
) -> TrainingInput:
    """The order is a function of the seed, the host and the epoch, so resuming is exact."""
    engine, count = context.engine, len(examples["image"])
    host_batch_size = batch_size // engine.host_count
    start, stop = first_step * host_batch_size, last_step * host_batch_size

    def iterate_batches(row_count: int) -> Iterator[Batch]:
        indices, next_epoch = np.zeros(0, int), start // count
        skipped_count = start % count
        for position in range(start, stop, row_count):
            while len(indices) < row_count:
                seed = (context.plan.settings.seed, engine.host_index, next_epoch)
                order = np.random.default_rng(seed).permutation(count)[skipped_count:]
                indices, next_epoch, skipped_count = np.append(indices, order), next_epoch + 1, 0
            rows, indices = np.split(indices, [min(row_count, stop - position)])
            yield {name: array[rows] for name, array in examples.items()}

    return TrainingInput(iterate_batches, examples["image"][0].nbytes)
