import keras
import numpy as np
import pytest

from tests.pipeline import helpers


def install_kernels_and_compare(layer, shape):
    engine, rng = helpers.create_engine(1), np.random.default_rng(0)
    model = keras.Sequential([keras.Input(shape[1:]), layer])
    images = keras.ops.convert_to_tensor(rng.normal(size=shape), "float32")

    def compute_results():
        def compute_loss(values):
            outputs, _ = model.stateless_call(values[1:], [], values[0])
            return keras.ops.sum(keras.ops.sin(outputs)), outputs

        values = [images, *map(keras.ops.convert_to_tensor, model.get_weights())]
        gradients, outputs = engine.compute_gradients(compute_loss, values)
        return np.concatenate([np.ravel(array) for array in (outputs, *gradients)])

    expected = compute_results()
    engine.is_simulated = False
    engine.install_kernels(model)
    np.testing.assert_allclose(compute_results(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"filters": 6, "kernel_size": 7, "groups": 6, "padding": "same"},
        {"filters": 6, "kernel_size": (3, 5), "groups": 6},
        {"filters": 5, "kernel_size": 1},
        {"filters": 5, "kernel_size": (4, 5), "strides": (4, 5)},
    ],
)
def test_replaced_convolution_has_the_stock_outputs_and_gradients(options):
    install_kernels_and_compare(layer := keras.layers.Conv2D(**options), (3, 13, 17, 6))
    assert "convolution_op" in vars(layer)


@pytest.mark.each_engine
@pytest.mark.parametrize("shape, stride", [((1, 5, 5, 4), 1), ((2, 2, 1, 4), 1), ((2, 2, 2, 4), 2)])
def test_padded_convolution_has_the_stock_outputs_and_gradients(shape, stride):
    install_kernels_and_compare(layer := keras.layers.Conv2D(5, 3, stride, "same"), shape)
    assert "call" in vars(layer)
