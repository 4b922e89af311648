import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from image_shards.dataset import ImageSpec
from image_shards.errors import ImageDecodeError
from image_shards.imaging import resize
from image_shards.imaging.decode import load_image, load_pixels
from image_shards.imaging.fast_decoders import read_jpeg_profile
from tests.image_shards.helpers import create_exif, create_noise, encode_image

SPEC = ImageSpec(32, 48, 3, "crop")
GRADIENT = np.dstack([*(np.mgrid[:32, :48] * 5), np.full((32, 48), 90)]).astype(np.uint8)


def compute_mean_error(a, b):
    return np.abs(np.asarray(a, int) - b).mean()


def create_png(width, height, bit_depth, color_type, rows, *chunks):
    header = struct.pack(">IIBB3x", width, height, bit_depth, color_type)
    chunks = (b"IHDR" + header, *chunks, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    "image_format", ["PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM"]
)
def test_format_is_detected_from_content(image_format):
    pillow_heif.register_heif_opener()
    assert compute_mean_error(load_pixels(encode_image(GRADIENT, image_format), SPEC), GRADIENT) < 5


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(image_format, orientation):
    stored = Image.fromarray(GRADIENT)
    data = encode_image(stored, image_format, exif=create_exif(orientation))
    stored.info["exif"] = create_exif(orientation).tobytes()
    expected = np.asarray(ImageOps.exif_transpose(stored))
    image = load_image(data)
    assert image.size == expected.shape[:2]
    assert compute_mean_error(image.pixels, expected) < 5
    assert not image.is_unmodified or orientation == 1


@pytest.mark.parametrize(
    ("mode", "image_format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("P", "PNG")]
)
def test_color_modes_decode_to_same_rgb(mode, image_format):
    data = encode_image(Image.fromarray(GRADIENT).convert(mode), image_format)
    assert (
        compute_mean_error(load_pixels(data, ImageSpec(8, 12, 3, "crop")), GRADIENT[2::4, 2::4]) < 8
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_not_clipped(image_format):
    data = encode_image(np.array([[0, 257 * 100, 65535]], np.uint16), image_format)
    assert load_image(data).pixels.tolist() == [[0, 100, 255]]


def test_alpha_channel_is_composited_over_white():
    data = encode_image(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]], np.uint8))
    assert load_image(data).pixels.tolist() == [[[255] * 3, [127] * 3, [9, 8, 7]]]


@pytest.mark.parametrize(
    ("bit_depth", "color_type", "row", "key", "expected"),
    [
        (2, 0, b"\x60", b"\0\1", [255, 170]),
        (4, 0, b"\x12", b"\0\1", [255, 34]),
        (8, 0, b"\1\2", b"\0\1", [255, 2]),
        (16, 0, b"\1\1\2\2", b"\1\1", [255, 2]),
        (16, 2, b"\1\1" * 3 + b"\2\2" * 3, b"\1\1" * 3, [[255] * 3, [2] * 3]),
    ],
)
def test_transparent_color_is_composited_over_white(bit_depth, color_type, row, key, expected):
    data = create_png(2, 1, bit_depth, color_type, b"\0" + row, b"tRNS" + key)
    assert load_image(data).pixels.tolist() == [expected]


@pytest.mark.parametrize("color_type", [0, 2])
def test_png_gamma_and_significant_bits_are_ignored_as_in_pillow(color_type):
    row, channels = bytes([10, 100, 200] * 2), 3 if color_type else 1
    chunks = b"gAMA" + struct.pack(">I", 100_000), b"sBIT" + b"\4" * channels
    data = create_png(6 // channels, 1, 8, color_type, b"\0" + row, *chunks)
    assert load_image(data).pixels.tobytes() == Image.open(io.BytesIO(data)).tobytes() == row


def test_png_with_flipped_bit_raises_decode_error():
    data = bytearray(encode_image(create_noise(0)))
    data[100] ^= 1
    with pytest.raises(ImageDecodeError):
        load_image(bytes(data))


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, b""),
        ({"comment": b"text", "progressive": True}, b""),
        ({"icc_profile": b"\xff\xda" * 99, "comment": b"text"}, b"\xff\xda" * 99),
        ({"icc_profile": bytes(70_000)}, None),
        ({"exif": create_exif(6)}, None),
    ],
    ids=["no metadata", "comment", "profile", "profile in two parts", "exif"],
)
def test_jpeg_profile_is_read_without_pillow_if_simple(options, expected):
    data = encode_image(GRADIENT, "JPEG", **options)
    assert read_jpeg_profile(data) == expected
    assert read_jpeg_profile(data[:100]) is None


