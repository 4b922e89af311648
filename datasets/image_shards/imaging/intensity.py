"""Measures deep images (16-bit, 32-bit or float samples), and scales them to 8 bits."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from image_shards.dataset import IntensityRange, Pixels
from image_shards.errors import UserError
from image_shards.imaging.resize import iterate_strips

_FLOAT_MAP = re.compile(rb"P([fF]) (\d+) (\d+) -(\d+)\n")
_DEEP_COLOR_PPM = re.compile(rb"P6\s+\d+\s+\d+\s+65535\s")
_PNG_DEPTH_OFFSET, _TIFF_BITS_PER_SAMPLE = 24, 258
_OUTLIER_FRACTION = 0.001
# Hot pixels and no-data values are clipped if the other values would get under 32 gray levels.
_MAX_OUTLIER_SPAN_RATIO = 8
_MIN_INTERIOR_LEVELS = 16


class DeepImage(NamedTuple):
    values: NDArray[Any]  # Shape (height, width) if gray, else (height, width, 3).
    white_level: int  # The value that maps to 255 if the dataset has no intensity range.
    opacity: NDArray[Any] | None = None  # Shape (height, width), from 0 to `white_level`.


class IntensityStatistics(NamedTuple):
    minimum: float
    maximum: float
    low_quantile: float
    high_quantile: float
    white_level: int


def encode_float_map(values: NDArray[Any], white_level: int) -> bytes:
    """Encodes shape (height, width, 1 or 3) as a PFM file whose scale field is `white_level`."""
    height, width, channels = values.shape
    header = b"P%s %d %d -%d\n" % (b"f" if channels == 1 else b"F", width, height, white_level)
    return header + values[::-1].astype("<f4").tobytes()


def decode_float_map(data: bytes) -> DeepImage | None:
    """Returns a view of a file from `encode_float_map`, or None for any other file."""
    if not (header := _FLOAT_MAP.match(data)):
        return None
    shape = (int(header[3]), int(header[2]), *([3] if header[1] == b"F" else []))
    return DeepImage(np.ndarray(shape, "<f4", data, header.end())[::-1], int(header[4]))


def is_deep_gray(image: ImageFile.ImageFile) -> bool:
    return image.mode[0] in "IF"


def is_deep_color(image: ImageFile.ImageFile, data: bytes) -> bool:
    """Whether the file has 16-bit color samples, of which Pillow reads only the high byte."""
    if image.mode not in ("RGB", "RGBA", "LA"):
        return False
    if image.format == "PNG":
        return data[_PNG_DEPTH_OFFSET] == 16
    if image.format == "TIFF":
        return 16 in image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, ())  # type: ignore[attr-defined]
    return _DEEP_COLOR_PPM.match(data) is not None


def decode_deep_gray(image: ImageFile.ImageFile) -> DeepImage:
    values, white_level = np.asarray(image), 1 if image.mode == "F" else 65535
    if "transparency" not in image.info:
        return DeepImage(values, white_level)
    opacity = np.uint16(white_level) * (values != image.info["transparency"])
    return DeepImage(values, white_level, opacity)


def decode_deep_color(data: bytes) -> DeepImage | None:
    """Decodes a 16-bit or float color file with OpenCV. Returns None for any other file."""
    log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None
    finally:
        cv2.utils.logging.setLogLevel(log_level)
    if values is None or values.itemsize == 1 or values.shape[2:] not in ((3,), (4,)):
        return None
    opacity = values[..., 3] if values.shape[2] == 4 else None
    return DeepImage(values[..., 2::-1], 1 if values.dtype.kind == "f" else 65535, opacity)


def scale_to_bytes(image: DeepImage, intensity_range: IntensityRange | None) -> Pixels:
    """Maps `intensity_range` to uint8 with clipping, and composites the result over white.

    Raises:
        ValueError: A value is not finite or, without `intensity_range`, outside 0 to `white_level`.
    """
    low, high = intensity_range or (0, image.white_level)
    minimum, maximum = image.values.min(), image.values.max()
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError("it contains NaN or infinite values")
    if not intensity_range and not low <= minimum <= maximum <= high:
        raise ValueError(f"its values range from {minimum} to {maximum}, not 0 to {high}")
    pixels = np.empty(image.values.shape, np.uint8)
    for rows in iterate_strips(*pixels.shape[:2]):
        strip = (image.values[rows] - np.float32(low)) * np.float32(255 / (high - low))
        strip = np.clip(strip, 0, 255)
        if image.opacity is not None:
            opacity = image.opacity[rows] / image.white_level
            strip = 255 - (255 - strip) * (opacity if strip.ndim == 2 else opacity[..., None])
        pixels[rows] = np.rint(strip)
    return pixels


def measure_intensity(image: DeepImage) -> IntensityStatistics | None:
    """Returns the extremes and outer quantiles, or None if a value is not finite."""
    minimum, maximum = float(image.values.min()), float(image.values.max())
    if not np.isfinite([minimum, maximum]).all():
        return None
    step = max(1, min(image.values.shape[:2]) // 128)
    sample = np.sort(image.values[::step, ::step], axis=None)
    sample = _remove_sentinels(sample)
    outlier_count = round(_OUTLIER_FRACTION * len(sample))
    low, high = float(sample[outlier_count]), float(sample[-1 - outlier_count])
    if minimum == maximum:  # A constant image must not affect the dataset's quantiles.
        low, high = math.inf, -math.inf
    return IntensityStatistics(minimum, maximum, low, high, image.white_level)


def _remove_sentinels(sample: NDArray[Any]) -> NDArray[Any]:
    """Removes a saturation or no-data value from a sorted sample, if it is far from the others."""
    interior = sample[(sample > sample[0]) & (sample < sample[-1])]
    if np.count_nonzero(np.diff(interior)) < _MIN_INTERIOR_LEVELS:
        return sample
    low, high = np.float64(interior[0]), np.float64(interior[-1])
    margin = _MAX_OUTLIER_SPAN_RATIO * (high - low)
    return sample[(sample >= low - margin) & (sample <= high + margin)]


def choose_intensity_range(statistics: Sequence[IntensityStatistics]) -> IntensityRange | None:
    """Returns one range for all images, or None if they use the full range of their dtype.

    Raises:
        UserError: The images have dtypes whose ranges differ by a factor of more than 32.
    """
    white_levels = {item.white_level for item in statistics}
    ranges = [_choose_range([s for s in statistics if s.white_level == w]) for w in white_levels]
    needs_clipping = any(s.minimum < 0 or s.maximum > s.white_level for s in statistics)
    if not needs_clipping and ranges == [(0, white_level) for white_level in white_levels]:
        return None
    low, high = _choose_range(statistics)
    if any((type_high - type_low) * 32 < high - low for type_low, type_high in ranges):
        range_list = " and ".join(
            f"{type_low:g} to {type_high:g}" for type_low, type_high in sorted(ranges)
        )
        raise UserError(
            f"The images have sample types with different ranges ({range_list}), so one intensity "
            "range would make some of them black. Convert them to one type, or set "
            "--intensity_range."
        )
    return low, high


def _choose_range(statistics: Sequence[IntensityStatistics]) -> IntensityRange:
    low, high = min(s.minimum for s in statistics), max(s.maximum for s in statistics)
    quantile_low = min(s.low_quantile for s in statistics)
    quantile_high = max(s.high_quantile for s in statistics)
    if 0 < (quantile_high - quantile_low) * _MAX_OUTLIER_SPAN_RATIO < high - low:
        low, high = quantile_low, quantile_high
    # Rounding up to a bit depth avoids clipping brighter images during prediction.
    for bit_count in (1, *range(8, 17)):
        white_level = 2.0**bit_count - 1
        if 0 <= low <= high <= white_level and 2 * (high - low) > white_level:
            return 0.0, white_level
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))
