"""TPUs, and GPUs with TF32, round float32 matrix products unless they are told not to."""

import numpy as np
import pytest

from tests.pipeline import helpers

pytestmark = pytest.mark.each_engine


def uses_full_precision():
    """Whether a matrix product that is traced or run now keeps every bit of its operands."""
    if helpers.BACKEND == "jax":
        import jax

        return "HIGHEST" in str(jax.make_jaxpr(lambda x: x @ x)(np.eye(2, dtype=np.float32)))
    import tensorflow as tf

    return not tf.config.experimental.tensor_float_32_execution_enabled()


def test_only_prediction_uses_full_matmul_precision():
    engine, observations = helpers.create_engine(1), []

    def record_precision(batch):
        observations.append(uses_full_precision())
        return batch

    predict = engine.create_predict_function(record_precision, [])
    predict(engine.shard_batch({"image": np.ones((2, 2), np.float32)}))()
    assert observations == [True] and not uses_full_precision()
