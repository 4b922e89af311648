"""RandAugment (arXiv 1909.13719): two random operations for each image, of random strength.

Every operation runs on the whole batch, with strength 0 for the images that did not draw it.
Histogram equalization is left out, since it needs a scatter.
"""

import math

from keras import ops

from pipeline.augmentation.base import Examples, TransformContext
from pipeline.augmentation.color import scale_color
from pipeline.augmentation.shear import MAX_ANGLE, Shear, apply_shears
from pipeline.types import Tensor

OPERATIONS = (
    *("identity", "autocontrast", "solarize", "posterize", "brightness", "contrast", "saturation"),
    *("sharpness", "rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
)
MAX_SHEAR = 0.3
MAX_TRANSLATION = 0.25  # Of the side.
MAX_COLOR_CHANGE = 0.6


def apply_randaugment(examples: Examples, context: TransformContext) -> Examples:
    values = context.random_values
    indices, signed = ops.floor(values[:2] * len(OPERATIONS)), 2 * values[2:] - 1
    strengths = {
        name: ops.clip(ops.sum(ops.where(indices == index, signed, 0.0), axis=0), -1, 1)
        for index, name in enumerate(OPERATIONS)
    }
    images = _change_values(
        examples.images, {k: x[:, None, None, None] for k, x in strengths.items()}
    )
    height, width = images.shape[1:3]
    angle, zero = strengths["rotate"] * MAX_ANGLE, 0 * strengths["rotate"]
    outer = Shear(-ops.tan(angle / 2), zero, math.tan(MAX_ANGLE / 2) * height / 2)
    first = Shear(
        outer.slope + MAX_SHEAR * strengths["shear_x"],
        MAX_TRANSLATION * width * strengths["translate_x"],
        outer.max_shift + MAX_SHEAR * height / 2 + MAX_TRANSLATION * width,
    )
    second = Shear(
        ops.sin(angle) + MAX_SHEAR * strengths["shear_y"],
        MAX_TRANSLATION * height * strengths["translate_y"],
        (math.sin(MAX_ANGLE) + MAX_SHEAR) * (width / 2 + outer.max_shift)
        + MAX_TRANSLATION * height,
    )
    return apply_shears(examples._replace(images=images), first, second, outer)


def _change_values(images: Tensor, strengths: dict[str, Tensor]) -> Tensor:
    low, high = (reduce(images, axis=(1, 2), keepdims=True) for reduce in (ops.min, ops.max))
    stretched = (images - low) * (255 / ops.maximum(high - low, 1.0))
    images = ops.where(
        ops.logical_and(strengths["autocontrast"] != 0, high > low), stretched, images
    )
    images = ops.where(images > 256 - 128 * ops.abs(strengths["solarize"]), 255 - images, images)
    step = 2 ** ops.round(4 * ops.abs(strengths["posterize"]))
    images = ops.where(step > 1, ops.floor(images / step) * step, images)
    padded = ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    neighbors = (
        padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]
    )
    images += MAX_COLOR_CHANGE * strengths["sharpness"] * (images - neighbors / 4)
    factors = (
        1 + MAX_COLOR_CHANGE * strengths[x] for x in ("brightness", "contrast", "saturation")
    )
    return ops.clip(scale_color(images, *factors), 0, 255)
