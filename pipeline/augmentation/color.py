"""Transforms of pixel values, which leave the labels unchanged."""

from keras import ops

from pipeline.augmentation.base import Examples, TransformContext
from pipeline.types import Tensor

JITTER_STRENGTH = 0.25


def jitter_color(examples: Examples, context: TransformContext) -> Examples:
    """Scales brightness, contrast and saturation by random factors."""
    values = context.random_values[..., None, None, None]
    factors = (1 + JITTER_STRENGTH * (2 * values[index] - 1) for index in range(3))
    return examples._replace(images=scale_color(examples.images, *factors))


def scale_color(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """Each factor is batch x 1 x 1 x 1, and 1 leaves an image unchanged."""
    gray = ops.mean(images, axis=3, keepdims=True)
    mean = ops.mean(gray, axis=(1, 2), keepdims=True)
    return brightness * (mean + contrast * (gray - mean + saturation * (images - gray)))
