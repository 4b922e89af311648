"""Multi-label training, evaluation and prediction against scikit-learn and NumPy."""

from csv import DictReader
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score

from shardline import convert, evaluate, load_model, predict, train
from tests.pipeline.helpers import LINEAR_MODEL


def test_multi_label_run_learns_and_matches_references(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, (96, 3))
    images = (rng.integers(0, 200, (96, 8, 8, 3)) + 30 * labels[:, None, None]).astype(np.uint8)
    (source := tmp_path / "source").mkdir()
    lines = ["id,a,b,c"]
    for index, (image, row) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(image).save(source / f"{index}.png")
        lines.append(",".join([f"{index}.png", *map(str, row)]))
    (source / "train.csv").write_text("\n".join(lines))
    data = convert(str(source), str(tmp_path / "shards"), validation_fraction=0)
    run = str(tmp_path / "run")
    train(
        data, run, model=LINEAR_MODEL, steps=20, learning_rate=0.02, augment="none", batch_size=32
    )

    kernel, bias = load_model(run).get_weights()
    expected = 1 / (1 + np.exp(-((images.reshape(96, -1) / 128 - 1) @ kernel + bias)))
    metrics = evaluate(run, data, split="train")
    assert metrics["auc"] > 0.85
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, expected))
    assert metrics["accuracy"] == pytest.approx(accuracy_score(labels, expected > 0.5))
    assert metrics["macro_f1"] == pytest.approx(f1_score(labels, expected > 0.5, average="macro"))
    assert metrics["loss"] == pytest.approx(log_loss(labels.ravel(), expected.ravel()), rel=1e-4)

    output = tmp_path / "predictions.csv"
    predict(run, data, output, split="train", probabilities=True)
    rows = list(DictReader(output.read_text().splitlines()))
    assert len(rows) == 96
    for row in rows:
        probabilities = expected[int(Path(row["id"]).stem)]
        np.testing.assert_allclose([float(row[name]) for name in "abc"], probabilities, atol=1e-4)
        assert row["label"].split() == ["abc"[i] for i in np.flatnonzero(probabilities > 0.5)]
