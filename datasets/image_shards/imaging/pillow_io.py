"""Opens image files with Pillow, under this package's limit on their size."""

import io
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from image_shards.errors import ImageDecodeError
from image_shards.imaging.dicom import decode_dicom, is_dicom

MAX_PIXELS = 250_000_000  # Above a 200-megapixel phone photograph.
JPEG_SIGNATURE = b"\xff\xd8\xff"
_EXIF_ORIENTATION_TAG = 0x0112
# Pillow supports more formats, but some of their decoders start external programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
# Otherwise Pillow prints a line for each TIFF with too many bands, which the error names.
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())


class UnknownFormatError(ImageDecodeError):
    """Pillow cannot identify the file."""


class _PixelLimitOverride:
    """Raises Pillow's pixel limit to MAX_PIXELS while any thread is inside this context.

    The limit is a global variable that has no per-call override, and Pillow checks it again when
    it loads or crops an image. The application's own value is restored afterwards.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._original_limit: int | None = None
        # A child process must not inherit the lock while another thread holds it.
        acquire, release = self._lock.acquire, self._lock.release
        os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._original_limit = Image.MAX_IMAGE_PIXELS
                if self._original_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._original_limit, MAX_PIXELS)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                Image.MAX_IMAGE_PIXELS = self._original_limit


_pixel_limit_override = _PixelLimitOverride()


@contextmanager
def open_image(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Yields the image with only its header parsed. Load its pixels inside the context.

    Raises:
        UnknownFormatError: `data` is empty, or not in a supported format.
        ImageDecodeError: The header is corrupt, or the image has more than MAX_PIXELS pixels.
    """
    with _pixel_limit_override:
        yield _parse_header(data)


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation from 1 to 8; 1 if it is missing or invalid."""
    if "exif" not in image.info:
        return 1
    orientation = image.getexif().get(_EXIF_ORIENTATION_TAG, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def is_tiff_stack(image: ImageFile.ImageFile) -> bool:
    """Whether a second page has the same size. Smaller pages are previews or pyramid levels."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return False
    first_page_size = image.size
    image.seek(1)
    return image.size == first_page_size


def _count_tiff_bands(data: bytes) -> int:
    """Returns SamplesPerPixel of a TIFF's first page; 0 for another or a corrupt file."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
        stream = io.BytesIO(data)
        stream.seek(tags.next)
        tags.load(stream)
        return int(tags[TiffImagePlugin.SAMPLESPERPIXEL])
    return 0


def _parse_header(data: bytes) -> ImageFile.ImageFile:
    if is_dicom(data):
        return cast(ImageFile.ImageFile, decode_dicom(data, MAX_PIXELS))
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats += ("HEIF",)
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        if image.width * image.height <= MAX_PIXELS:
            return image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except UnidentifiedImageError:
        if data.startswith(JPEG_SIGNATURE):
            raise UnknownFormatError(
                "a JPEG with a damaged header or more than 8 bits per sample"
            ) from None
        if (band_count := _count_tiff_bands(data)) > 1:
            raise UnknownFormatError(
                f"a TIFF with {band_count} bands, in a layout that is neither gray nor RGB; save "
                "the one or three bands to train on"
            ) from None
        raise UnknownFormatError("damaged, or not an image" if data else "empty file") from None
    except (OSError, ValueError) as error:
        raise ImageDecodeError(str(error)) from None
    raise ImageDecodeError(f"more than the limit of {MAX_PIXELS:,} pixels")