def test_icc_profile_is_applied_unless_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert load_image(encode_image(GRADIENT, "JPEG", icc_profile=srgb)).is_unmodified
    for image_format in ("JPEG", "PNG"):
        image = load_image(encode_image(GRADIENT, image_format, icc_profile=swapped))
        assert compute_mean_error(image.pixels, GRADIENT[..., ::-1]) < 3
        assert not image.is_unmodified


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6])
def test_truncated_file_raises_decode_error(image_format, kept_fraction):
    data = encode_image(create_noise(0, (64, 64, 3)), image_format)
    with pytest.raises(ImageDecodeError):
        load_pixels(data[: int(kept_fraction * len(data))], ImageSpec(8, 8, 3, "crop"))


def test_jpeg_with_missing_data_fails_but_extra_bytes_are_tolerated():
    data = encode_image(create_noise(0, (64, 64, 3)), "JPEG")
    with pytest.raises(ImageDecodeError, match="truncated or damaged"):
        load_image(data[:1000] + data[-500:])
    padded = load_image(data.replace(b"\xff\xda", b"\0\0\xff\xda", 1))
    assert compute_mean_error(padded.pixels, load_image(data).pixels) < 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_image_above_pixel_limit_is_rejected_from_header():
    with pytest.raises(ImageDecodeError, match="limit of 250,000,000 pixels"):
        load_image(create_png(20_000, 20_000, 8, 2, b""))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("image_format", ["TIFF", "GIF", "BMP"])
def test_pillow_pixel_limit_is_overridden_only_during_decoding(image_format, monkeypatch):
    data = encode_image(GRADIENT, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert load_image(data).size == GRADIENT.shape[:2]
    with pytest.raises(ImageDecodeError):
        load_image(data[:100])
    assert Image.MAX_IMAGE_PIXELS == 10


def test_import_leaves_pillow_settings_unchanged():
    script = """import warnings
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
import image_shards.imaging.decode
assert Image.MAX_IMAGE_PIXELS == limit
assert all(item[2] is not Image.DecompressionBombWarning for item in warnings.filters)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_crop_pad_and_stretch():
    wide = np.repeat(np.array([[50, 100, 100, 200]], np.uint8), 2, 0).repeat(4, 0).repeat(4, 1)

    def resize_image(mode):
        return load_pixels(encode_image(wide), ImageSpec(4, 4, 1, mode))[..., 0].tolist()

    assert resize_image("crop") == [[100] * 4] * 4
    assert resize_image("stretch") == [[50, 100, 100, 200]] * 4
    assert resize_image("pad") == [[0] * 4, *[[50, 100, 100, 200]] * 2, [0] * 4]


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize(("height", "width"), [(20, 20), (37, 37), (400, 30)])
def test_downscaling_is_antialiased(image_format, height, width):
    stripes = np.tile(np.array([0, 255], np.uint8), (304, 152))
    pixels = load_pixels(
        encode_image(stripes, image_format), ImageSpec(height, width, 1, "stretch")
    )
    assert np.abs(pixels - 127.5).max() < 20


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "CMYK", "I;16"])
def test_decoding_in_strips_gives_the_same_pixels(mode, monkeypatch):
    image = Image.fromarray(create_noise(0, (33, 20, 4)))
    image = image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)
    data = encode_image(image, "PNG" if mode == "P" else "TIFF")
    expected = load_image(data).pixels
    monkeypatch.setattr(resize, "_STRIP_PIXELS", 100)
    assert (load_image(data).pixels == expected).all()


def test_transparent_image_is_composited_without_full_size_copies(monkeypatch):
    data = encode_image(np.zeros((3000, 3000, 4), np.uint8))
    sizes, composite = [], Image.alpha_composite
    monkeypatch.setattr(
        Image, "alpha_composite", lambda a, b: sizes.append(a.height) or composite(a, b)
    )
    assert (load_pixels(data, SPEC) == 255).all()
    assert max(sizes) < sum(sizes) / 2
