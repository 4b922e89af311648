import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from image_shards.dataset import UNKNOWN_LABEL, VOID
from pipeline.tasks.losses import compute_cross_entropy
from pipeline.training.step.train_step import TrainStep
from tests.pipeline import helpers


@pytest.mark.each_engine
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("class_weights", [None, np.array([0.5, 1, 3], np.float32)])
def test_cross_entropy_equals_that_of_one_hot_targets(smoothing, class_weights):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4, 5, 6, 3)).astype(np.float32)
    labels = rng.choice([0, 1, 2, VOID, UNKNOWN_LABEL], (4, 5, 6)).astype(np.int32)
    targets = (labels[..., None] == np.arange(3)) * (1 if class_weights is None else class_weights)
    targets = (1 - smoothing) * targets + smoothing * targets.mean(axis=-1, keepdims=True)
    expected = -(targets * (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))).sum(axis=-1)
    actual = compute_cross_entropy(ops.array(logits), ops.array(labels), class_weights, smoothing)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.skipif(helpers.BACKEND != "tensorflow", reason="XLA fuses the temporaries")
def test_mask_training_step_allocates_few_tensors_of_the_logits_size():
    engine, shape, class_count = helpers.create_engine(), (4, 16, 16), 150
    settings = helpers.create_settings(label_smoothing=0.0, augment="flip,scale,colour")
    with engine.scope():
        model = helpers.build_per_pixel_model((*shape[1:], 3), class_count)
        train_step = TrainStep(
            engine, model, helpers.create_task("segmentation", class_count), settings, 100
        )
    batch = {"image": tf.zeros((*shape, 3), tf.uint8), "label": tf.zeros(shape, tf.uint8)}
    graph = tf.function(train_step.apply_batch, autograph=False).get_concrete_function(batch).graph
    allocations = [
        operation.type
        for operation in graph.get_operations()
        for output in operation.outputs
        if operation.type != "Reshape"
        and output.shape.num_elements() == np.prod(shape) * class_count
    ]
    # The convolution and its bias, the loss's derivative, and its product with the gradient.
    assert len(allocations) <= 4, allocations
