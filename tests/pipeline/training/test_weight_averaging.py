"""--weight_averaging against a moving average of the weights of runs without it."""

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import log_loss

from shardline import convert, load_model, train
from tests.pipeline.helpers import CLASSES, LINEAR_MODEL, write_class_directories

DECAY = 0.15
STEP_COUNT = 3
OPTIONS = {"model": LINEAR_MODEL, "precision": "float32", "optimizer": "sgd", "augment": "none"}
OPTIONS |= {"schedule": "constant", "warmup": 0.0, "learning_rate": 0.002, "batch_size": 12}
OPTIONS["steps_per_epoch"] = STEP_COUNT  # One validation, so the last step is the best.


def compute_loss(source, kernel, bias):
    paths = sorted(source.glob("*/*.png"))
    pixels = np.stack([np.asarray(Image.open(path)).ravel() for path in paths])
    exponentials = np.exp((pixels / 128 - 1) @ kernel + bias)
    labels = [CLASSES.index(path.parent.name) for path in paths]
    return log_loss(labels, exponentials / exponentials.sum(axis=1, keepdims=True))


def test_moving_average_is_validated_and_stored(tmp_path):
    source = write_class_directories(tmp_path / "source", train=12, validation=6)
    data = convert(str(source), str(tmp_path / "shards"))
    expected = [0.0, 0.0]
    for step in range(STEP_COUNT):
        train(data, tmp_path / str(step), steps=step + 1, **OPTIONS)
        raw = load_model(str(tmp_path / str(step))).get_weights()
        decay = min(DECAY, step / (step + 9))
        expected = [decay * a + (1 - decay) * b for a, b in zip(expected, raw, strict=True)]
    expected_loss = compute_loss(source / "validation", *expected)
    assert compute_loss(source / "validation", *raw) != pytest.approx(expected_loss, rel=1e-2)

    run = tmp_path / "averaged"
    metrics = train(data, run, steps=STEP_COUNT, weight_averaging=DECAY, **OPTIONS)
    for actual, reference in zip(load_model(str(run)).get_weights(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-6)
    history = np.genfromtxt(run / "history.csv", delimiter=",", names=True)
    assert float(history["val_loss"]) == pytest.approx(expected_loss, rel=1e-4)
    assert metrics["validation"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
