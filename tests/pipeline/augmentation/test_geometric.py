"""Geometric transforms and RandAugment, against Pillow and NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
from keras import ops
from PIL import Image, ImageEnhance, ImageOps

from image_shards.dataset import VOID
from pipeline.augmentation.base import Examples
from pipeline.augmentation.compose import augment_batch
from pipeline.augmentation.randaugment import OPERATIONS

pytestmark = pytest.mark.each_engine
HEIGHT, WIDTH = 40, 56
_COARSE = np.random.default_rng(0).integers(40, 216, (4, 5, 3), np.uint8)
IMAGE = Image.fromarray(_COARSE).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
MASK = (np.array(IMAGE)[..., 0] // 64).astype(np.int32)
GRAY = (128, 128, 128)
BILINEAR = Image.Resampling.BILINEAR


def augment(name, *random_values, crop_size=None):
    """Transforms IMAGE and MASK, with one list of random values."""
    examples = Examples(ops.array(np.array(IMAGE)[None]), ops.array(MASK[None]), has_masks=True)
    values = ops.array(np.float32(random_values)[:, None])
    result = augment_batch(
        examples,
        {name} if name else (),
        0,
        SimpleNamespace(sample_uniform=lambda *_: values),
        crop_size,
    )
    return np.array(result.images)[0], np.array(result.labels)[0]


def assert_matches(actual, expected, mean_error=2.0):
    image, mask = actual
    assert np.abs(image - np.array(expected, float)).mean() < mean_error
    is_inside = mask != VOID
    assert (mask == image[..., 0] // 64)[is_inside].mean() > 0.9
    assert np.abs(image[~is_inside] - 128.0).sum() <= 6 * (~is_inside).sum() * 3


@pytest.mark.parametrize(("value", "step"), [(0.2, -1), (0.7, 1)])
def test_vertical_flip(value, step):
    np.testing.assert_equal(
        augment("vertical_flip", value), (np.array(IMAGE)[::step], MASK[::step])
    )


@pytest.mark.parametrize(("value", "degrees"), [(0.0, -30), (0.5, 0), (0.75, 15)])
def test_rotation(value, degrees):
    assert_matches(augment("rotate", value), IMAGE.rotate(degrees, BILINEAR, fillcolor=GRAY))


@pytest.mark.parametrize(("y", "x"), [(0, 0), (1, 1), (0, 1)])
def test_resized_crop_reaches_every_corner(y, x):
    box = (x * WIDTH / 2, y * HEIGHT / 2, (x + 1) * WIDTH / 2, (y + 1) * HEIGHT / 2)
    expected = IMAGE.resize((WIDTH, HEIGHT), BILINEAR, box)
    assert_matches(augment("resized_crop", 0, 0.5, y, x), expected, mean_error=0.5)


def test_crop_size_takes_unscaled_pixels():
    expected = (np.array(IMAGE)[:16, -16:], MASK[:16, -16:])
    np.testing.assert_equal(augment(None, 0, 0.999, crop_size=16), expected)


def transform_affine(*coefficients):
    return IMAGE.transform(
        IMAGE.size, Image.Transform.AFFINE, coefficients, BILINEAR, fillcolor=GRAY
    )


def sharpen():
    pixels = np.pad(np.array(IMAGE, float), ((1, 1), (1, 1), (0, 0)), "reflect")
    blurred = sum(np.roll(pixels, shift, axis) for shift in (-1, 1) for axis in (0, 1)) / 4
    return (1.6 * pixels - 0.6 * blurred)[1:-1, 1:-1].round()


def scale_from_mean(axis):
    mean = np.mean(IMAGE, axis=axis, keepdims=True)
    return np.clip(mean + 1.6 * (np.array(IMAGE) - mean), 0, 255)


@pytest.mark.parametrize(
    ("operation", "create_expected", "mean_error"),
    [
        ("identity", lambda: IMAGE, 1e-6),
        ("autocontrast", lambda: ImageOps.autocontrast(IMAGE), 1),
        ("solarize", lambda: ImageOps.solarize(IMAGE, 129), 1e-6),
        ("posterize", lambda: ImageOps.posterize(IMAGE, 4), 1e-6),
        ("brightness", lambda: ImageEnhance.Brightness(IMAGE).enhance(1.6), 1),
        ("contrast", lambda: scale_from_mean(None), 0.5),
        ("saturation", lambda: scale_from_mean(2), 0.5),
        ("sharpness", sharpen, 0.05),
        ("rotate", lambda: IMAGE.rotate(30, BILINEAR, fillcolor=GRAY), 2),
        ("shear_x", lambda: transform_affine(1, 0.3, -0.3 * HEIGHT / 2, 0, 1, 0), 1),
        ("shear_y", lambda: transform_affine(1, 0, 0, 0.3, 1, -0.3 * WIDTH / 2), 1),
        ("translate_x", lambda: transform_affine(1, 0, WIDTH / 4, 0, 1, 0), 1e-6),
        ("translate_y", lambda: transform_affine(1, 0, 0, 0, 1, HEIGHT / 4), 1e-6),
    ],
)
def test_randaugment_operation_at_full_strength(operation, create_expected, mean_error):
    selector = (OPERATIONS.index(operation) + 0.5) / len(OPERATIONS)
    image, mask = augment("randaugment", selector, 0, 1, 1)
    assert np.abs(image - np.array(create_expected(), float)).mean() < mean_error
    if OPERATIONS.index(operation) < OPERATIONS.index("rotate"):
        np.testing.assert_equal(mask, MASK)
    else:
        assert_matches((image, mask), create_expected())
