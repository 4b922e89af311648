"""Every task's losses, and every augmentation, pass the TPU graph check."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from pipeline.augmentation.registry import AUGMENTATION_NAMES
from pipeline.inference.evaluator import compute_scoring_outputs
from pipeline.tasks.registry import TASKS
from pipeline.training.step.train_step import TrainStep
from tests.pipeline import helpers, scenarios

pytestmark = pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="traces TPUStrategy")
SHAPE = (9, 12, 3)
LABELS = {
    "single_label": np.zeros(64, np.int32),
    "multi_label": np.zeros((64, 3), np.int32),
    "segmentation": np.zeros((64, *SHAPE[:2]), np.uint8),
    "regression": np.zeros((64, 3), np.float32),
}
CASES = [(name, loss, False) for name, task in TASKS.items() for loss in task.loss_names[1:]]
CASES += [("regression", "mse", False), ("single_label", None, True), ("multi_label", None, True)]


@pytest.mark.parametrize(("name", "loss", "has_soft_labels"), CASES)
def test_step_has_static_shapes_and_xla_kernels(name, loss, has_soft_labels):
    from tests.pipeline.engines import tpu_trace

    engine = tpu_trace.create_tpu_engine()
    task = replace(helpers.create_task(name), loss=loss).fit_targets(lambda: LABELS[name])
    augment = ",".join(AUGMENTATION_NAMES) if loss == "dice" else "mixup"
    with engine.scope():
        model = (
            helpers.build_per_pixel_model if task.is_per_pixel else helpers.build_linear_model
        )(SHAPE, 3)
        model = task.add_output_layers(model)
        step = TrainStep(engine, model, task, helpers.create_settings(augment=augment), 100)
    labels = LABELS["regression" if has_soft_labels else name]
    batch = {"image": np.zeros((64, *SHAPE), np.uint8), "label": labels}
    rows = scenarios.create_array_input(engine, np.arange(64, dtype=np.int32)[None], batch)
    train, iterator = engine.compile_steps(step.apply_batch, rows, 64, [])
    score = engine.compile_prediction(partial(compute_scoring_outputs, step.compute_logits, task))
    for function in (
        train.get_concrete_function(iterator, tf.constant(1)),
        score.get_concrete_function(engine.shard_batch(batch)),
    ):
        operations = list(tpu_trace.iterate_tpu_operations(function.graph))
        assert operations
        assert tpu_trace.find_violations(operations) == []
