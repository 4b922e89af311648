"""Decodes an image file's bytes to a model's input pixels, for conversion and prediction alike."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar, cast

import cv2
import simplejpeg
from PIL import ImageFile

from image_shards.dataset import ImageSpec, IntensityRange, Pixels
from image_shards.errors import ImageDecodeError
from image_shards.imaging.color import convert_to_srgb, flatten_to_opaque, is_gray
from image_shards.imaging.fast_decoders import (
    decode_jpeg,
    decode_portable_map,
    decode_simple_png,
    read_jpeg_header,
    read_jpeg_profile,
    read_simple_jpeg_header,
)
from image_shards.imaging.intensity import (
    DeepImage,
    decode_deep_color,
    decode_deep_gray,
    decode_float_map,
    is_deep_color,
    is_deep_gray,
    scale_to_bytes,
)
from image_shards.imaging.pillow_io import (
    JPEG_SIGNATURE,
    UnknownFormatError,
    get_orientation,
    is_tiff_stack,
    open_image,
)
from image_shards.imaging.resize import apply_exif_orientation, resize_to_spec

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_JPEG_HUFFMAN_TABLE_MARKER = b"\xff\xc4"
P = ParamSpec("P")
T = TypeVar("T")


class DecodeResult(NamedTuple):
    """A decoded image.

    Attributes:
        pixels: uint8 sRGB, shape (height, width) if gray and (height, width, 3) otherwise.
        size: The original height and width, after EXIF orientation.
        orientation: The EXIF orientation that was applied.
        is_unmodified: Whether TensorFlow would decode the file to the same pixels.
        is_deep: Whether the file has a high bit depth: 16-bit, 32-bit or float samples.
        is_stack: Whether the file is a TIFF with more pages of the same size.
    """

    pixels: Pixels
    size: tuple[int, int]
    orientation: int = 1
    is_unmodified: bool = False
    is_deep: bool = False
    is_stack: bool = False


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # Height and width, after EXIF orientation.
    is_gray: bool
    is_deep: bool


def _translate_decoder_errors(function: Callable[P, T]) -> Callable[P, T]:
    """Converts the many exception types that decoders raise for corrupt files."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except ImageDecodeError:
            raise
        except Exception as error:
            raise ImageDecodeError(str(error) or type(error).__name__) from None

    return call_function


@_translate_decoder_errors
def load_image(data: bytes, spec: ImageSpec | None = None) -> DecodeResult:
    """Decodes a file of any supported format, which is detected from its content.

    Args:
        data: The file's content.
        spec: The output size and intensity range, or None for the original size. The result keeps
            the file's channel count.

    Raises:
        ImageDecodeError: The file is corrupt, unsupported, or larger than MAX_PIXELS.
    """
    if not (image := _decode_simple_file(data, spec)):
        return _decode_any_file(data, spec, spec.intensity_range if spec else None)
    if spec and (pixels := resize_to_spec(image.pixels, spec)) is not image.pixels:
        return DecodeResult(pixels, image.size)
    return image


@_translate_decoder_errors
def load_reduced_image(data: bytes, spec: ImageSpec) -> DecodeResult:
    """Like `load_image`, but returns whichever size of at least `spec` is fastest to decode.

    If `spec` has one channel, a color image may be returned as gray.
    """
    if image := _decode_simple_file(data, spec, force_gray=spec.channels == 1):
        return image
    is_large_jpeg = data.startswith(JPEG_SIGNATURE) and min(read_header(data).size) > spec.height
    return _decode_any_file(data, spec if is_large_jpeg else None, spec.intensity_range)


@_translate_decoder_errors
def verify_stored_jpeg(data: bytes, spec: ImageSpec, min_side: int) -> DecodeResult | None:
    """Checks a JPEG file that matches `spec`, and so can be stored without its full-size pixels.

    Returns:
        Gray pixels at a scale that leaves at least `min_side`, or None for any other file.
    """
    if not _is_matching_jpeg(data, spec) or _JPEG_HUFFMAN_TABLE_MARKER not in data:
        return None
    size = spec.height, spec.width
    pixels = decode_jpeg(data, size, True, 1, ImageSpec(min_side, min_side, 1, "stretch"))
    return None if pixels is None else DecodeResult(pixels, size, is_unmodified=True)


def load_pixels(data: bytes, spec: ImageSpec) -> Pixels:
    """Like `load_image`, but returns uint8 pixels of shape (height, width, spec.channels)."""
    return convert_channels(load_image(data, spec).pixels, spec.channels)


def decode_into(data: bytes, spec: ImageSpec, output: Pixels) -> None:
    """Fills the contiguous array `output` with `load_pixels(data, spec)`, avoiding a copy."""
    if _is_matching_jpeg(data, spec):
        with suppress(ValueError):  # `load_pixels` decides whether the error is recoverable.
            simplejpeg.decode_jpeg(data, "GRAY" if spec.channels == 1 else "RGB", buffer=output)
            return
    output[:] = load_pixels(data, spec)


def convert_channels(pixels: Pixels, channels: int) -> Pixels:
    """Converts shape (height, width) or (height, width, 3) to (height, width, channels)."""
    if pixels.ndim == 2 and channels == 3:
        return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))
    if pixels.ndim == 3 and channels == 1:
        pixels = cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))
    return pixels if pixels.ndim == 3 else pixels[..., None]


