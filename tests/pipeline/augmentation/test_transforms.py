from types import SimpleNamespace

import numpy as np
import pytest
from keras import ops

from pipeline.augmentation.base import Examples, TransformContext
from pipeline.augmentation.color import jitter_color
from pipeline.augmentation.compose import augment_batch
from pipeline.augmentation.regions import apply_mixup_cutmix

pytestmark = pytest.mark.each_engine
RNG = np.random.default_rng(0)
RANDOM_VALUES = RNG.random((64, 16), np.float32)
MASKS = RNG.choice([0, 7, 255], (16, 3, 4)).repeat(8, 1).repeat(8, 2).astype(np.int32)
IMAGES = MASKS[..., None].repeat(3, -1).astype(np.uint8)


def apply_augmentation(images, masks, names, epoch=0):
    examples = Examples(ops.array(images), ops.array(masks), has_masks=True)
    streams = SimpleNamespace(sample_uniform=lambda _, shape: ops.array(RANDOM_VALUES[: shape[0]]))
    result = augment_batch(examples, names, epoch, streams)
    return np.array(result.images), np.array(result.labels)


@pytest.mark.parametrize(("names", "agreement"), [({"flip", "shift"}, 1.0), ({"scale"}, 0.75)])
def test_geometric_transforms_keep_masks_aligned(names, agreement):
    images, masks = apply_augmentation(IMAGES, MASKS, names)
    assert set(np.unique(masks)) == {0, 7, 255}
    assert (masks != MASKS).mean() > 0.05
    assert (images[..., 0] == masks).mean() >= agreement


def test_each_image_is_flipped_in_every_other_epoch():
    noise = RNG.integers(0, 256, IMAGES.shape, np.uint8)
    first, second = (apply_augmentation(noise, MASKS, {"flip"}, epoch)[0] for epoch in (0, 1))
    np.testing.assert_array_equal(first, second[:, :, ::-1])
    assert 0 < (first == noise).all(axis=(1, 2, 3)).sum() < 16


def test_color_jitter_applies_saturation_contrast_and_brightness():
    images = RNG.uniform(0, 255, (16, 4, 4, 3)).astype(np.float32)
    brightness, contrast, saturation = 0.75 + RANDOM_VALUES[:3, :, None, None, None] / 2
    expected = saturation * images + (1 - saturation) * images.mean(axis=3, keepdims=True)
    expected = contrast * expected + (1 - contrast) * images.mean(axis=(1, 2, 3), keepdims=True)
    context = TransformContext({"colour"}, ops.array(RANDOM_VALUES[:3]), 0)
    actual = jitter_color(Examples(ops.array(images), None, False), context).images
    np.testing.assert_allclose(actual, brightness * expected, atol=1e-3)


@pytest.mark.parametrize("names", [{"mixup"}, {"cutmix"}, {"mixup", "cutmix"}])
@pytest.mark.parametrize("has_masks", [False, True])
def test_targets_and_pixels_are_mixed_in_the_same_proportion(names, has_masks):
    labels = np.arange(16) % 2
    masks = np.broadcast_to(labels[:, None, None], (16, 12, 12)).astype(np.float32)
    labels = masks if has_masks else labels
    examples = Examples(ops.array(masks[..., None]), ops.array(labels, "int32"), has_masks)
    result = apply_mixup_cutmix(examples, TransformContext(names, ops.array(RANDOM_VALUES[:4]), 0))
    images, fraction = np.array(result.images)[..., 0], np.array(result.mixed_fraction)
    assert (images != masks).any()
    expected = images if has_masks else images.mean(axis=(1, 2))
    actual = (1 - fraction) * labels + fraction * np.roll(labels, 1, axis=0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
