"""Features that hold unencoded pixels: packed bytes, a list of numbers, or a serialized tensor."""

import io
import math
import re
import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from image_shards.formats.example_proto import Features
from image_shards.imaging.encode import encode_portable_map
from image_shards.imaging.intensity import encode_float_map

_HEIGHT, _WIDTH, _CHANNELS, _SHAPE = (
    re.compile(rf"(?i)(^|[/_])({names})$")
    for names in ("height|rows", "width|cols|columns", "depth|channels", "shape")
)
# A TensorProto's dtype, two or three dimensions, and the tag of its content.
_TENSOR_HEADER = re.compile(
    rb"\x08(.)\x12.((?:\x12.\x08[\x80-\xff]*[\x01-\x7f]){2,3})\x22", re.DOTALL
)
_TENSOR_DIMENSION = re.compile(rb"\x12.\x08([\x80-\xff]*[\x01-\x7f])", re.DOTALL)
_TENSOR_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 9: "<i8", 17: "<u2", 19: "<f2"}
# Packed bytes do not state their dtype. It is the first of these that fits their size and values.
_PACKED_DTYPES = ("<i8", "<f8", "<i4", "<f4", "u1", "<u2")
_MAX_MAGNITUDE, _MIN_MAGNITUDE = 65535, 1e-20
_MAX_PLANAR_GRADIENT_RATIO = 0.8


def is_shape_key(key: str) -> bool:
    return any(pattern.search(key) for pattern in (_HEIGHT, _WIDTH, _CHANNELS, _SHAPE))


def is_packed_uint8(features: Features, key: str, pixels: np.ndarray) -> bool:
    """Whether the feature's bytes are exactly `pixels`, so that they can be read by offset."""
    value = features[key][0]
    return isinstance(value, bytes) and len(value) == pixels.size and pixels.shape[2] in (1, 3)


def parse_raw_pixels(
    features: Features, key: str, dtype: str | None = None, mask_size: tuple[int, int] | None = None
) -> np.ndarray:
    """Returns the feature `key` with shape (height, width, channels), in its stored dtype.

    Args:
        features: One record. Without shape features, its image is taken to be square.
        key: The feature to parse.
        dtype: The dtype of packed bytes. By default it is inferred from their size and values.
        mask_size: The image's height and width, if `key` is its mask.

    Raises:
        ValueError: The number of values fits no supported shape.
    """
    value = features[key][0]
    if isinstance(value, bytes) and (tensor := _parse_tensor(value)) is not None:
        return tensor
    size, channel_count = (mask_size, 1) if mask_size else _get_declared_shape(features)
    is_packed = isinstance(value, bytes)
    for values in _interpret_bytes(value, dtype) if is_packed else [np.array(features[key])]:
        for channels in [channel_count] if channel_count else [1, 3, 4][: 3 if size else 2]:
            height, width = size or (math.isqrt(values.size // channels),) * 2
            is_supported = channels in (1, 3) or (channels == 4 and values.dtype == np.uint8)
            if is_supported and values.size == height * width * channels > 0:
                return values.reshape(height, width, channels)
    length = f"{len(value):,} bytes" if is_packed else f"{len(features[key]):,} values"
    expected = "a square image, and there are no `height` and `width` features"
    if size:
        expected = f"{size[0]}x{size[1]} pixels with {channel_count or '1, 3 or 4'} channels"
        expected += "; at most 4 channels are supported" * (channel_count > 4)
    raise ValueError(f"{key!r} is not an encoded image, and its {length} do not fit {expected}")


def infer_dtype(records: Iterable[Features], key: str) -> str:
    """Returns the most common dtype of `key`. An all-zero image fits any, and is not counted."""
    images = [parse_raw_pixels(features, key) for features in records]
    return statistics.mode([pixels.dtype.str for pixels in images if pixels.any()] or ["|u1"])


def convert_from_planar(pixels: np.ndarray) -> np.ndarray:
    """Reinterprets values that were stored channel by channel, as CIFAR-10's are."""
    height, width, channels = pixels.shape
    return pixels.reshape(channels, height, width).transpose(1, 2, 0)


def is_planar(images: Iterable[np.ndarray]) -> bool:
    """Whether color images are clearly smoother, along both axes, after `convert_from_planar`."""
    gradients = np.zeros((2, 2))
    for pixels in images:
        if pixels.shape[2] == 3:
            layouts = np.array([pixels, convert_from_planar(pixels)], np.float32)
            for axis in (1, 2):
                gradients[:, axis - 1] += np.abs(np.diff(layouts, axis=axis)).sum(axis=(1, 2, 3))
    return bool((gradients[1] < _MAX_PLANAR_GRADIENT_RATIO * gradients[0]).all())


def encode_raw_pixels(pixels: np.ndarray) -> bytes:
    """Returns a lossless image file. Wider dtypes are scaled later, by the intensity range."""
    if pixels.dtype != np.uint8:
        white_level = 1 if pixels.dtype.kind == "f" else 65535 if pixels.itemsize == 2 else 255
        return encode_float_map(pixels, white_level)
    if pixels.shape[2] != 4:
        return encode_portable_map(pixels)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG", compress_level=1)
    return stream.getvalue()


def _get_declared_shape(features: Features) -> tuple[tuple[int, int] | None, int]:
    """Returns (height, width) or None, and the channel count or 0."""

    def find_integers(pattern: re.Pattern[str]) -> list[Any]:
        keys = (key for key in sorted(features, key=len) if pattern.search(key))
        return next((features[k] for k in keys if set(map(type, features[k])) == {int}), [])

    channels = find_integers(_CHANNELS)[:1]
    shape = find_integers(_SHAPE) or find_integers(_HEIGHT)[:1] + find_integers(_WIDTH)[:1]
    if len(shape) not in (2, 3):
        return None, channels[0] if channels else 0
    return (shape[0], shape[1]), [*shape[2:], *channels, 0][0]


def _interpret_bytes(data: bytes, known_dtype: str | None) -> Iterable[np.ndarray]:
    """Yields `data` in each dtype under which its values are plausible intensities."""
    for dtype in map(np.dtype, [known_dtype] if known_dtype else _PACKED_DTYPES):
        if data and len(data) % dtype.itemsize == 0:
            values = np.frombuffer(data, dtype)
            if known_dtype or dtype.itemsize <= 2 or _is_plausible(values):
                yield values


def _is_plausible(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        if not -_MAX_MAGNITUDE <= values.min() <= values.max() <= _MAX_MAGNITUDE:
            return False
    return bool((np.abs(values[values != 0]) >= _MIN_MAGNITUDE).all())


def _parse_tensor(data: bytes) -> np.ndarray | None:
    """Parses the output of `tf.io.serialize_tensor`. Returns None for any other bytes."""
    if not (header := _TENSOR_HEADER.match(data)) or header[1][0] not in _TENSOR_DTYPES:
        return None
    shape = [
        sum((byte & 127) << 7 * index for index, byte in enumerate(varint))
        for varint in _TENSOR_DIMENSION.findall(header[2])
    ]
    dtype = np.dtype(_TENSOR_DTYPES[header[1][0]])
    content = data[-math.prod(shape) * dtype.itemsize :]
    pixels = np.frombuffer(content, dtype).reshape(shape[0], shape[1], -1)
    if pixels.shape[2] not in (1, 3) and not (pixels.shape[2] == 4 and dtype == np.uint8):
        raise ValueError(f"its tensor has shape {tuple(shape)}, expected 1 or 3 channels last")
    return pixels
