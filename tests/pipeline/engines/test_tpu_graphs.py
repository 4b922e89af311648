"""Static checks of the TPU programs, which need no TPU."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np
import pytest
import tensorflow as tf

from image_models.build import build_model, set_precision
from image_models.registry import get_model_spec
from pipeline.augmentation.registry import AUGMENTATION_NAMES
from pipeline.inference.batched import compute_ensemble_predictions
from pipeline.inference.evaluator import compute_scoring_outputs
from pipeline.inference.test_time_augmentation import add_test_time_augmentation
from pipeline.training.step.train_step import TrainStep
from tests.image_models.checkpoints import get_small_variant, list_contract_models
from tests.pipeline import helpers, scenarios

SHAPE = (33, 35, 3)
# Augmentation, test-time augmentation and prediction differ by task, not by model.
ONE_MODEL_FOR_EACH_TASK = ("cnn", "unet")
requires_tensorflow = pytest.mark.skipif(
    helpers.BACKEND != "tensorflow", reason="traces TPUStrategy"
)


def create_train_step(engine, name, build=None, micro_batch_count=1):
    spec = get_model_spec(name)
    task = helpers.create_task("segmentation" if spec.is_per_pixel else "single_label")
    settings = helpers.create_settings(
        optimizer="muon" if spec.default_optimizer == "muon" else "sgd",
        augment=",".join(AUGMENTATION_NAMES) if name in ONE_MODEL_FOR_EACH_TASK else "none",
    )
    with engine.scope(), TemporaryDirectory() as directory:
        model = (
            build() if build else build_model(get_small_variant(name, Path(directory)), SHAPE, 3)
        )
        set_precision(model, "bfloat16")
        train_step = TrainStep(engine, model, task, settings, 100, micro_batch_count)
    labels = np.zeros((64, *SHAPE[:2]), np.uint8) if spec.is_per_pixel else np.zeros(64, np.int32)
    return train_step, {"image": np.zeros((64, *SHAPE), np.uint8), "label": labels}


def create_input(engine, batch):
    return scenarios.create_array_input(engine, np.arange(64, dtype=np.int32)[None], batch)


def trace_training(engine, train_step, batch):
    function, iterator = engine.compile_steps(
        train_step.apply_batch, create_input(engine, batch), 64, []
    )
    concrete_function = function.get_concrete_function(iterator, tf.constant(32))
    # The shorter call at the end of an epoch must not trace again.
    assert function.get_concrete_function(iterator, tf.constant(18)) is concrete_function
    return concrete_function.graph


@pytest.fixture(scope="module")
def trace():
    from tests.pipeline.engines import tpu_trace

    return tpu_trace


@requires_tensorflow
@pytest.mark.parametrize("name", list_contract_models())
def test_every_model_has_tpu_kernels_and_static_shapes(trace, name):
    engine = trace.create_tpu_engine()
    train_step, batch = create_train_step(engine, name)
    assert type(train_step.model.weights[0].value).__name__ == "TPUDistributedVariable"

    training_operations = list(
        trace.iterate_tpu_operations(trace_training(engine, train_step, batch))
    )
    assert trace.find_violations(training_operations) == []
    reduced_shapes = [
        tuple(op.outputs[0].shape) for op in training_operations if op.type == "CrossReplicaSum"
    ]
    expected = train_step.model.trainable_variables + train_step.layer_state.variables
    assert sorted(reduced_shapes) == sorted(tuple(variable.shape) for variable in expected)

    forward = add_test_time_augmentation(train_step.compute_logits, "none", train_step.task)
    scoring = partial(compute_scoring_outputs, forward, train_step.task)
    prediction = partial(compute_ensemble_predictions, [forward], train_step.task)
    for outputs in [scoring, prediction] if name in ONE_MODEL_FOR_EACH_TASK else [scoring]:
        function = engine.compile_prediction(outputs)
        first, second = (
            function.get_concrete_function(engine.shard_batch(batch)) for _ in range(2)
        )
        assert first is second
        operations = list(trace.iterate_tpu_operations(first.graph))
        assert any(operation.type == "Conv2D" for operation in operations)
        assert trace.find_violations(operations) == []


@requires_tensorflow
def test_transformer_pyramid_has_tpu_kernels_and_compiles_with_xla(trace, tmp_path):
    checkpoint = get_small_variant("dinov2_small", tmp_path)
    build = partial(build_model, "unet", SHAPE, 3, checkpoint)
    engine = trace.create_tpu_engine()
    graph = trace_training(engine, *create_train_step(engine, "deeplabv3plus", build))
    assert trace.find_violations(trace.iterate_tpu_operations(graph)) == []

    train_step, batch = create_train_step(helpers.create_engine(1), "deeplabv3plus", build)
    step = tf.function(train_step.apply_batch, jit_compile=True, autograph=False)
    assert np.isfinite(step({key: array[:2] for key, array in batch.items()})).all()


@requires_tensorflow
def test_gradient_accumulation_has_tpu_kernels_and_static_shapes(trace):
    engine = trace.create_tpu_engine()
    train_step, batch = create_train_step(
        engine, "cnn", lambda: helpers.build_dropout_model(SHAPE, 3), micro_batch_count=2
    )
    assert (
        trace.find_violations(
            trace.iterate_tpu_operations(trace_training(engine, train_step, batch))
        )
        == []
    )


@requires_tensorflow
@pytest.mark.parametrize(
    ("operation", "expected_violation"),
    [
        (lambda x: x + tf.cast(tf.strings.length(tf.as_string(x)), x.dtype), "no XLA kernel"),
        (lambda x: x + tf.reduce_sum(tf.boolean_mask(x, x > 0)), "dynamic shape"),
    ],
)
def test_unsupported_operations_fail_the_check(trace, operation, expected_violation):
    def build():
        valid_model = helpers.build_linear_model(SHAPE, 3)
        return keras.Model(
            valid_model.input, keras.layers.Lambda(operation, (3,))(valid_model.output)
        )

    engine = trace.create_tpu_engine()
    graph = trace_training(engine, *create_train_step(engine, "cnn", build))
    assert any(
        violation.startswith(expected_violation)
        for violation in trace.find_violations(trace.iterate_tpu_operations(graph))
    )


@pytest.mark.each_engine
@pytest.mark.parametrize("name", list_contract_models())
def test_step_compiles_with_xla(name):
    engine = helpers.create_engine(8 if helpers.BACKEND == "jax" else 1)
    train_step, batch = create_train_step(engine, name)
    if helpers.BACKEND == "jax":
        import jax

        carry = (engine._get_values(train_step.variables), np.zeros(3, np.float32), np.int32(0))
        shapes = {}
        chunk = next(engine.iterate_chunks(create_input(engine, batch), 64, 32, shapes))
        resident = {key: array.reshape(64, -1) for key, array in batch.items()}
        steps = engine.compile_steps(train_step.apply_batch, train_step.variables, shapes)
        exported = jax.export.export(steps, platforms=["tpu"])(
            carry, resident, chunk, np.array([0, 18], np.int32)
        )
        assert "stablehlo.while" in exported.mlir_module()
        assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
        assert "stablehlo.convolution" in exported.mlir_module()
    else:
        step = tf.function(train_step.apply_batch, jit_compile=True, autograph=False)
        small_batch = {key: tf.constant(array[:8]) for key, array in batch.items()}
        forward = add_test_time_augmentation(
            train_step.compute_logits, "flip_shift", train_step.task
        )
        score = tf.function(
            partial(compute_scoring_outputs, forward, train_step.task),
            jit_compile=True,
            autograph=False,
        )
        for function in [step, score] if name in ONE_MODEL_FOR_EACH_TASK else [step]:
            assert "convolution" in function.experimental_get_compiler_ir(small_batch)(
                stage="optimized_hlo"
            )
