"""Multi-label and segmentation metrics. The engines' tests cover single-label metrics."""

import numpy as np
import pytest
from keras import ops
from sklearn import metrics as reference

from image_shards.dataset import VOID
from pipeline.data.loader import Loader
from pipeline.inference.evaluator import Evaluator, compute_scoring_outputs
from tests.pipeline import helpers


def compute_metrics(task_name, *batches):
    """`batches` are pairs of logits and labels."""
    task = helpers.create_task(task_name, batches[0][0].shape[1])
    accumulator = task.create_accumulator()
    for logits, labels in batches:
        batch = {"image": ops.array(logits, "float32"), "label": ops.array(labels, "int32")}
        outputs = compute_scoring_outputs(lambda values: values, task, batch)
        accumulator.add_batch({name: np.array(x) for name, x in (batch | outputs).items()})
    return accumulator.compute_metrics()


@pytest.mark.parametrize("example_count", [7, 1027])
def test_multi_label_metrics_match_scikit_learn(example_count):
    rng = np.random.default_rng(example_count)
    labels = rng.permuted(np.arange(example_count)[:, None].repeat(4, 1) % 2, axis=0)
    logits = (rng.normal(size=(example_count, 4)) + labels).round(1)  # With ties.
    batches = [
        (logits[start:][:100], labels[start:][:100]) for start in range(0, example_count, 100)
    ]
    metrics = compute_metrics("multi_label", *batches, (logits[:1], np.full((1, 4), -1)))
    del metrics["per_class"]
    assert metrics == pytest.approx(
        {
            "examples": example_count,
            "auc": reference.roc_auc_score(labels, logits),
            "accuracy": reference.accuracy_score(labels, logits > 0),
            "macro_f1": reference.f1_score(labels, logits > 0, average="macro"),
            "loss": reference.log_loss(labels.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
        }
    )


@pytest.mark.each_engine
@pytest.mark.parametrize(("example_count", "replica_count"), [(1, 8), (7, 1), (1027, 8)])
def test_segmentation_metrics_exclude_void_and_padding(tmp_path, example_count, replica_count):
    rng = np.random.default_rng(example_count)
    masks = rng.choice(np.array([0, 1, 2, VOID], np.uint8), (example_count, 5, 6))
    images = helpers.create_labeled_images(masks, (5, 6), rng)
    dataset = helpers.create_array_dataset(tmp_path, images, masks, 3, "segmentation")
    engine = helpers.create_engine(replica_count)
    with engine.scope():
        model = helpers.build_per_pixel_model((5, 6, 3), 3)
    model.set_weights([np.eye(3)[None, None, ::-1], np.array([0.01, 0.02, 0.0])])
    loader = Loader(dataset, "test", dataset.image)
    evaluator = Evaluator(
        engine, model, model.weights, helpers.create_task("segmentation"), loader, 512
    )
    metrics = evaluator.evaluate().accumulator.compute_metrics()
    labels, logits = masks[masks != VOID], images[masks != VOID][:, ::-1] / 32 + [0.01, 0.02, 0]
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    del metrics["per_class"], metrics["dice"]  # test_dice.py covers that.
    assert metrics == pytest.approx(
        {
            "examples": example_count,
            "mean_iou": reference.jaccard_score(labels, logits.argmax(1), average="macro"),
            "accuracy": reference.accuracy_score(labels, logits.argmax(1)),
            "macro_f1": reference.f1_score(labels, logits.argmax(1), average="macro"),
            "loss": reference.log_loss(labels, probabilities),
        },
        rel=1e-5,
    )


def test_label_that_is_neither_present_nor_predicted_does_not_lower_macro_f1():
    labels = np.array([[1, 0, 0], [0, 1, 0]])
    assert compute_metrics("multi_label", (labels * 2.0 - 1, labels))["macro_f1"] == 1


def test_constant_logits_give_the_top5_accuracy_of_random_guessing():
    metrics = compute_metrics("single_label", (np.zeros((10, 10)), np.arange(10)))
    assert metrics["top5_accuracy"] == 0.5