@_translate_decoder_errors
def read_header(data: bytes) -> ImageHeader:
    """Returns a file's size and sample type. Raises ImageDecodeError if it is unreadable."""
    if deep_image := _decode_without_pillow(data):
        return ImageHeader(deep_image.values.shape[:2], deep_image.values.ndim == 2, True)
    with open_image(data) as image:
        size = image.size if get_orientation(image) > 4 else image.size[::-1]
        return ImageHeader(size, is_gray(image), is_deep_gray(image) or is_deep_color(image, data))


@_translate_decoder_errors
def load_deep_image(data: bytes) -> DeepImage | None:
    """Returns the unscaled samples of a 16-bit, 32-bit or float image; None for an 8-bit image."""
    if deep_image := _decode_without_pillow(data):
        return deep_image
    with open_image(data) as image:
        return _decode_deep_image(image, data)


def _decode_simple_file(
    data: bytes, spec: ImageSpec | None, force_gray: bool = False
) -> DecodeResult | None:
    """Decodes a file without metadata, and does not resize it. Returns None for other files."""
    if (pixels := decode_simple_png(data)) is not None:
        return DecodeResult(pixels, pixels.shape[:2], 1, True)
    if header := read_simple_jpeg_header(data):
        size, is_gray_file = header
        pixels = decode_jpeg(data, size, is_gray_file or force_gray, 1, spec)
        if pixels is not None:
            is_unmodified = not force_gray and _is_portable_jpeg(data, pixels, size)
            return DecodeResult(pixels, size, 1, is_unmodified)
    elif (pixels := decode_portable_map(data)) is not None:
        return DecodeResult(pixels, pixels.shape[:2])
    return None


def _decode_any_file(
    data: bytes, spec: ImageSpec | None, intensity_range: IntensityRange | None
) -> DecodeResult:
    if (profile := read_jpeg_profile(data)) is not None and (header := read_jpeg_header(data)):
        if (jpeg_pixels := decode_jpeg(data, *header, 1, spec)) is not None:
            pixels = _resize_to_srgb(jpeg_pixels, spec, None if header[1] else profile)
            is_unmodified = pixels is jpeg_pixels and _is_portable_jpeg(data, pixels, header[0])
            return DecodeResult(pixels, header[0], 1, is_unmodified)
    elif deep_image := _decode_without_pillow(data):
        pixels = scale_to_bytes(deep_image, intensity_range)
        resized = resize_to_spec(pixels, spec) if spec else pixels
        return DecodeResult(resized, pixels.shape[:2], is_deep=True)
    with open_image(data) as image:
        decoded = jpeg_pixels = None
        if data.startswith(JPEG_SIGNATURE) and image.mode in ("L", "RGB"):
            decoded = jpeg_pixels = decode_jpeg(
                data, image.size[::-1], image.mode == "L", get_orientation(image), spec
            )
        is_deep = is_deep_gray(image) or is_deep_color(image, data)
        # Without an intensity range, the high byte that Pillow reads from a color image is correct.
        needs_scaling = intensity_range or is_deep_gray(image)
        if needs_scaling and (deep_image := _decode_deep_image(image, data)):
            decoded = scale_to_bytes(deep_image, intensity_range)
        if decoded is None:
            decoded, profile = flatten_to_opaque(image)
        else:
            profile = image.info.get("icc_profile") if decoded.ndim == 3 else None
        orientation = get_orientation(image)  # After loading, since Pillow rotates a TIFF itself.
        size = image.size if orientation > 4 else image.size[::-1]
        is_stack = is_tiff_stack(image)
    pixels = _resize_to_srgb(apply_exif_orientation(decoded, orientation), spec, profile)
    is_unmodified = pixels is jpeg_pixels and _is_portable_jpeg(data, pixels, size)
    return DecodeResult(pixels, size, orientation, is_unmodified, is_deep, is_stack)


def _resize_to_srgb(pixels: Pixels, spec: ImageSpec | None, profile: bytes | None) -> Pixels:
    """Resizes first, which leaves fewer pixels to convert."""
    pixels = resize_to_spec(pixels, spec) if spec else pixels
    return convert_to_srgb(pixels, profile) if profile else pixels


def _decode_without_pillow(data: bytes) -> DeepImage | None:
    """Decodes the high-bit-depth files that Pillow cannot open: PFM, and float color TIFF."""
    if not data.startswith(_TIFF_SIGNATURES):
        return decode_float_map(data)
    try:
        with open_image(data):
            return None
    except UnknownFormatError:
        return decode_deep_color(data)


def _decode_deep_image(image: ImageFile.ImageFile, data: bytes) -> DeepImage | None:
    if is_deep_gray(image):
        return decode_deep_gray(image)
    return decode_deep_color(data) if is_deep_color(image, data) else None


def _is_matching_jpeg(data: bytes, spec: ImageSpec) -> bool:
    """Whether `data` is a JPEG without metadata that has the size and channels of `spec`."""
    return read_simple_jpeg_header(data) == ((spec.height, spec.width), spec.channels == 1)


def _is_portable_jpeg(data: bytes, pixels: Pixels, size: tuple[int, int]) -> bool:
    """Whether `pixels` has the full size, and TensorFlow's libjpeg can decode `data`.

    That build may lack arithmetic coding, whose files have no Huffman table.
    """
    return pixels.shape[:2] == size and _JPEG_HUFFMAN_TABLE_MARKER in data
