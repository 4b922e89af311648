"""Equivalent forms of the convolutions for which TensorFlow's CPU kernels are slow."""

from collections.abc import Callable

import keras
import tensorflow as tf

from pipeline.engines.cpu.winograd import compute_convolution, supports_winograd
from pipeline.types import Tensor

_MIN_PATCH_SIDE = 4


def select_convolution(layer: keras.Layer) -> Callable[..., Tensor] | None:
    """Returns a function of `(layer, inputs, kernel)` to replace `layer.convolution_op`, if any."""
    if supports_winograd(layer):
        return _multiply_pixels if layer.kernel_size == (1, 1) else compute_convolution
    if (
        type(layer) is not keras.layers.Conv2D
        or layer.data_format != "channels_last"
        or layer.dilation_rate != (1, 1)
    ):
        return None
    if 1 < layer.groups == layer.filters and layer.kernel.shape[2] == 1 and layer.strides == (1, 1):
        return _convolve_depthwise
    is_patch = layer.strides == layer.kernel_size and min(layer.strides) >= _MIN_PATCH_SIDE
    return _project_patches if is_patch and (layer.groups, layer.padding) == (1, "valid") else None


def _multiply_pixels(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """oneDNN's gradients of a 1x1 convolution are slower than those of this matrix product."""
    if layer.compute_dtype != "float32":
        return keras.layers.Conv2D.convolution_op(layer, inputs, kernel)
    rows = tf.reshape(inputs, (-1, kernel.shape[2])) @ keras.ops.reshape(kernel, kernel.shape[2:])
    return tf.reshape(rows, (*keras.ops.shape(inputs)[:3], layer.filters))


def _convolve_depthwise(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """ConvNeXt has one group for each channel, and Keras leaves grouped convolutions to XLA."""
    kernel = keras.ops.reshape(kernel, (*layer.kernel_size, -1, 1))
    return tf.nn.depthwise_conv2d(inputs, kernel, [1] * 4, layer.padding.upper())


def _project_patches(layer: keras.Layer, inputs: Tensor, kernel: Tensor) -> Tensor:
    """A matrix product. The kernel gradient of this convolution is as slow as a whole ViT step."""
    if None in inputs.shape[1:]:
        return keras.ops.conv(inputs, kernel, layer.strides)
    (patch_height, patch_width), (height, width, channels) = layer.strides, inputs.shape[1:]
    row_count, column_count = height // patch_height, width // patch_width
    inputs = inputs[:, : row_count * patch_height, : column_count * patch_width]
    patches = tf.reshape(inputs, (-1, patch_height, column_count, patch_width * channels))
    matrix = keras.ops.reshape(kernel, (-1, layer.filters))
    rows = tf.reshape(tf.transpose(patches, (0, 2, 1, 3)), (-1, matrix.shape[0]))
    return tf.reshape(rows @ matrix, (-1, row_count, column_count, layer.filters))
