"""Resizes and orients images and masks."""

from collections.abc import Iterator
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from image_shards.dataset import ImageSpec, Pixels

# Up to this downscaling factor, bilinear interpolation is as close to Lanczos as area averaging
# is, in a third of the time.
_MAX_BILINEAR_FACTOR = 1.5
_STRIP_PIXELS = 2**22
_FLIP_CODE_BY_ORIENTATION = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def iterate_strips(height: int, width: int) -> Iterator[slice]:
    """Yields row ranges, so that a large image is processed without full-size temporary arrays."""
    row_count = max(1, _STRIP_PIXELS // width)
    return (slice(top, min(height, top + row_count)) for top in range(0, height, row_count))


def get_scaled_size(height: int, width: int, spec: ImageSpec) -> tuple[int, int]:
    """Returns the height and width of an image scaled to `spec`, before cropping or padding."""
    if spec.resize == "stretch":
        return spec.height, spec.width
    scale = (max if spec.resize == "crop" else min)(spec.height / height, spec.width / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def resize_to_spec(
    array: NDArray[Any], spec: ImageSpec, *, nearest: bool = False, fill: int = 0
) -> Pixels:
    """Scales an image or a mask to the size of `spec`, with a centered crop or padding.

    Args:
        array: uint8, shape (height, width) or (height, width, 3).
        spec: The output size and resize mode.
        nearest: Use nearest-neighbor interpolation, for masks, instead of antialiasing.
        fill: The value of padded pixels.

    Returns:
        `array` itself if it already has that size.
    """
    height, width = array.shape[:2]
    size = spec.height, spec.width
    if (height, width) == size:
        return array
    if spec.resize == "crop":
        scale = min(height / spec.height, width / spec.width)
        crop_height, crop_width = (max(1, round(side * scale)) for side in size)
        top, left = (height - crop_height) // 2, (width - crop_width) // 2
        array = array[top : top + crop_height, left : left + crop_width]
    elif spec.resize == "pad":
        size = get_scaled_size(height, width, spec)
    if nearest:
        array = cv2.resize(array, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    else:
        array = _resize_antialiased(array, *size)
    pad_height, pad_width = spec.height - size[0], spec.width - size[1]
    if pad_height or pad_width:
        top, left = pad_height // 2, pad_width // 2
        borders = top, pad_height - top, left, pad_width - left
        array = cv2.copyMakeBorder(array, *borders, cv2.BORDER_CONSTANT, value=(fill,) * 3)
    return cast(Pixels, array)


def restore_mask_size(mask: Pixels, spec: ImageSpec, height: int, width: int) -> Pixels:
    """Inverts `resize_to_spec` for a mask, and returns shape (height, width).

    Pixels that were cropped away take the value of the nearest edge.
    """
    indices = []
    sides = zip((height, width), get_scaled_size(height, width, spec), mask.shape, strict=True)
    for original_side, scaled_side, mask_side in sides:
        margin = int((mask_side - scaled_side) / 2)
        coordinates = (np.arange(original_side) + 0.5) * scaled_side / original_side + margin
        indices.append(np.clip(coordinates, 0, mask_side - 1).astype(int))
    return np.take(mask[indices[0]], indices[1], axis=1)


def apply_exif_orientation(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Transposes and flips an image or a mask for an EXIF orientation from 1 to 8."""
    if orientation > 4:
        array = cv2.transpose(array)
    flip_code = _FLIP_CODE_BY_ORIENTATION.get(orientation)
    return array if flip_code is None else cv2.flip(array, flip_code)


def _resize_antialiased(pixels: Pixels, height: int, width: int) -> Pixels:
    source_height, source_width = pixels.shape[:2]
    # INTER_AREA averages only if neither side grows, so downscaling is a separate step.
    if source_width > _MAX_BILINEAR_FACTOR * width or source_height > _MAX_BILINEAR_FACTOR * height:
        reduced_size = min(width, source_width), min(height, source_height)
        pixels = cast(Pixels, cv2.resize(pixels, reduced_size, interpolation=cv2.INTER_AREA))
    if pixels.shape[:2] != (height, width):
        pixels = cast(Pixels, cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR))
    return pixels
