import io

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from pipeline.lineage.thumbnails import SIDE, create_thumbnails, find_copies
from tests.image_shards.helpers import create_noise, encode_image


def create_photographs(count, size=(64, 64)):
    return np.stack([cv2.resize(create_noise(seed, (5, 5, 3)), size) for seed in range(count)])


def recompress(images, quality):
    files = (encode_image(pixels, "JPEG", quality=quality) for pixels in images)
    return np.stack([Image.open(io.BytesIO(data)) for data in files])


def match(queries, references):
    return find_copies(*(create_thumbnails(x, min(x.shape[1:3])) for x in (queries, references)))


@pytest.mark.parametrize("size", [(64, 64), (37, 50), (12, 12)])
def test_batched_thumbnails_equal_those_of_single_images(size):
    images = create_photographs(9, size)[..., :1].copy()
    expected = [cv2.resize(x, (SIDE, SIDE), interpolation=cv2.INTER_AREA).ravel() for x in images]
    thumbnails = create_thumbnails(images, min(size))[:, : SIDE**2]
    np.testing.assert_allclose(thumbnails.astype(int), expected, atol=1)


def test_every_one_of_many_copies_is_found():
    images = create_photographs(40)
    copies = np.concatenate([recompress(images, quality) for quality in range(60, 100, 5)])
    assert match(copies, images[:20]).tolist() == ([True] * 20 + [False] * 20) * 8


def test_distinct_digits_do_not_match():
    digits = (load_digits().images * 15).astype(np.uint8)
    images = np.stack([cv2.resize(digit, (32, 32)) for digit in digits])[..., None]
    assert not match(images[::2], images[1::2]).any()


def test_distinct_frames_of_a_fixed_camera_do_not_match():
    rng = np.random.default_rng(0)
    frames = create_photographs(1, (128, 128)) + rng.normal(0, 4, (60, 128, 128, 3))
    for frame, (top, left) in zip(frames, rng.integers(0, 124, (60, 2)), strict=True):
        frame[top : top + 4, left : left + 4] -= 50
    frames = frames.clip(0, 255).astype(np.uint8)
    assert not match(frames[:30], frames[30:]).any()
