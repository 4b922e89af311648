"""BatchNorm as a jitted function, which JAX traces and differentiates once for each shape."""

from functools import partial

import jax
import jax.numpy as jnp
import keras

from image_models.build import list_layers
from pipeline.types import Tensor


def install_batch_norm(model: keras.Model) -> None:
    """Changes how `model`'s BatchNorm layers compute. Their weights are unaffected."""
    for layer in list_layers(model):
        if type(layer) is keras.layers.BatchNormalization and not (
            layer.synchronized or layer.renorm
        ):
            layer.call = partial(_call_batch_norm, layer)


def _call_batch_norm(
    layer: keras.Layer, inputs: Tensor, training: bool | None = None, mask: Tensor = None
) -> Tensor:
    if mask is not None or not (training and layer.trainable) or inputs.dtype == "float64":
        return type(layer).call(layer, inputs, training, mask)
    gamma = layer.gamma.value if layer.scale else None
    beta = layer.beta.value if layer.center else None
    outputs, *moments = _normalize(
        inputs, gamma, beta, layer.axis, layer.epsilon, layer.compute_dtype
    )
    for variable, value in zip((layer.moving_mean, layer.moving_variance), moments, strict=True):
        variable.assign(variable.value * layer.momentum + value * (1.0 - layer.momentum))
    return outputs


@partial(jax.jit, static_argnames=("axis", "epsilon", "dtype"))
def _normalize(
    inputs: Tensor, gamma: Tensor, beta: Tensor, axis: int, epsilon: float, dtype: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs in `dtype`, and the batch's float32 mean and variance."""
    inputs = inputs.astype("float32")
    axes = tuple(index for index in range(inputs.ndim) if index != axis % inputs.ndim)
    # One pass over the inputs has less rounding error than bfloat16, but more than float32.
    if dtype == "bfloat16":
        mean = inputs.mean(axes)
        variance = jnp.maximum(jnp.square(inputs).mean(axes) - jnp.square(mean), 0)
    else:
        mean, variance = keras.ops.moments(inputs, axes)
    outputs = keras.ops.batch_normalization(inputs, mean, variance, axis, beta, gamma, epsilon)
    return outputs.astype(dtype), mean, variance
