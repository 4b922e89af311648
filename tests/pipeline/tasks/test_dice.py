"""The Dice metric and mask postprocessing, against NumPy and scikit-learn."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from keras import ops
from sklearn.metrics import f1_score

from pipeline.inference.evaluator import compute_scoring_outputs
from pipeline.tasks.dice import MIN_AREAS, THRESHOLDS
from pipeline.tasks.segmentation import SegmentationTask

TASK = SegmentationTask(("a", "background", "b"))


@pytest.fixture(scope="module")
def examples():
    """Noisy logits, and labels with void pixels. Most images lack one class or both."""
    rng, labels = np.random.default_rng(0), np.ones((6, 16, 16), np.uint8)
    labels[:3, :6, :8], labels[1:4:2, 9:, 4:], labels[:, -1] = 0, 2, 255
    logits = rng.normal(size=(*labels.shape, 3)) + 3 * (labels[..., None] == np.arange(3))
    return logits.astype(np.float32), labels


def accumulate(task, logits, labels):
    batch = {"image": ops.convert_to_tensor(logits), "label": ops.convert_to_tensor(labels)}
    outputs = compute_scoring_outputs(lambda x: x, task, batch)
    accumulator = task.create_accumulator()
    accumulator.add_batch({name: ops.convert_to_numpy(x) for name, x in outputs.items()})
    return accumulator


def postprocess(logits, threshold, min_area):
    exponentials = np.exp(logits)
    best = exponentials[..., ::2].max(axis=-1)
    is_foreground = best / (best + exponentials[..., 1]) > threshold
    masks = np.where(is_foreground, 2 * logits[..., ::2].argmax(axis=-1), 1)
    for mask, index in product(masks, (0, 2)):
        if (mask == index).mean() < min_area:
            mask[mask == index] = 1
    return masks


def compute_reference_dice(masks, labels, score=None):
    def compute_dice(a, b):
        return 2 * (a & b).sum() / (a.sum() + b.sum()) if a.any() or b.any() else 1

    pairs = [(y[y != 255], x[y != 255]) for x, y in zip(masks, labels, strict=True)]
    return np.mean([(score or compute_dice)(y == i, x == i) for y, x in pairs for i in (0, 2)])


@pytest.mark.each_engine
def test_dice_is_the_mean_f1_of_each_image_and_foreground_class(examples):
    logits, labels = examples
    task = replace(TASK, parameters={"threshold": 0.7, "min_area": 0.03})
    masks = postprocess(logits, 0.7, 0.03)
    actual = task.compute_predictions(task.activate_logits(logits))
    np.testing.assert_array_equal(actual, masks)
    expected = compute_reference_dice(masks, labels, lambda *x: f1_score(*x, zero_division=1))
    assert accumulate(task, *examples).compute_metrics()["dice"] == pytest.approx(expected)


@pytest.mark.each_engine
def test_fitted_postprocessing_is_the_best_of_a_brute_force_search(examples):
    logits, labels = examples
    accumulator = accumulate(TASK, logits[:2], labels[:2])
    accumulator.merge(accumulate(TASK, logits[2:], labels[2:]))
    scores = [
        compute_reference_dice(postprocess(logits, *pair), labels)
        for pair in product(THRESHOLDS, MIN_AREAS)
    ]
    np.testing.assert_allclose(accumulator.dice_grid.ravel() / 12, scores)
    assert TASK.fit_postprocessing(accumulator, "mean_iou") == TASK
    task = TASK.fit_postprocessing(accumulator, "dice")
    assert accumulate(task, *examples).compute_metrics()["dice"] == pytest.approx(max(scores))
    assert max(scores) > accumulator.compute_metrics()["dice"] + 0.3

    out_of_fold = task.create_accumulator()
    out_of_fold.add_batch(accumulator.get_outputs())
    assert out_of_fold.compute_metrics()["dice"] == pytest.approx(max(scores))
