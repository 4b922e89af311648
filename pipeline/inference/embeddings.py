"""The features that a model's last linear layer receives."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from image_shards.errors import UserError
from pipeline.inference.batched import ForwardFunction, get_images
from pipeline.types import Batch


def create_embedding_model(model: Any, run: str) -> keras.Model:
    """Returns a model from uint8 images to `(batch, features)`, with the layers of `model`.

    Raises:
        UserError: The logits of `model`, from the directory `run`, are not those of a Dense layer.
    """
    features = []

    # A layer's `input` is that of its first call, which may belong to another graph.
    def call_operation(operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.layers.Dense) and operation.units == model.output_shape[-1]:
            features.append(args[0])
        return operation(*args, **kwargs)

    if isinstance(model, keras.Sequential):
        model = keras.Model(model.inputs[0], model.outputs[0])
    if isinstance(model, keras.Function):
        clone = keras.models.clone_model(
            model, clone_function=lambda layer: layer, call_function=call_operation
        )
    if not features or len(features[-1].shape) != 2:
        raise UserError(
            f"--embeddings are the input of the Dense layer that computes the logits, but the "
            f"model of {run} has no such layer at its top level."
        )
    return keras.Model(clone.inputs[0], features[-1])


def compute_embeddings(forwards: Sequence[ForwardFunction], batch: Batch) -> Batch:
    """Runs on the device, and concatenates the models' features as `prediction`."""
    features = [forward(*get_images(batch)) for forward in forwards]
    return {"prediction": ops.concatenate(features, axis=1)}
