"""The JAX engine's replacements must compute what the stock layers and initializers do."""

import keras
import numpy as np
import pytest

from image_models.build import build_model, set_precision
from tests.pipeline import helpers

pytestmark = [
    pytest.mark.each_engine,
    pytest.mark.skipif(helpers.BACKEND != "jax", reason="JAX only"),
]


def compute_outputs_and_gradient(model, inputs):
    import jax

    def compute_outputs(x):
        weights = model.trainable_variables, model.non_trainable_variables
        outputs, moving_moments = model.stateless_call(*weights, x, training=True)
        return outputs.astype("float32"), moving_moments

    outputs, vjp, moving_moments = jax.vjp(compute_outputs, inputs, has_aux=True)
    return (
        outputs,
        *moving_moments,
        *vjp(np.random.default_rng(1).normal(size=outputs.shape).astype("f")),
    )


@pytest.mark.parametrize(("precision", "mean"), [("bfloat16", 5), ("float32", 3000)])
@pytest.mark.parametrize("options", [{}, {"axis": 1, "scale": False, "center": False}])
def test_batch_norm_equals_the_stock_layer(precision, mean, options):
    inputs = np.random.default_rng(0).normal(mean, 1, (8, 5, 5, 3)).astype(np.float32)
    layers = [keras.layers.BatchNormalization(momentum=0.6, **options), keras.layers.Identity()]
    set_precision(model := keras.Sequential([keras.Input(inputs.shape[1:]), *layers]), precision)
    expected = compute_outputs_and_gradient(model, inputs)
    helpers.create_engine().install_kernels(model)
    assert layers[0].call.func.__name__ == "_call_batch_norm"
    for actual, reference in zip(
        compute_outputs_and_gradient(model, inputs), expected, strict=True
    ):
        np.testing.assert_allclose(actual, reference, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    "name", ["he_normal", "glorot_uniform", "random_normal", "orthogonal", "ones"]
)
def test_host_initializers_follow_the_stock_distributions(name):
    from scipy.stats import ks_2samp

    expected = keras.initializers.get(name)((3, 3, 32, 64))
    with helpers.create_engine().scope():
        actual = keras.initializers.get(name)((3, 3, 32, 64))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert ks_2samp(np.ravel(actual), np.ravel(expected)).statistic < 0.03


def test_building_a_model_compiles_nothing(caplog):
    import jax

    jax.clear_caches()
    with helpers.create_engine().scope(), jax.log_compiles():
        build_model("resnet18", (32, 32, 3), 2)
    assert not [message for message in caplog.messages if "Compiling" in message]
