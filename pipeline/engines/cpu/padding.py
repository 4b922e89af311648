"""Pads the convolution inputs for which oneDNN and XLA have only a slow reference kernel."""

from collections.abc import Callable
from functools import partial

import keras
from keras import ops

from image_models.build import list_layers
from pipeline.engines.base import MIN_REPLICA_BATCH_SIZE
from pipeline.types import Tensor

PadFunction = Callable[[Tensor, list[tuple[int, int]]], Tensor]


def install_padding(model: keras.Model, pad: PadFunction = ops.pad) -> None:
    """Makes `model`'s convolutions pad a batch of one image, and images smaller than the kernel."""
    for layer in list_layers(model):
        if type(layer) in (keras.layers.Conv2D, keras.layers.SeparableConv2D):
            layer.call = partial(_call_padded_convolution, layer, pad)


def _call_padded_convolution(layer: keras.Layer, pad: PadFunction, inputs: Tensor) -> Tensor:
    if inputs.shape[0] == 1:
        copies = ops.concatenate([inputs] * MIN_REPLICA_BATCH_SIZE)
        return _call_padded_convolution(layer, pad, copies)[:1]
    sizes = inputs.shape[1:3]
    if (layer.padding, layer.data_format) == ("same", "channels_last") and None not in sizes:
        # Appending a multiple of the stride leaves the existing outputs unchanged.
        axes = list(zip(sizes, layer.kernel_size, layer.strides, strict=True))
        padding = [
            (0, max(0, -((size - kernel_size) // stride)) * stride)
            for size, kernel_size, stride in axes
        ]
        if any(after for _, after in padding):
            height, width = (-(-size // stride) for size, _, stride in axes)
            outputs = type(layer).call(layer, pad(inputs, [(0, 0), *padding, (0, 0)]))
            return outputs[:, :height, :width]
    return type(layer).call(layer, inputs)
