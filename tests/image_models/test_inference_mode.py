"""Models with preprocessing layers must give inference-mode results in every interface."""

import json

import keras
import numpy as np
import pytest
from keras import layers

from image_models.build import build_model
from image_models.inference_mode import build_from_json
from pipeline.data.batches import load_batches
from pipeline.evaluate import evaluate
from pipeline.export import export
from pipeline.predict import predict
from pipeline.runs.model_io import load_model
from pipeline.train import train
from tests.pipeline import helpers

pytestmark = pytest.mark.each_engine


def create_layers(class_count):
    return [
        layers.Rescaling(1 / 255),
        layers.Resizing(8, 8),
        keras.Sequential([layers.RandomBrightness(0.3, (0, 1))]),
        layers.RandomContrast(0.5, (0, 1)),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.GlobalAveragePooling2D(),
        layers.Dense(class_count),
    ]


def build_sequential(shape, class_count):
    return keras.Sequential([keras.Input(shape, dtype="uint8"), *create_layers(class_count)])


def build_functional(shape, class_count):
    x = images = keras.Input(shape, dtype="uint8")
    for layer in create_layers(class_count):
        x = layer(x, training=True) if isinstance(layer, layers.Dropout) else layer(x)
    return keras.Model(images, x)


@pytest.mark.parametrize("builder", ["build_sequential", "build_functional"])
def test_every_interface_gives_inference_mode_results(tmp_path, builder):
    shards, run_directory = (
        helpers.create_shards(tmp_path, train=30, validation=9),
        tmp_path / "run_directory",
    )
    metrics = train(
        shards, run_directory, model=f"{__name__}:{builder}", steps=4, learning_rate=0.1
    )
    batch = next(load_batches(shards, "validation"))
    expected = images = batch["image"]
    for layer in load_model(run_directory).layers:
        if not isinstance(layer, layers.InputLayer):
            expected = layer(expected, training=False)
    expected = np.array(expected)
    log_probabilities = expected - np.log(np.exp(expected).sum(axis=1, keepdims=True))
    loss = -log_probabilities[range(9), batch["label"]].mean()
    assert metrics["validation"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert evaluate(run_directory, shards)["loss"] == pytest.approx(loss, abs=1e-5)
    path = predict(run_directory, shards, tmp_path / "predictions.csv", probabilities=True)
    probabilities = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(2, 3, 4))
    np.testing.assert_allclose(probabilities, np.exp(log_probabilities), atol=1e-5)
    functions = [
        load_model(run_directory),
        keras.saving.load_model(export(run_directory, tmp_path / "model.keras")),
    ]
    if helpers.BACKEND == "tensorflow":
        import tensorflow as tf

        saved_model = tf.saved_model.load(export(run_directory, tmp_path / "saved_model"))
        functions.append(saved_model.serve)
    for function in functions:
        np.testing.assert_allclose(function(images), expected, atol=1e-5)
        np.testing.assert_allclose(function(images[:1]), expected[:1], atol=1e-5)


def test_training_flags_stored_by_keras_3_15_are_ignored():
    config = json.loads(build_model("cnn", (8, 8, 1), 2).to_json())
    for layer in config["config"]["layers"]:
        if layer["class_name"] == "Dropout":
            layer["inbound_nodes"][0]["kwargs"] = {"training": False}
    model = build_from_json(json.dumps(config).encode())
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 1), np.uint8)
    assert not np.allclose(model(images, training=True), model(images, training=True))
