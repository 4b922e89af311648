"""Chooses the size and the channel count of a dataset's stored images."""

import math
import statistics
from collections.abc import Iterable
from contextlib import suppress

from image_shards.dataset import ImageSpec
from image_shards.errors import ImageDecodeError
from image_shards.imaging.decode import ImageHeader, read_header
from image_shards.options import MAX_SIDE, ConvertOptions, get_image_size, get_intensity_range

MAX_UNRESIZED_SIDE, DEFAULT_SIDE = 512, 224
_COMMON_FRACTION = 0.9


def read_headers(files: Iterable[bytes | OSError]) -> list[ImageHeader]:
    """Returns the header of each readable file. Decoding reports the unreadable ones later."""
    headers = []
    for data in files:
        if isinstance(data, bytes):
            with suppress(ImageDecodeError):
                headers.append(read_header(data))
    return headers


def choose_image_spec(
    headers: list[ImageHeader], options: ConvertOptions, has_masks: bool = False
) -> ImageSpec:
    """Returns the spec that `options` set, with the remaining fields inferred from the images.

    Args:
        headers: The headers of a sample of the images.
        options: Only `image_size`, `resize` and `intensity_range` are used.
        has_masks: Whether to prefer the higher resolution that segmentation needs.
    """
    resize = options.get("resize", "stretch")
    sizes = [header.size for header in headers] or [(DEFAULT_SIDE, DEFAULT_SIDE)]
    height, width = get_image_size(options) or _choose_size(sizes, has_masks, resize == "crop")
    channels = 1 if headers and all(header.is_gray for header in headers) else 3
    return ImageSpec(height, width, channels, resize, get_intensity_range(options))


def _choose_size(
    sizes: list[tuple[int, int]], has_masks: bool, is_cropped: bool
) -> tuple[int, int]:
    if len(set(sizes)) == 1 and (has_masks or max(sizes[0]) <= MAX_UNRESIZED_SIDE):
        height, width = map(float, sizes[0])
    else:
        short_side = 8 * math.ceil(statistics.median(map(min, sizes)) / 8)
        short_side = min(short_side, MAX_UNRESIZED_SIDE if has_masks else DEFAULT_SIDE)
        ratio = 1 if is_cropped else _find_common_aspect_ratio(sizes)
        height, width = short_side * max(1, 1 / ratio), short_side * max(1, ratio)
    scale = min(
        1,
        MAX_UNRESIZED_SIDE / math.sqrt(height * width),
        (MAX_UNRESIZED_SIDE if has_masks else MAX_SIDE) / max(height, width),
    )
    return max(1, round(height * scale)), max(1, round(width * scale))


def _find_common_aspect_ratio(sizes: list[tuple[int, int]]) -> float:
    """Returns the median width / height if nearly all images are closer to it than to 1, else 1."""
    logarithms = [math.log(width / height) for height, width in sizes]
    median = statistics.median(logarithms)
    closer_count = sum(abs(value - median) < abs(value) for value in logarithms)
    return math.exp(median) if closer_count >= _COMMON_FRACTION * len(sizes) else 1
