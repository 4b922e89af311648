"""Transforms that erase a region of an image, or blend in another image."""

from keras import ops

from pipeline.augmentation.base import Examples, TransformContext
from pipeline.types import Tensor

CUTOUT_FRACTION = 0.375  # Of each side.


def apply_cutout(examples: Examples, context: TransformContext) -> Examples:
    images, values = examples.images, context.random_values[..., None, None, None]
    box = _create_box_mask(images, CUTOUT_FRACTION, values[0], values[1])
    return examples._replace(images=images + box * (128 - images))


def apply_mixup_cutmix(examples: Examples, context: TransformContext) -> Examples:
    """Blends each example with the previous one: by mixup, by CutMix, or by either at random."""
    images, values = examples.images, context.random_values[..., None, None, None]
    mixup_fraction = ops.ones_like(images[..., :1]) * values[0] ** 3 / 2  # Resembles Beta(0.2).
    cutmix_fraction = _create_box_mask(images, ops.sqrt(values[0]), values[1], values[2])
    has_mixup, has_cutmix = "mixup" in context.names, "cutmix" in context.names
    is_mixup = values[3] < has_mixup / (has_mixup + has_cutmix)
    fraction = ops.where(is_mixup, mixup_fraction, cutmix_fraction)
    images += fraction * (ops.roll(images, 1, axis=0) - images)
    fraction = fraction[..., 0] if examples.has_masks else ops.mean(fraction, axis=(1, 2, 3))
    return examples._replace(images=images, mixed_fraction=fraction)


def _create_box_mask(images: Tensor, side: Tensor, center_y: Tensor, center_x: Tensor) -> Tensor:
    """1 inside the box and 0 outside. The arguments are fractions of the image's sides."""
    height, width = images.shape[1:3]
    y = ops.reshape(ops.arange(height, dtype="float32") + 0.5, (height, 1, 1)) / height
    x = ops.reshape(ops.arange(width, dtype="float32") + 0.5, (width, 1)) / width
    distance = ops.maximum(ops.abs(y - center_y), ops.abs(x - center_x))
    return ops.cast(distance < side / 2, "float32")
