"""Computes a frozen backbone's features once, and evaluates a head on them."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from image_models.build import split_classifier
from image_shards.utils.console import create_progress_bar
from pipeline.data.loader import Loader
from pipeline.inference.batched import (
    SHARDED_INPUTS,
    BatchPredictor,
    ForwardFunction,
    choose_inference_batch_size,
)
from pipeline.inference.evaluator import Evaluator
from pipeline.training.context import RunContext
from pipeline.training.fine_tuning.feature_cache import FeatureCache
from pipeline.training.inputs import create_evaluator
from pipeline.types import Batch

HEAD_BATCH_SIZE = 32  # The minimum for each replica in evaluation.


def extract_features(
    context: RunContext,
    model: keras.Model,
    loader: Loader,
    max_count: float = math.inf,
    deadline: float = math.inf,
) -> Batch:
    """Runs the backbone on this host's examples that are not cached. All hosts must call it.

    Args:
        context: The run.
        model: A classifier with a backbone.
        loader: This host's part of a split.
        max_count: Stops after at least this many examples.
        deadline: Stops at this time on the monotonic clock.

    Returns:
        `image`, float32 `(count, width)`, and `label`, in stored order.
    """
    engine, plan = context.engine, context.plan
    extractor, _ = split_classifier(model)
    cache = FeatureCache(_iterate_identity(extractor, plan.precision))
    batch_size = choose_inference_batch_size(engine, plan.image, plan.devices.on_cpu)

    def compute_features(batch: Batch) -> Batch:
        return {"features": ops.cast(extractor(batch["image"], training=False), "float32")}

    predictor = BatchPredictor(engine, compute_features, extractor.weights, batch_size)
    empty_images = np.zeros((0, *extractor.input_shape[1:]), np.uint8)
    features = [np.zeros((0, extractor.output_shape[1]), np.float32)]
    labels = [np.zeros((0, *loader.codec.get_shape(plan.image)), loader.codec.dtype)]
    batches = loader.iterate_in_order(batch_size, ("image", "label"))
    count = min(max(engine.all_gather_object(loader.example_count)), max_count)
    with create_progress_bar("Features", int(count), delay=2, disable=not engine.is_chief) as bar:
        for _ in range(math.ceil(count / batch_size)):
            batch = next(batches, {"image": empty_images, "label": labels[0]})
            images = batch["image"]
            rows = cache.read_features(images) if len(images) else features[0]
            # All hosts must make the same calls.
            hosts = engine.all_gather_object((rows is None, time.monotonic() > deadline))
            if any(is_missing for is_missing, _ in hosts):
                inputs = [{"image": images, "id": np.arange(len(images))}]
                rows = next(predictor.iterate_outputs(inputs))["features"]
                cache.write_features(images, rows)
            features.append(np.asarray(rows))
            labels.append(batch["label"])
            bar.update(len(images))
            if any(is_late for _, is_late in hosts):
                break
    return {"image": np.concatenate(features), "label": np.concatenate(labels)}


def _iterate_identity(extractor: keras.Model, precision: str) -> Iterator[bytes]:
    normalization = [
        np.ravel(values).tolist()
        for layer in extractor.layers
        if isinstance(layer, keras.layers.Rescaling)
        for values in (layer.scale, layer.offset)
    ]
    yield repr((extractor.input_shape, extractor.output_shape, precision, normalization)).encode()
    yield from (np.asarray(weight.numpy()).tobytes() for weight in extractor.weights)


class FeatureEvaluator(Evaluator):
    """Sends each example's features to the devices instead of its image."""

    def __init__(
        self,
        context: RunContext,
        model: keras.Model,
        engine: Any,
        forward: ForwardFunction,
        variables: list[Any],
        task: Any,
        loader: Loader,
        batch_size: int,
        **options: Any,
    ) -> None:
        self._features = extract_features(context, model, loader)["image"]
        batch_size = max(batch_size, HEAD_BATCH_SIZE * engine.replica_count // engine.host_count)
        super().__init__(engine, forward, variables, task, loader, batch_size, **options)

    def _iterate_batches(self) -> Iterator[Batch]:
        remaining = self._features
        for batch in super()._iterate_batches():
            rows, remaining = np.split(remaining, [len(batch["id"])])
            yield batch | {SHARDED_INPUTS: self._predictor.shard_inputs(batch | {"image": rows})}

    def _get_cached_batches(self) -> Iterable[Batch]:
        self._cache = self._cache or [
            {name: batch[name] for name in ("id", "label", SHARDED_INPUTS)}
            for batch in self._iterate_batches()
        ]
        return self._cache


def create_feature_evaluator(
    context: RunContext,
    split: str,
    forward: ForwardFunction,
    variables: list[Any],
    model: keras.Model,
) -> Evaluator | None:
    """Like `create_evaluator`, for a `forward` from the features of `model` to logits."""
    return create_evaluator(
        context, split, forward, variables, partial(FeatureEvaluator, context, model)
    )
