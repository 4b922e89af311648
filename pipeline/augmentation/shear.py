"""Rotation as three shears, each made of static slices, since a gather is slow on a TPU."""

import math
from typing import NamedTuple

from keras import ops

from image_shards.dataset import VOID
from pipeline.augmentation.base import Examples, TransformContext
from pipeline.types import Tensor

MAX_ANGLE = math.radians(30)
FILL_VALUE = 128  # For pixels from outside the image. In a mask they are void.


class Shear(NamedTuple):
    """Output pixel `i` of line `j` is input pixel `i + slope * (j - center) + offset`."""

    slope: Tensor  # One for each example, as is `offset`.
    offset: Tensor
    max_shift: float  # A static bound on the shift, in pixels.


def rotate_examples(examples: Examples, context: TransformContext) -> Examples:
    angle = (2 * context.random_values[0] - 1) * MAX_ANGLE
    height, width = examples.images.shape[1:3]
    outer = Shear(-ops.tan(angle / 2), 0 * angle, math.tan(MAX_ANGLE / 2) * height / 2)
    middle = Shear(ops.sin(angle), 0 * angle, math.sin(MAX_ANGLE) * (width / 2 + outer.max_shift))
    return apply_shears(examples, outer, middle, outer)


def apply_shears(examples: Examples, first: Shear, second: Shear, third: Shear) -> Examples:
    """Shears horizontally, vertically, then horizontally again."""
    width, margin = examples.images.shape[2], math.ceil(third.max_shift)

    def transform(pixels: Tensor, fill_value: int, is_nearest: bool) -> Tensor:
        pixels = _shear_rows(pixels - fill_value, first, width + 2 * margin, is_nearest)
        pixels = ops.swapaxes(pixels, 1, 2)
        pixels = ops.swapaxes(_shear_rows(pixels, second, pixels.shape[2], is_nearest), 1, 2)
        return _shear_rows(pixels, third, width, is_nearest) + fill_value

    labels = examples.labels
    if examples.has_masks:
        labels = transform(labels[..., None], VOID, is_nearest=True)[..., 0]
    return examples._replace(images=transform(examples.images, FILL_VALUE, False), labels=labels)


def _shear_rows(pixels: Tensor, shear: Shear, output_width: int, is_nearest: bool) -> Tensor:
    """Shifts each row by the binary digits of its distance. Input and output share their center."""
    height, width = pixels.shape[1:3]
    max_shift = math.ceil(shear.max_shift)
    rows = ops.arange(height, dtype="float32") - (height - 1) / 2
    shifts = shear.slope[:, None] * rows + shear.offset[:, None]
    shifts = ops.clip(shifts, -max_shift, max_shift)[..., None, None] + max_shift
    whole = ops.floor(shifts + 0.5 * is_nearest)
    bit_count = (2 * max_shift).bit_length()
    left_padding = max_shift + (output_width - width) // 2
    right_padding = output_width + 2**bit_count - width - left_padding
    pixels = ops.pad(pixels, ((0, 0), (0, 0), (left_padding, right_padding), (0, 0)))
    for bit in reversed(range(bit_count)):
        is_set = ops.cast(whole, "int32") // 2**bit % 2 == 1
        pixels = ops.where(is_set, pixels[:, :, 2**bit :], pixels[:, :, : -(2**bit)])
    if is_nearest:
        return pixels[:, :, :-1]
    return pixels[:, :, :-1] + (shifts - whole) * (pixels[:, :, 1:] - pixels[:, :, :-1])
