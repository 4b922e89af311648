"""BatchNorm as one oneDNN kernel, where Keras makes a dozen float32 passes over the inputs."""

from typing import Any

import keras
import tensorflow as tf

from pipeline.types import Tensor


def supports_fused_batch_norm(layer: keras.Layer) -> bool:
    return (
        type(layer) is keras.layers.BatchNormalization
        and layer.input_spec.ndim == 4
        and layer.axis in (-1, 3)
        and not (layer.synchronized or getattr(layer, "renorm", False))
    )


def call_fused_batch_norm(
    layer: keras.layers.BatchNormalization, inputs: Tensor, training: bool = False, mask: Any = None
) -> Tensor:
    """Replaces `layer.call`, for (batch, height, width, channels) `inputs`. `mask` is ignored."""
    variables = (layer.moving_mean, layer.moving_variance)
    moving_moments = [keras.ops.convert_to_tensor(variable.value) for variable in variables]
    training = bool(training and layer.trainable)
    outputs, *batch_moments = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones_like(moving_moments[0]),
        offset=layer.beta.value if layer.center else tf.zeros_like(moving_moments[0]),
        mean=[] if training else moving_moments[0],
        variance=[] if training else moving_moments[1],
        epsilon=layer.epsilon,
        is_training=training,
    )[:3]
    if training:
        for variable, moving, current in zip(variables, moving_moments, batch_moments, strict=True):
            variable.assign(current + layer.momentum * (moving - current))
    return outputs
