"""Creates a run's training input and its evaluators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from image_shards.utils.console import logger
from pipeline.data.loader import MEMORY_LIMIT, Loader
from pipeline.inference.batched import ForwardFunction, choose_inference_batch_size
from pipeline.inference.evaluator import Evaluator
from pipeline.inference.tiling import add_tiling
from pipeline.runs.checkpoints import Progress
from pipeline.runs.model_io import get_input_spec
from pipeline.training.context import RunContext
from pipeline.types import RemoteInput, TrainingInput


def create_loader(context: RunContext, split: str) -> Loader:
    host_index, host_count = context.engine.host_index, context.engine.host_count
    if split == "train" and context.dataset.splits[split].example_count < host_count:
        host_index, host_count = 0, 1  # Every host needs examples to train on.
    return Loader(context.dataset, split, context.plan.image, host_index, host_count)


def create_training_input(
    context: RunContext, loader: Loader, progress: Progress
) -> TrainingInput | RemoteInput:
    """Continues the data order of `progress` where it can, and records the order in it."""
    plan, host_count = context.plan, context.engine.host_count
    if plan.devices.address:
        shuffle = "tf.data"
    else:
        was_windowed = progress.data_order == f"windows/{host_count}"
        is_streamed = any(context.engine.all_gather_object(loader.is_streamed))
        shuffle = "windows" if was_windowed or is_streamed else "global"
    data_order = f"{shuffle}/{host_count}"
    if progress.step and progress.data_order != data_order:
        progress.has_order_changed = True
        logger.warning(
            f"The order of examples changes from step {progress.step} on: {context.directory} "
            "began with another version of Shardline, host count or shard cache size."
        )
    progress.data_order = data_order
    if shuffle == "tf.data":
        from pipeline.data.tf_data import create_pod_dataset

        offset = progress.step * plan.batch.size
        return partial(create_pod_dataset, context.dataset, plan.image, plan.settings.seed, offset)
    host_batch_size = plan.batch.size // host_count
    return loader.create_training_input(
        plan.settings.seed,
        progress.step * host_batch_size,
        # One more step, since an engine reads its first batch even if no step remains.
        max(plan.settings.steps, progress.step + 1) * host_batch_size,
        _get_available_bytes(context),
        use_windows=shuffle == "windows",
    )


def mark_trained_examples(context: RunContext, loader: Loader, progress: Progress) -> np.ndarray:
    """Returns whether each example of `loader` may have been in one of the steps so far."""
    shuffle = str(progress.data_order).partition("/")[0]
    has_feature_order = context.plan.settings.freeze or context.plan.settings.head_steps
    if progress.has_order_changed or shuffle == "tf.data" or has_feature_order:
        return np.ones(loader.example_count, bool)
    example_count = progress.step * context.plan.batch.size // context.engine.host_count
    return loader.mark_read_examples(
        context.plan.settings.seed, example_count, shuffle == "windows"
    )


def create_evaluator(
    context: RunContext,
    split: str,
    forward: ForwardFunction,
    variables: list[Any],
    factory: Callable[..., Evaluator] = Evaluator,
) -> Evaluator | None:
    """None if `split` has no labeled example that may be scored."""
    if split not in context.exclusions or context.exclusions[split].all():
        return None
    engine, plan = context.engine, context.plan
    if crop_size := plan.settings.crop_size:
        tile = get_input_spec(plan.image, crop_size)
        forward = add_tiling(forward, engine, tile, len(context.task.classes))
    return factory(
        engine,
        forward,
        variables,
        context.task,
        create_loader(context, split),
        choose_inference_batch_size(engine, plan.image, plan.devices.on_cpu),
        device_bytes=min(_get_available_bytes(context) // 4, MEMORY_LIMIT),
        is_excluded=context.exclusions[split],
    )


def _get_available_bytes(context: RunContext) -> int:
    """The memory in which each replica may store examples."""
    devices = context.plan.devices
    return devices.accelerator.memory_bytes // 4 // (devices.device_count if devices.on_cpu else 1)
