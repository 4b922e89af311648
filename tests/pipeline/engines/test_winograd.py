import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from image_models.build import build_model, set_precision
from pipeline.engines.cpu.winograd import MAX_TILE_SIZE, Tiling, convolve
from pipeline.engines.tensorflow_engine import TensorFlowEngine
from pipeline.training.step.train_step import TrainStep
from tests.pipeline import helpers, scenarios


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def compute_outputs_and_gradients(function, *inputs):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    upstream = tf.random.stateless_normal(outputs.shape, (0, 0))
    return outputs, *tape.gradient(outputs, inputs, upstream)


@st.composite
def tiling_strategy(draw, is_padded):
    kernel_size = draw(st.integers(1, 5))
    size = draw(st.integers(1 if is_padded else kernel_size, 23))
    return Tiling(size, kernel_size, is_padded, draw(st.integers(kernel_size, MAX_TILE_SIZE)))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@given(data=st.data())
def test_any_tiling_equals_the_direct_convolution(padding, data):
    y_tiling, x_tiling = (data.draw(tiling_strategy(padding == "SAME")) for _ in range(2))
    images = tf.random.stateless_uniform((3, y_tiling.input_size, x_tiling.input_size, 4), (1, 0))
    kernel = tf.random.stateless_normal((y_tiling.kernel_size, x_tiling.kernel_size, 4, 5), (2, 0))
    winograd = compute_outputs_and_gradients(
        lambda *inputs: convolve(*inputs, y_tiling, x_tiling), images, kernel
    )
    direct = compute_outputs_and_gradients(lambda *x: tf.nn.conv2d(*x, 1, padding), images, kernel)
    for actual, expected in zip(winograd, direct, strict=True):
        assert actual.shape == expected.shape
        assert compute_relative_error(actual, expected) < 1e-4


def install_cpu_kernels(model):
    TensorFlowEngine(tf.distribute.get_strategy(), "CPU").install_kernels(model)


def install_kernels_and_list_ops(model, batch_size=64):
    install_cpu_kernels(model)
    return list_ops(model, batch_size)


def list_ops(model, batch_size=64):
    images = tf.TensorSpec((batch_size, *model.input_shape[1:]), model.input.dtype)
    graph = tf.function(model.call, autograph=False).get_concrete_function(images).graph
    return [op.type for op in graph.get_operations()]


def build_single_layer_model(filters=128, kernel_size=3, **options):
    layer = keras.layers.Conv2D(filters, kernel_size, **{"padding": "same"} | options)
    return keras.Model(images := keras.Input((14, 14, 128)), layer(images))


@pytest.mark.parametrize("options", [{}, {"padding": "valid"}, {"kernel_size": (5, 2)}])
def test_wide_layer_uses_winograd_with_its_bias_and_activation(options):
    model = build_single_layer_model(activation="elu", bias_initializer="ones", **options)
    images = tf.random.stateless_normal((64, 14, 14, 128), (0, 0))
    expected = model(images)
    assert "Conv2D" not in install_kernels_and_list_ops(model)
    assert compute_relative_error(model(images), expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"strides": 2},
        {"dilation_rate": 2},
        {"groups": 2},
        {"kernel_size": 1},
        {"kernel_size": 7},
        {"filters": 2},
        {"dtype": "mixed_bfloat16"},
    ],
    ids=str,
)
def test_other_layers_use_direct_convolution(options):
    assert "BatchMatMulV2" not in install_kernels_and_list_ops(build_single_layer_model(**options))


def test_model_of_the_resume_tests_uses_winograd():
    assert "BatchMatMulV2" in install_kernels_and_list_ops(helpers.build_wide_model((12, 12, 3), 3))


def test_simulated_tpu_uses_the_stock_kernels():
    model = build_model("quicknet_medium", (16, 16, 3), 10)
    helpers.create_engine().install_kernels(model)
    assert not {"BatchMatMulV2", "FusedBatchNormV3"} & set(list_ops(model))
    assert {"BatchMatMulV2", "FusedBatchNormV3"} <= set(install_kernels_and_list_ops(model))


def test_dynamic_batch_size_uses_direct_convolution():
    assert "Conv2D" in install_kernels_and_list_ops(build_single_layer_model(), batch_size=None)


def test_algorithm_is_reselected_when_precision_changes():
    model = build_model("quicknet_medium", (16, 16, 3), 10)
    set_precision(model, "bfloat16")
    assert "BatchMatMulV2" not in install_kernels_and_list_ops(model)
    set_precision(model, "float32")
    assert "BatchMatMulV2" in install_kernels_and_list_ops(model)


def test_network_logits_match_direct_convolution():
    keras.utils.set_random_seed(0)
    model = build_model("quicknet_medium", (32, 32, 3), 10)
    images = np.random.default_rng(0).integers(0, 256, (32, 32, 32, 3), np.uint8)
    expected = model(images)
    assert "BatchMatMulV2" in install_kernels_and_list_ops(model, batch_size=32)
    assert compute_relative_error(model(images), expected) < 1e-4


def test_update_with_replicas_and_micro_batches_matches_direct_convolution():
    engine, rng = helpers.create_engine(2), np.random.default_rng(0)
    batches = {
        "image": rng.integers(0, 256, (2, 64, 7, 7, 128), np.uint8),
        "label": rng.integers(0, 3, (2, 64), "i"),
    }

    def compute_kernel_update(uses_winograd):
        keras.utils.set_random_seed(0)
        with engine.scope():
            pixels = keras.Input((7, 7, 128), dtype="uint8")
            x = keras.layers.Rescaling(1 / 128, -1)(pixels)
            x = keras.layers.Conv2D(128, 3, padding="same", activation="tanh")(x)
            model = keras.Model(pixels, keras.layers.Dense(3)(keras.layers.Flatten()(x)))
            train_step = TrainStep(
                engine, model, helpers.create_task(), helpers.create_settings(), 128, 2
            )
        if uses_winograd:
            assert "Conv2D" not in install_kernels_and_list_ops(model, batch_size=16)
        before = model.get_weights()[0]
        scenarios.create_trainer(engine, train_step, batches)(2)
        return model.get_weights()[0] - before

    assert compute_relative_error(compute_kernel_update(True), compute_kernel_update(False)) < 1e-3


@pytest.mark.parametrize(("trainable", "expected_count"), [(True, 1), (False, 0)])
def test_input_gradient_depends_on_kernel_gradient_only_if_trainable(trainable, expected_count):
    model = build_single_layer_model(trainable=trainable)
    install_cpu_kernels(model)
    graph = (
        tf.function(lambda images: compute_outputs_and_gradients(model, images)[1], autograph=False)
        .get_concrete_function(tf.TensorSpec((64, 14, 14, 128)))
        .graph
    )
    subgraph = tf.compat.v1.graph_util.extract_sub_graph(
        graph.as_graph_def(), [graph.outputs[0].op.name]
    )
    matmuls = [
        graph.get_operation_by_name(node.name)
        for node in subgraph.node
        if node.op == "BatchMatMulV2"
    ]
    assert sum(op.outputs[0].shape == (81, 128, 128) for op in matmuls) == expected_count
