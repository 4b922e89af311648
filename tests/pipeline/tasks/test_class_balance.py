"""--balance_classes with unequal class counts."""

import numpy as np
import pytest
from PIL import Image

from shardline import convert, load_model, train
from tests.pipeline.helpers import CLASSES, LINEAR_MODEL, write_class_directories


def test_loss_is_weighted_by_inverse_square_root_of_frequency(tmp_path):
    source = write_class_directories(tmp_path / "source", train=54)
    counts = np.array([18, 4, 2])
    for name, count in zip(CLASSES, counts, strict=True):
        for path in sorted((source / "train" / name).iterdir())[count:]:
            path.unlink()
    data = convert(str(source), str(tmp_path / "shards"), validation_fraction=0)
    run = tmp_path / "run"
    # One full batch with a negligible learning rate: the stored weights give the logged loss.
    options = {"steps": 1, "batch_size": 24, "learning_rate": 1e-12, "label_smoothing": 0.0}
    options |= {"model": LINEAR_MODEL, "augment": "none", "precision": "float32"}
    train(data, run, balance_classes=True, **options)

    kernel, bias = load_model(str(run)).get_weights()
    paths = sorted(source.glob("train/*/*.png"))
    labels = np.repeat(np.arange(3), counts)
    pixels = np.stack([np.asarray(Image.open(path)).ravel() for path in paths])
    logits = (pixels / 128 - 1) @ kernel + bias
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(24), labels]
    expected = np.average(losses, weights=counts[labels] ** -0.5)
    assert losses.mean() != pytest.approx(expected, rel=1e-2)
    history = np.genfromtxt(run / "history.csv", delimiter=",", names=True)
    assert float(history["loss"]) == pytest.approx(expected, rel=1e-4)
