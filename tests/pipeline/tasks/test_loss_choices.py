"""Each value of --loss against Keras's implementation."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import losses, ops

from image_shards.dataset import VOID
from image_shards.errors import UserError
from shardline import evaluate, load_batches, load_model, train
from tests.pipeline import helpers

pytestmark = pytest.mark.each_engine
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(6, 3)).astype(np.float32)
LABELS = np.arange(6, dtype=np.int32) % 3
SOFT_LABELS = RNG.dirichlet(np.ones(3), 6).astype(np.float32)
FLAGS = RNG.integers(0, 2, (6, 3), np.int32)
KERAS_LOSS = losses.CategoricalCrossentropy(from_logits=True)
PROBABILITY_LOSS = losses.SparseCategoricalCrossentropy()


def compute_loss(task_name, loss, logits, labels, **parameters):
    task = replace(helpers.create_task(task_name), loss=loss, parameters=parameters)
    return np.array(task.compute_loss(ops.array(logits), ops.array(labels)))


def compute_hinge(logits, labels):
    return losses.categorical_hinge(ops.one_hot(labels, 3), logits)


def compute_mean(y_true, y_pred):
    return ops.mean(y_pred)


def compute_ambiguous(a, b):
    return ops.sum(a, axis=-1)


@pytest.mark.parametrize(("loss", "gamma"), [(None, 0), ("focal", 2)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_class_losses(loss, gamma, is_soft):
    targets = SOFT_LABELS if is_soft else np.eye(3, dtype=np.float32)[LABELS]
    expected = losses.categorical_focal_crossentropy(targets, LOGITS, 1.0, gamma, from_logits=True)
    actual = compute_loss("single_label", loss, LOGITS, SOFT_LABELS if is_soft else LABELS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("loss", "gamma", "labels"), [("focal", 2, FLAGS), (None, 0, SOFT_LABELS)])
def test_multi_label_losses(loss, gamma, labels):
    expected = losses.binary_focal_crossentropy(labels, LOGITS, gamma=gamma, from_logits=True)
    actual = compute_loss("multi_label", loss, LOGITS, labels).mean(axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_dice_ignores_void_and_absent_classes():
    logits = RNG.normal(size=(2, 5, 6, 3)).astype(np.float32)
    masks = np.stack([RNG.choice(values, (5, 6)) for values in ([0, 1, 2], [0, 2, VOID])]).astype(
        "i"
    )
    dice = compute_loss("segmentation", "dice", logits, masks)
    for index, mask in enumerate(masks):
        probabilities, labels = (
            np.array(ops.softmax(logits[index]))[mask != VOID],
            mask[mask != VOID],
        )
        scores = [losses.dice((labels == c) * 1.0, probabilities[:, c]) for c in np.unique(labels)]
        np.testing.assert_allclose(dice[index], np.mean(scores) * (mask != VOID), atol=1e-5)
    combined = compute_loss("segmentation", "cross_entropy_dice", logits, masks)
    np.testing.assert_allclose(
        combined - dice, compute_loss("segmentation", None, logits, masks), atol=1e-5
    )


@pytest.mark.parametrize("name", ["mse", "mae", "huber"])
def test_regression_losses_are_standardized_and_skip_unknown_targets(name):
    labels, deviation = RNG.normal(size=(6, 3)).astype(np.float32), np.float32([0.5, 1, 4])
    expected = np.array(
        keras.losses.get(name)((labels / deviation)[..., None], (LOGITS / deviation)[..., None])
    )
    labels[0, 1], expected[0, 1] = np.nan, 0
    actual = compute_loss("regression", name, LOGITS, labels, deviation=deviation)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_keras_loss_object_gets_one_hot_labels():
    actual = compute_loss("single_label", f"{__name__}:KERAS_LOSS", LOGITS, LABELS - 1)
    np.testing.assert_allclose(
        actual, compute_loss("single_label", None, LOGITS, LABELS - 1), atol=1e-5
    )


def test_validation_and_evaluate_report_the_loss_in_use(shards, tmp_path):
    metrics = train(
        shards, tmp_path, model=helpers.LINEAR_MODEL, steps=1, loss=f"{__name__}:compute_hinge"
    )
    batch = next(load_batches(shards, "validation"))
    expected = float(ops.mean(compute_hinge(load_model(tmp_path)(batch["image"]), batch["label"])))
    assert metrics["validation"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert evaluate(tmp_path, shards, "validation")["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("dice", "Choose from: cross_entropy, focal"),
        (f"{__name__}:PROBABILITY_LOSS", "from_logits=True"),
        (f"{__name__}:compute_ambiguous", "ambiguous"),
        (f"{__name__}:compute_mean", "Do not average over the batch"),
    ],
)
def test_unsuitable_loss_is_refused(shards, tmp_path, loss, message):
    with pytest.raises(UserError, match=message):
        train(shards, tmp_path, model=helpers.LINEAR_MODEL, steps=1, loss=loss)
