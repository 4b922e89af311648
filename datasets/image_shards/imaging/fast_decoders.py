"""Decoders for common JPEG, PNG, PGM and PPM files, which are faster than Pillow's."""

import re
import struct

import imagecodecs
import numpy as np
import simplejpeg

from image_shards.dataset import ImageSpec, Pixels
from image_shards.errors import ImageDecodeError
from image_shards.imaging.pillow_io import JPEG_SIGNATURE, MAX_PIXELS
from image_shards.imaging.resize import get_scaled_size

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER, _PNG_HEADER_END = struct.Struct(">16xIIBB"), 33
_PNG_GRAY, _PNG_RGB = 0, 2
_PNG_CHUNKS_THAT_CHANGE_PIXELS = re.compile(rb"tRNS|iCCP|eXIf|acTL")
# The JFIF segment and one or two quantization tables, directly followed by the frame header.
_JPEG_WITHOUT_METADATA = re.compile(
    rb"\xff\xd8\xff\xe0\x00\x10.{14}(\xff\xdb\x00\x43.{65}){1,2}\xff[\xc0\xc2]", re.DOTALL
)
_JPEG_SEGMENT = re.compile(
    rb"\xff(?P<marker>[\xc0-\xc2\xc4\xda\xdb\xdd\xe0-\xef\xfe])(?P<size>..)", re.DOTALL
)
_JPEG_SCAN_MARKER, _ICC_PREFIX = b"\xda", b"ICC_PROFILE\0"
_JPEG_DATA_LOSS_MESSAGE = re.compile("(?i)premature end|bad huffman|bad arithmetic|instead of RST")
_MAX_JPEG_REDUCTION = 8
_PORTABLE_MAP_HEADER = re.compile(rb"P([56]) (\d+) (\d+) 255\n")


def decode_portable_map(data: bytes) -> Pixels | None:
    """Returns a view of a file from `encode_portable_map`, or None for any other file."""
    if not (header := _PORTABLE_MAP_HEADER.match(data)):
        return None
    height, width, is_color = int(header[3]), int(header[2]), header[1] == b"6"
    if not 0 < height * width * (3 if is_color else 1) == len(data) - header.end():
        return None
    shape = (height, width, 3) if is_color else (height, width)
    return np.ndarray(shape, np.uint8, data, header.end())


def read_png_size(data: bytes) -> tuple[int, int]:
    """Returns the height and width of a valid PNG file."""
    width, height, _, _ = _PNG_HEADER.unpack_from(data)
    return height, width


def decode_simple_png(data: bytes) -> Pixels | None:
    """Decodes a complete 8-bit gray or RGB PNG without metadata; returns None for other files."""
    if not data.startswith(PNG_SIGNATURE) or len(data) < _PNG_HEADER_END:
        return None
    width, height, bit_depth, color_type = _PNG_HEADER.unpack_from(data)
    if (
        color_type not in (_PNG_GRAY, _PNG_RGB)
        or bit_depth != 8
        or width * height > MAX_PIXELS
        or not data.endswith(b"IEND\xaeB`\x82")
        or _PNG_CHUNKS_THAT_CHANGE_PIXELS.search(data, _PNG_HEADER_END, data.find(b"IDAT"))
    ):
        return None
    try:
        pixels: Pixels = imagecodecs.spng_decode(data)  # libspng takes half of libpng's time.
    except (imagecodecs.SpngError, ValueError):
        return None  # Pillow decides whether the error is recoverable.
    return pixels


def read_simple_jpeg_header(data: bytes) -> tuple[tuple[int, int], bool] | None:
    """Returns ((height, width), is_gray) for a JPEG without metadata, and None for other files."""
    return read_jpeg_header(data) if _JPEG_WITHOUT_METADATA.match(data) else None


def read_jpeg_profile(data: bytes) -> bytes | None:
    """Returns a JPEG's ICC profile, or b"" if it has none, faster than Pillow.

    Returns None if Pillow must read the metadata: EXIF, several pictures, a profile in several
    parts, or a malformed segment.
    """
    position, profile = len(JPEG_SIGNATURE) - 1, b""
    while data.startswith(JPEG_SIGNATURE) and (segment := _JPEG_SEGMENT.match(data, position)):
        if segment["marker"] == _JPEG_SCAN_MARKER:
            return profile
        start, position = segment.end(), segment.start("size") + int.from_bytes(segment["size"])
        if (
            data.startswith(_ICC_PREFIX + b"\1\1", start)
            and segment["marker"] == b"\xe2"
            and not profile
        ):
            profile = data[start + len(_ICC_PREFIX) + 2 : position]
        elif data.startswith((b"Exif", b"MPF", _ICC_PREFIX), start):
            break
    return None


def read_jpeg_header(data: bytes) -> tuple[tuple[int, int], bool] | None:
    """Returns ((height, width), is_gray) for a gray or YCbCr JPEG, and None for other files."""
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError:
        return None
    if color_space not in ("Gray", "YCbCr") or not 0 < height * width <= MAX_PIXELS:
        return None
    return (height, width), color_space == "Gray"


def decode_jpeg(
    data: bytes,
    stored_size: tuple[int, int],
    is_gray: bool,
    orientation: int,
    spec: ImageSpec | None,
) -> Pixels | None:
    """Decodes at the smallest scale from 1/1 to 1/8 that needs no upsampling to reach `spec`.

    Args:
        data: The content of a JPEG file.
        stored_size: Its height and width, before EXIF orientation.
        is_gray: Whether to return shape (height, width) instead of (height, width, 3).
        orientation: Its EXIF orientation, which determines the scale but is not applied.
        spec: The size that the caller resizes to, or None to decode at full size.

    Returns:
        None after a recoverable error, such as extra bytes between markers, which Pillow accepts.

    Raises:
        ImageDecodeError: Pixel data is missing or corrupt.
    """
    height, width = stored_size
    reduction = 1
    if spec:
        size = (width, height) if orientation > 4 else (height, width)
        min_height, min_width = get_scaled_size(*size, spec)
        max_reduction = min(size[0] // min_height, size[1] // min_width, _MAX_JPEG_REDUCTION)
        while 2 * reduction <= max_reduction:
            reduction *= 2
    try:
        pixels: Pixels = simplejpeg.decode_jpeg(
            data,
            "GRAY" if is_gray else "RGB",
            min_height=-(-height // reduction),
            min_width=-(-width // reduction),
        )
    except ValueError as error:
        if _JPEG_DATA_LOSS_MESSAGE.search(str(error)):
            raise ImageDecodeError(f"truncated or damaged ({error})") from None
        return None
    return pixels[..., 0] if is_gray else pixels
