import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from image_shards.dataset import ImageSpec
from image_shards.errors import ImageDecodeError
from image_shards.imaging.decode import load_image
from image_shards.imaging.masks import GRAY_MULTIPLIER, MaskCoding, load_mask
from image_shards.imaging.resize import apply_exif_orientation
from image_shards.imaging.rle import decode_run_length, encode_run_length
from tests.image_shards.helpers import create_exif, create_noise, encode_image

CODING = MaskCoding({n * GRAY_MULTIPLIER: n for n in range(10)})


def test_run_lengths_are_column_major_and_one_based():
    assert encode_run_length(np.array([[1, 0, 1], [1, 0, 0]], bool)) == "1 2 5 1"


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2)))
def test_run_lengths_round_trip(mask):
    assert (decode_run_length(encode_run_length(mask), *mask.shape) == mask).all()


@pytest.mark.parametrize("run_lengths", ["1", "0 2", "4 2", "1 x", "3 1 1 1"])
def test_invalid_run_lengths_raise_decode_error(run_lengths):
    with pytest.raises(ImageDecodeError):
        decode_run_length(run_lengths, 2, 2)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("is_mask_oriented", [False, True])
@pytest.mark.parametrize("shape", [(32, 48), (32, 32)])
def test_mask_is_aligned_with_exif_oriented_image(orientation, is_mask_oriented, shape):
    stored = np.zeros(shape, np.uint8)
    stored[2:10, 4:20] = 1
    spec = ImageSpec(16, 16, 1, "stretch")
    image = load_image(encode_image(stored * 255, "JPEG", exif=create_exif(orientation)), spec)
    mask = apply_exif_orientation(stored, orientation) if is_mask_oriented else stored
    resized = load_mask(encode_image(mask), CODING, image, spec)
    assert (resized == (image.pixels > 127)).mean() > 0.95


def test_resizing_adds_no_values_and_pads_with_void():
    spec = ImageSpec(13, 13, 3, "pad")
    image = load_image(encode_image(create_noise(0, (20, 40, 3))), spec)
    mask = load_mask(encode_image(create_noise(1, (20, 40)) % 2 * 9), CODING, image, spec)
    assert set(mask.ravel()) == {0, 9, 255}
    assert (mask[0] == 255).all()


def test_mask_with_other_aspect_ratio_raises_decode_error():
    spec = ImageSpec(8, 8, 3, "stretch")
    with pytest.raises(ImageDecodeError, match="mask is 4x8, but the image is 8x8"):
        load_mask(
            encode_image(create_noise(1, (8, 4))),
            CODING,
            load_image(encode_image(create_noise(0))),
            spec,
        )
