"""The pixel values that --augment=colour passes to the model."""

import numpy as np
from keras import Input, Model, layers
from PIL import Image

from shardline import convert, load_model, train


def build_recorder(shape, class_count):
    """After one step, the moving statistics are those of each input value over the batch."""
    pixels = Input(shape, dtype="uint8")
    values = layers.BatchNormalization()(layers.Flatten()(layers.Rescaling(1.0)(pixels)))
    return Model(pixels, layers.Dense(class_count)(values))


def test_brightness_contrast_and_saturation_vary_by_a_quarter(tmp_path):
    image = np.random.default_rng(0).integers(70, 150, (8, 8, 3), dtype=np.uint8)
    for index in range(256):
        (directory := tmp_path / "source" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    data = convert(str(tmp_path / "source"), str(tmp_path / "shards"), validation_fraction=0)
    run, model = str(tmp_path / "run"), f"{__name__}:build_recorder"
    train(data, run, model=model, steps=1, batch_size=256, augment="colour", precision="float32")
    mean, variance = load_model(run).get_weights()[2:4]

    gray = image.mean(axis=2, keepdims=True)
    factors = np.random.default_rng(0).uniform(0.75, 1.25, (3, 5000, 1, 1, 1))
    brightness, contrast, saturation = factors
    saturated = gray + saturation * (image - gray)
    expected = brightness * (gray.mean() + contrast * (saturated - gray.mean()))
    # The tolerances cover the sampling error of 256 random values.
    np.testing.assert_allclose(mean, expected.mean(axis=0).ravel(), rtol=0.03)
    np.testing.assert_allclose(np.sqrt(variance), expected.std(axis=0).ravel(), rtol=0.1)
