"""Exported models load without Shardline."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from image_shards.errors import UserError
from pipeline.export import export
from pipeline.runs.model_io import load_model
from tests.pipeline import helpers


def test_exported_models_match_the_run(finished_run, tmp_path):
    images = helpers.create_labeled_images(np.arange(3), (12, 12), np.random.default_rng(5))
    expected = np.array(load_model(finished_run)(images))
    assert expected.argmax(1).tolist() == [0, 1, 2]
    exported = keras.saving.load_model(export(finished_run, tmp_path / "model.keras"))
    assert all(type(layer).__module__.startswith("keras") for layer in exported.layers)
    np.testing.assert_allclose(exported(images), expected, atol=1e-5)
    saved = tf.saved_model.load(export(finished_run, tmp_path / "saved"))
    np.testing.assert_allclose(saved.serve(images), expected, atol=1e-4)
    with pytest.raises(UserError, match="already exists"):
        export(finished_run, tmp_path / "saved")
