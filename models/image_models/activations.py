"""Measures from a model's graph the memory that a training step needs for one example."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import layers

from image_models.build import list_layers


def count_activations(model: keras.Model, shape: tuple[int, int, int]) -> int:
    """Returns the number of values that all layers output for one uint8 image of `shape`.

    The model is traced, not run. Nested layers and attention scores are included.
    """
    counts: list[int] = []

    def call_and_count(
        layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        outputs = call(*args, **kwargs)
        tensors = [x for x in keras.tree.flatten(outputs) if hasattr(x, "shape")]
        if isinstance(layer, layers.MultiHeadAttention):  # The scores and their softmax.
            counts.append(2 * layer.num_heads * math.prod(tensors[0].shape[1:-1]) ** 2)
        elif not list_layers(layer):
            counts.extend(math.prod(size or 1 for size in x.shape) for x in tensors)
        return outputs

    class Tracer(keras.Layer):
        """Keras traces the `call` of a layer that does not declare its output shape."""

        def call(self, images: Any) -> Any:
            counts.clear()
            return model(images)

    all_layers = list_layers(model)
    for layer in all_layers:
        layer.call = partial(call_and_count, layer, layer.call)
    try:
        Tracer().compute_output_spec(keras.KerasTensor((1, *shape), "uint8"))
    finally:
        for layer in all_layers:
            del layer.call
    return sum(counts)
