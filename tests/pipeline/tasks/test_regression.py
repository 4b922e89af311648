import csv
import itertools

import numpy as np
import pytest
from sklearn import metrics as reference

from image_shards.errors import UserError
from pipeline.tasks.grades import assign_grades, fit_thresholds
from shardline import convert, evaluate, load_batches, load_model, predict, train
from tests.image_shards.helpers import write_files
from tests.pipeline import helpers


def write_source(directory, create_targets, count=120):
    """Noisy images whose channels have the levels from which `create_targets` makes the cells."""
    rng, files, rows = np.random.default_rng(0), {}, []
    for index in range(count):
        levels = rng.uniform(0, 1, 3)
        files[f"images/{index}.png"] = (levels * 150 + rng.uniform(0, 100, (8, 8, 3))).astype("B")
        rows.append({"id": index, **create_targets(levels)})
    lines = [rows[0].keys(), *(row.values() for row in rows)]
    return write_files(
        directory, files | {"train.csv": "\n".join(",".join(map(str, x)) for x in lines)}
    )


def read_table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.each_engine
def test_targets_are_learned_scored_and_predicted_in_their_own_units(tmp_path):
    source = write_source(
        tmp_path / "source", lambda x: {"price": 1e6 + 1e5 * x[0], "mass": x[1] / 1e3}
    )
    data = convert(
        source,
        tmp_path / "shards",
        task="regression",
        label_column=["price", "mass"],
        validation_fraction=0.25,
    )
    options = {
        "model": helpers.LINEAR_MODEL,
        "steps": 100,
        "learning_rate": 0.01,
        "precision": "float32",
    }
    metrics = train(data, run := tmp_path / "run", augment="mixup", **options)["validation"]
    batch = next(load_batches(data, "validation", fields=("image", "label", "id")))
    labels, outputs = batch["label"].astype(float), np.array(load_model(run)(batch["image"]), float)
    deviation = next(load_batches(data, "train"))["label"].astype(float).std(axis=0)
    assert metrics["r2"] > 0.8
    assert metrics == pytest.approx(
        {
            "examples": 30,
            "rmse": reference.root_mean_squared_error(labels, outputs),
            "mae": reference.mean_absolute_error(labels, outputs),
            "r2": reference.r2_score(labels, outputs),
            "loss": reference.mean_squared_error(labels / deviation, outputs / deviation),
        },
        rel=1e-3,
    )
    assert evaluate(run, data)["rmse"] == pytest.approx(metrics["rmse"], rel=1e-3)
    rows = read_table(predict(run, data, tmp_path / "predictions.csv"))
    assert [row["id"] for row in rows] == list(batch["id"])
    actual = [[float(row["price"]), float(row["mass"])] for row in rows]
    np.testing.assert_allclose(actual, outputs, rtol=1e-4, atol=1e-8)
    assert (run / "report.html").read_text().count("fill='#2563eb80'") == 2 * 30
    history = read_table(run / "history.csv")
    assert metrics["rmse"] == pytest.approx(
        min(float(row["val_rmse"]) for row in history), rel=1e-3
    )
    with pytest.raises(UserError, match="--balance_classes is for classes"):
        train(data, dry_run=True, balance_classes=True)


def test_grade_thresholds_are_fitted_on_out_of_fold_predictions(tmp_path):
    source = write_source(tmp_path / "source", lambda x: {"grade": int(5 * x[0])})
    data = convert(source, tmp_path / "shards", task="regression", folds=2)
    options = {"model": helpers.LINEAR_MODEL, "steps": 12, "metric": "quadratic_kappa"}
    metrics = train(data, tmp_path / "run", fold="all", **options)["cross_validation"]
    labels = {row["id"]: int(row["grade"]) for row in read_table(f"{source}/train.csv")}
    rows = read_table(tmp_path / "run/oof_predictions.csv")

    def compute_kappa(grades):
        expected = [labels[row["id"]] for row in rows]
        return reference.cohen_kappa_score(expected, grades, labels=range(5), weights="quadratic")

    assert metrics["quadratic_kappa"] == pytest.approx(
        compute_kappa([int(x["grade"]) for x in rows])
    )
    rounded = [round(np.clip(float(row["grade_raw"]), 0, 4)) for row in rows]
    assert metrics["quadratic_kappa"] > compute_kappa(rounded)


def test_fitted_thresholds_match_an_exhaustive_search():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 4, 24)
    values = (0.4 * labels + rng.normal(1, 0.2, 24)).round(1)  # Compressed, and with ties.

    def compute_kappa(thresholds):
        grades = assign_grades(values, [1, 2, 3], thresholds)
        return reference.cohen_kappa_score(labels, grades, labels=[1, 2, 3], weights="quadratic")

    best = max(map(compute_kappa, itertools.combinations(np.unique(values), 2)))
    assert compute_kappa(fit_thresholds(values, labels, [1, 2, 3])) == pytest.approx(best)
    assert best > compute_kappa([1.5, 2.5]) + 0.1


def test_default_model_and_optimizer_learn_a_target(tmp_path):
    source = write_source(tmp_path / "source", lambda x: {"level": 100 * x[0]})
    assert train(source, tmp_path / "run", task="regression", steps=100)["validation"]["r2"] > 0.5
    assert train(source, tmp_path / "run")["steps"] == 100
