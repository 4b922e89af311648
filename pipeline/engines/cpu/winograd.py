"""Convolutions with a third to a fifth of the multiplications (arXiv 1509.09308), for CPUs.

Tiles of the image and the kernel are transformed to a basis in which convolution is one matrix
product for each point. Every stage is a matrix product, so gradients are as cheap as the forward
pass.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pipeline.types import Tensor

MAX_TILE_SIZE = 9  # The relative rounding error reaches 3e-5, and would triple at 10.
# The cost of moving one value through memory, in multiplications. Fitted to timings.
IMAGE_MEMORY_COST, KERNEL_MEMORY_COST = 64, 32
MAX_RELATIVE_COST = 0.85  # Relative to the direct convolution.


@dataclass(frozen=True)
class Tiling:
    """The division of one image axis into overlapping tiles."""

    input_size: int
    kernel_size: int
    is_padded: bool
    tile_size: int  # In input pixels, which is also the number of interpolation points.

    @property
    def output_size(self) -> int:
        return self.input_size if self.is_padded else self.input_size - self.kernel_size + 1

    @property
    def stride(self) -> int:
        return self.tile_size - self.kernel_size + 1

    @property
    def tile_count(self) -> int:
        return math.ceil(self.output_size / self.stride)

    def create_evaluation_matrix(self, term_count: int) -> np.ndarray:
        """Evaluates a polynomial at evenly spaced angles, which round less than 0, 1, -1, 2..."""
        angles = np.pi * np.arange(self.tile_size)[:, None] / self.tile_size
        powers = np.arange(term_count)
        return np.asarray(np.sin(angles) ** powers * np.cos(angles) ** powers[::-1])

    def create_input_transform(self) -> np.ndarray:
        """Maps pixels to (point, tile), including the padding and the tiles' overlap."""
        padding = self.is_padded * ((self.kernel_size - 1) // 2)
        starts = self.stride * np.arange(self.tile_count) - padding
        pixel_indices = np.arange(self.tile_size)[:, None] + starts
        selection = pixel_indices[..., None] == np.arange(self.input_size)
        interpolation = np.linalg.inv(self.create_evaluation_matrix(self.tile_size))
        matrix = np.tensordot(interpolation.T, selection, 1)
        return matrix.reshape(-1, self.input_size).astype("float32")

    def create_output_transform(self) -> np.ndarray:
        """Maps (point, tile) to output pixels."""
        evaluation = self.create_evaluation_matrix(self.stride)
        matrix = np.einsum("pj,st->sjpt", evaluation, np.eye(self.tile_count))
        matrix = matrix.reshape(-1, self.tile_size * self.tile_count)
        return np.asarray(matrix[: self.output_size], "float32")


def supports_winograd(layer: keras.Layer) -> bool:
    return (
        type(layer) is keras.layers.Conv2D
        and layer.strides == layer.dilation_rate == (1, 1)
        and layer.groups == 1
        and layer.data_format == "channels_last"
        and max(layer.kernel_size) <= 5
    )


def compute_convolution(layer: keras.layers.Conv2D, images: Tensor, kernel: Any) -> Tensor:
    """Replaces `layer.convolution_op`, and falls back on it where that is as fast."""
    # bfloat16 has too little precision for the change of basis.
    if layer.compute_dtype == "float32" and None not in (shape := tuple(images.shape)):
        tilings = select_tilings(shape, tuple(kernel.shape), layer.padding == "same")
        if tilings:
            kernel = tf.convert_to_tensor(kernel)
            if layer.trainable:
                images, kernel = _synchronize_gradients(images, kernel)
            return convolve(images, kernel, *tilings)
    return keras.layers.Conv2D.convolution_op(layer, images, kernel)


def select_tilings(
    image_shape: tuple[int, ...], kernel_shape: tuple[int, ...], is_padded: bool
) -> tuple[Tiling, Tiling] | None:
    """Returns the cheapest tilings of the y and x axes, or None if direct is about as cheap."""
    batch_size, height, width, channel_count = image_shape
    filter_count = kernel_shape[3]

    def estimate_cost(pair: tuple[Tiling, Tiling]) -> int:
        y_tiling, x_tiling = pair
        # The change of basis is a dense matrix, so its cost for each value grows with the side.
        per_value = IMAGE_MEMORY_COST + max(height, width)
        per_point = channel_count * filter_count + (channel_count + filter_count) * per_value
        per_kernel = KERNEL_MEMORY_COST * channel_count * filter_count
        tile_count = batch_size * y_tiling.tile_count * x_tiling.tile_count
        return y_tiling.tile_size * x_tiling.tile_size * (tile_count * per_point + per_kernel)

    y_tilings, x_tilings = (
        [
            Tiling(size, kernel_size, is_padded, tile_size)
            for tile_size in range(kernel_size, MAX_TILE_SIZE + 1)
        ]
        for size, kernel_size in zip((height, width), kernel_shape[:2], strict=True)
    )
    best = min(itertools.product(y_tilings, x_tilings), key=estimate_cost)
    direct_cost = batch_size * best[0].output_size * best[1].output_size * math.prod(kernel_shape)
    return best if estimate_cost(best) < MAX_RELATIVE_COST * direct_cost else None


def convolve(images: Tensor, kernel: Tensor, y_tiling: Tiling, x_tiling: Tiling) -> Tensor:
    """Convolves float32 NHWC `images` with an HWIO `kernel` at stride 1. Returns NHWC."""
    batch_size, (channel_count, filter_count) = images.shape[0], kernel.shape[2:]
    y_points, x_points = y_tiling.tile_size, x_tiling.tile_size
    y_tiles, x_tiles = y_tiling.tile_count, x_tiling.tile_count
    basis = np.kron(*(t.create_evaluation_matrix(t.kernel_size) for t in (y_tiling, x_tiling)))
    kernel = tf.reshape(kernel, (-1, channel_count * filter_count))
    kernel = tf.matmul(basis.astype("float32"), kernel)

    x = tf.reshape(images, (batch_size, y_tiling.input_size, -1))
    x = tf.matmul(y_tiling.create_input_transform(), x)
    x = tf.reshape(x, (batch_size, y_points, y_tiles, x_tiling.input_size, channel_count))
    x = tf.reshape(tf.transpose(x, (1, 3, 0, 2, 4)), (y_points, x_tiling.input_size, -1))
    x = tf.matmul(x_tiling.create_input_transform(), x)
    x = tf.reshape(x, (y_points * x_points, -1, channel_count))

    y = tf.matmul(x, tf.reshape(kernel, (y_points * x_points, channel_count, filter_count)))

    y = tf.reshape(y, (y_points, x_points * x_tiles, -1))
    y = tf.matmul(x_tiling.create_output_transform(), y)
    y = tf.reshape(y, (y_points, x_tiling.output_size, batch_size, y_tiles, filter_count))
    y = tf.reshape(tf.transpose(y, (2, 0, 3, 1, 4)), (batch_size, y_points * y_tiles, -1))
    y = tf.matmul(y_tiling.create_output_transform(), y)
    return tf.reshape(y, (batch_size, y_tiling.output_size, x_tiling.output_size, filter_count))


@tf.custom_gradient
def _synchronize_gradients(*inputs: Tensor) -> tuple[Any, Any]:
    """Otherwise TensorFlow defers kernel gradients, and keeps every layer's tiles in memory."""
    return tf.identity_n(inputs), lambda *gradients: tf.tuple(gradients)
