"""oneDNN convolves a batch of one image with its reference implementation on AVX2."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from pipeline.engines.tensorflow_engine import TensorFlowEngine
from pipeline.evaluate import evaluate
from pipeline.predict import predict
from pipeline.train import train
from tests.pipeline import helpers

pytestmark = pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="JAX does not use oneDNN")


@pytest.mark.parametrize(("side", "image_count"), [(12, 1), (400, 3)])
def test_scoring_and_prediction_never_run_on_one_image(tmp_path, monkeypatch, side, image_count):
    batch_sizes, shard_batch = [], TensorFlowEngine.shard_batch

    def record_batch_size(engine, batch):
        batch_sizes.extend(
            [len(batch["image"]) // engine.replica_count] if "image" in batch else []
        )
        return shard_batch(engine, batch)

    monkeypatch.setattr(TensorFlowEngine, "shard_batch", record_batch_size)
    data = helpers.create_shards(tmp_path, shape=(side, side), train=6, validation=image_count)
    metrics = train(data, tmp_path / "run", model=helpers.DROPOUT_MODEL, steps=1, augment="none")
    assert metrics["validation"]["examples"] == image_count
    assert evaluate(tmp_path / "run", data)["examples"] == image_count
    predict(tmp_path / "run", tmp_path / "source/train/red/train2.png", tmp_path / "p.csv")
    assert set(batch_sizes) == {2}


@pytest.mark.parametrize("layer_class", [keras.layers.Conv2D, keras.layers.SeparableConv2D])
def test_cpu_kernel_pads_one_image_and_keeps_outputs_and_gradients(layer_class):
    model = keras.Model(inputs := keras.Input((9, 9, 3)), layer_class(4, 3, strides=2)(inputs))
    image = tf.random.stateless_normal((1, 9, 9, 3), (0, 0))

    def compute_outputs_and_gradients():
        with tf.GradientTape() as tape:
            tape.watch(image)
            outputs = model(image) ** 2
        return outputs, *tape.gradient(outputs, [image, *model.trainable_variables])

    expected = compute_outputs_and_gradients()
    helpers.create_engine().install_kernels(model)
    function = tf.function(compute_outputs_and_gradients, autograph=False)
    operations = function.get_concrete_function().graph.get_operations()
    assert {op.inputs[0].shape[0] for op in operations if op.type == "Conv2D"} == {2}
    for actual_array, expected_array in zip(function(), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (4, 3)])
@pytest.mark.parametrize(("kernel_size", "strides"), [(3, 1), (3, 2), (5, 2), (4, 3)])
def test_cpu_kernel_pads_images_smaller_than_its_kernel(size, kernel_size, strides):
    layer = keras.layers.Conv2D(4, kernel_size, strides, "same", bias_initializer="ones")
    model = keras.Model(inputs := keras.Input((*size, 3)), layer(inputs))
    images = tf.random.stateless_normal((2, *size, 3), (0, 0))
    expected = model(images)
    helpers.create_engine().install_kernels(model)
    graph = tf.function(lambda: model(images), autograph=False).get_concrete_function().graph
    (convolution,) = (op for op in graph.get_operations() if op.type == "Conv2D")
    assert min(convolution.inputs[0].shape[1:3]) >= kernel_size
    np.testing.assert_allclose(model(images), expected, atol=1e-5)
