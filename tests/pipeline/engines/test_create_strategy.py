import sys

import keras
import numpy as np
import pytest

import shardline
from image_shards.errors import UserError
from tests.pipeline import helpers


def fit_model(strategy, shards):

    with strategy.scope():
        model = helpers.build_linear_model((12, 12, 3), 3)
        model.set_weights([np.zeros(weight.shape) for weight in model.weights])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.01), loss)
    batches = shardline.load_batches(shards, batch_size=64, repeat=True)
    pairs = ((batch["image"], batch["label"]) for batch in batches)
    # Under a strategy, Keras discards some batches that it prefetches after the first two.
    model.fit(pairs, steps_per_epoch=2, shuffle=False, verbose=0)
    return model


def test_fit_on_simulated_replicas_matches_one_device(shards):
    strategy = shardline.create_strategy(simulate="v3-8", max_devices=4)
    assert strategy.num_replicas_in_sync == 4
    assert strategy.extended.experimental_enable_get_next_as_optional  # For partial batches.
    model = fit_model(strategy, shards)
    expected = fit_model(shardline.create_strategy(simulate="v5e-1"), shards)
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], atol=1e-6)
    batch = next(shardline.load_batches(shards, "test"))
    np.testing.assert_array_equal(np.argmax(model(batch["image"]), axis=1), batch["label"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"max_devices": 0}, "at least 1, not 0"), ({"simulate": 8}, "simulate")],
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        shardline.create_strategy(**arguments)


def test_missing_tensorflow_names_the_jax_equivalent(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UserError, match="DataParallel"):
        shardline.create_strategy()
