"""A network for small images that learns in a few epochs, after arXiv 2404.00498."""

import math

import keras
import numpy as np
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view

MAX_SIDE = 64  # Larger images are average-pooled to about this size.
MIN_VARIANCE = 5e-6  # A quarter of the variance of 8-bit quantization noise.


def build_quicknet(
    images: keras.KerasTensor, class_count: int, widths: tuple[int, ...]
) -> keras.Model:
    """Returns a model from uint8 `images` to logits, with one block for each of `widths`."""
    x = layers.Rescaling(1 / 64, offset=-2)(images)  # Exact in bfloat16, as whitening needs.
    if (factor := math.ceil(min(images.shape[1:3]) / MAX_SIDE)) > 1:
        x = layers.AveragePooling2D(factor)(x)
    # Each whitened direction comes with its negative, so the activation loses nothing.
    x = layers.Conv2D(8 * x.shape[-1], 2, trainable=False, name="whitening")(x)
    # The narrow network is bound by memory traffic, where ReLU is much cheaper.
    activation = "relu" if widths[0] < 64 else "silu"
    x = layers.Activation(activation)(x)
    for width in widths:
        x = _apply_identity_convolution(x, width)
        if min(x.shape[1:3]) > 1:
            x = layers.MaxPooling2D()(x)
        x = _normalize_and_activate(x, activation)
        x = _normalize_and_activate(_apply_identity_convolution(x, width), activation)
    x = layers.Flatten()(layers.MaxPooling2D(x.shape[1:3])(x))
    initializer = keras.initializers.RandomNormal(stddev=1 / widths[-1])
    logits = layers.Dense(
        class_count, use_bias=False, kernel_initializer=initializer, name="logits"
    )(x)
    return keras.Model(images, logits, name="quicknet")


def fit_whitening(model: keras.Model, images: np.ndarray) -> None:
    """Sets the frozen first layer so that it decorrelates 2x2 patches.

    Args:
        model: A model from `build_quicknet`.
        images: uint8 training images `(count, height, width, channels)`.
    """
    layer = model.get_layer("whitening")
    inputs = keras.ops.convert_to_numpy(keras.Model(model.input, layer.input)(images))
    windows = sliding_window_view(inputs, (2, 2), axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    patches = windows.reshape(-1, 4 * inputs.shape[-1]).astype("float64")
    variances, directions = np.linalg.eigh(np.cov(patches, rowvar=False))
    kernel = directions / np.sqrt(variances + 5e-4)
    # Grayscale saved as RGB has constant color directions. They would stay constant through the
    # identity convolutions, and each BatchNorm would multiply their gradient by 100. So they get
    # a random combination of the varying directions.
    image_variances = (patches @ directions).reshape(len(images), -1, len(variances)).var(axis=1)
    is_constant = np.median(image_variances, axis=0) < MIN_VARIANCE
    is_varying = variances >= MIN_VARIANCE
    mixture = np.random.default_rng(0).normal(size=(is_varying.sum(), is_constant.sum()))
    kernel[:, is_constant] += kernel[:, is_varying] @ mixture / np.sqrt(max(1, len(mixture)))
    # Whitening amplifies low-variance directions, such as the color of a grayscale scan. If the
    # weights differed between precisions, the network would learn from their rounding errors.
    kernel = _round_to_bfloat16(np.concatenate([kernel, -kernel], axis=1))
    bias = _round_to_bfloat16(-patches.mean(axis=0) @ kernel)
    layer.set_weights([kernel.reshape(layer.kernel.shape), bias])


def _round_to_bfloat16(values: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.round(mantissas * 256) / 256, exponents))


def _apply_identity_convolution(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    """Applies a 3x3 convolution whose first filters are initialized to the identity."""
    initializer = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    layer = layers.Conv2D(width, 3, padding="same", use_bias=False, kernel_initializer=initializer)
    y = layer(x)
    kernel = np.array(layer.get_weights()[0])
    identity_indices = np.arange(min(x.shape[-1], width))
    kernel[..., identity_indices] = 0
    kernel[1, 1, identity_indices, identity_indices] = 1
    layer.set_weights([kernel])
    return y


def _normalize_and_activate(x: keras.KerasTensor, activation: str) -> keras.KerasTensor:
    return layers.Activation(activation)(layers.BatchNormalization(scale=False, epsilon=1e-4)(x))
