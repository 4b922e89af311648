"""Ensembles of different models and sizes, against their members' separate predictions."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import log_loss

from image_shards.errors import UserError
from pipeline.inference.ensemble import read_ensemble
from shardline import convert, evaluate, load_model, predict, train
from tests.image_shards.helpers import create_noise, write_files
from tests.pipeline import helpers

PER_PIXEL_MODEL = "tests.pipeline.helpers:build_per_pixel_model"


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """Holds `source`, `shards`, and the two-fold runs `small` and `large`."""
    directory = tmp_path_factory.mktemp("folds")
    data = helpers.create_shards(directory, {"folds": 2}, train=24, test=6)
    options = {"fold": "all", "steps": 2, "steps_per_epoch": 2, "augment": "none"}
    train(data, directory / "small", model=helpers.LINEAR_MODEL, image_size=8, **options)
    train(data, directory / "large", model=helpers.DROPOUT_MODEL, **options)
    return directory


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """Holds `source` with images of several sizes, `shards`, and the runs `8` and `16`."""
    directory = tmp_path_factory.mktemp("masks")
    for index in range(12):
        mask = np.zeros((16 + index, 40 - index), np.uint8)
        mask[:, : mask.shape[1] // 2] = 1
        image = mask[..., None] * 200 + create_noise(index, (*mask.shape, 3)) // 8
        write_files(
            directory / "source", {f"images/{index}.png": image, f"masks/{index}.png": mask}
        )
    data = convert(directory / "source", directory / "shards", image_size=16, duplicates="exact")
    options = {"steps": 30, "steps_per_epoch": 30, "learning_rate": 0.1, "augment": "none"}
    for size in (8, 16):
        train(data, directory / str(size), model=PER_PIXEL_MODEL, image_size=size, **options)
    return directory


def read_probabilities(path):
    """Returns the labels that the ids name, and the probabilities, in the order of the ids."""
    with open(path) as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["id"])
    probabilities = np.array([[row[name] for name in helpers.CLASSES] for row in rows], float)
    labels = [row["id"].split("/")[1] for row in rows]
    return labels, probabilities / probabilities.sum(axis=1, keepdims=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.each_engine
def test_ensemble_is_the_weighted_mean_of_its_members(folds, tmp_path):
    def predict_test_split(run, data="shards", **options):
        output = predict(run, folds / data, tmp_path / "p.csv", "test", True, **options)
        return read_probabilities(output)

    runs = [folds / "small", folds / "large/fold-0"]
    (labels, small), (_, large) = map(predict_test_split, runs)
    expected = 0.75 * small + 0.25 * large
    for data in ("shards", "source"):
        _, actual = predict_test_split(runs, data, run_weights="3,1")
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    metrics = evaluate(runs, folds / "shards", run_weights=[3, 1])
    assert metrics["loss"] == pytest.approx(log_loss(labels, expected), rel=1e-4)


@pytest.mark.parametrize("data", [None, "shards"])
def test_out_of_fold_score_equals_that_of_the_averaged_tables(folds, data):
    runs = [folds / "small", folds / "large"]
    (labels, small), (_, large) = (read_probabilities(x / "oof_predictions.csv") for x in runs)
    options = {"data": folds / data, "split": "validation"} if data else {}
    metrics = evaluate(runs, run_weights="1,3", **options)
    assert (metrics["split"], metrics["examples"]) == ("cross_validation", 24)
    assert metrics["loss"] == pytest.approx(log_loss(labels, (small + 3 * large) / 4), rel=1e-4)


def test_runs_with_different_validation_examples_are_rejected(folds):
    runs = [folds / "small/fold-0", folds / "large/fold-1"]
    with pytest.raises(UserError, match="validated on different examples"):
        evaluate(runs)
    with pytest.raises(UserError, match="has other examples"):
        evaluate(runs, folds / "shards", "validation")


def test_embeddings_are_the_inputs_of_each_last_layer(folds, tmp_path):
    runs, image = [folds / "large/fold-0", folds / "small/fold-0"], create_noise(0, (12, 12, 3))
    archive = np.load(predict(runs, [image, image[::-1]], tmp_path / "e.npz", embeddings=True))
    assert archive["id"].tolist() == ["0", "1"]
    assert archive["embedding"].shape == (2, 8 + 8 * 8 * 3)
    model = load_model(runs[0])
    kernel, bias = model.layers[-1].get_weights()
    logits = archive["embedding"][:, :8] @ kernel + bias
    np.testing.assert_allclose(logits, model(np.stack([image, image[::-1]])), atol=1e-5)
    table = np.loadtxt(
        predict(runs[0], image, tmp_path / "e.csv", embeddings=True), str, delimiter=","
    )
    assert table[0, :2].tolist() == ["id", "embedding_0"]
    np.testing.assert_allclose(table[1, 1:].astype(float), archive["embedding"][0, :8], atol=1e-5)


@pytest.mark.each_engine
def test_mask_ensemble_returns_to_each_original_size_from_shards(masks, tmp_path):
    runs = [masks / "8", masks / "16"]
    predict(runs, masks / "shards", tmp_path / "masks", "train")
    predict(runs, masks / "shards", tmp_path / "probabilities", "train", probabilities=True)
    paths = list((tmp_path / "probabilities").rglob("*.npy"))
    assert len(paths) > 8
    for path in paths:
        expected = np.array(Image.open(masks / f"source/masks/{path.stem}.png"))
        actual = np.array(Image.open(next((tmp_path / "masks").rglob(f"{path.stem}.png"))))
        assert (actual == expected).mean() > 0.95
        probabilities = np.load(path)
        np.testing.assert_allclose(probabilities.sum(axis=-1), 1, atol=2e-3)
        np.testing.assert_array_equal(probabilities.argmax(axis=-1), actual)


def test_ensemble_averages_the_thresholds_of_its_runs(masks, folds, tmp_path):
    runs = [shutil.copytree(masks / "8", tmp_path / name) for name in "abc"]
    edit_json(runs[1] / "config.json", task_parameters={"threshold": 0.2, "min_area": 0.0})
    edit_json(runs[2] / "config.json", task_parameters={"threshold": 0.6, "min_area": 0.04})
    expected = {"threshold": 0.5, "min_area": 0.03}
    assert read_ensemble(runs, "5,1,3").task.parameters == pytest.approx(expected)
    run = shutil.copytree(folds / "small", tmp_path / "folds")
    edit_json(run / "metrics.json", task_parameters=expected)
    assert read_ensemble(run).task.parameters == expected


def test_unsuitable_options_are_rejected_before_keras_is_imported(masks, folds, tmp_path):
    padded = shutil.copytree(masks / "8", tmp_path / "padded")
    edit_json(
        padded / "config.json", image={"height": 8, "width": 8, "channels": 3, "resize": "pad"}
    )
    classifier, segmenter = folds / "small", masks / "8"
    cases = [
        ([classifier], {"run_weights": "1,2"}, "one number for each --run (1)"),
        ([classifier] * 2, {"run_weights": "2,-1"}, "none negative"),
        ([classifier] * 2, {"run_weights": "1,nan"}, "none negative"),
        ([classifier], {"top_k": 4}, "at most 3, not 4"),
        ([classifier], {"top_k": 2, "embeddings": True}, "--embeddings excludes"),
        ([classifier], {"output": "p.npz"}, "must be a file ending in .csv"),
        ([classifier, segmenter], {}, "differ in their task"),
        ([segmenter, padded], {}, "cover different parts"),
        ([segmenter], {"top_k": 1}, "--top_k ranks classes"),
        ([segmenter], {"embeddings": True}, "predicts masks"),
        ([segmenter], {"probabilities": True}, "are .npy files"),
    ]
    program = """
import json, sys
sys.modules.update(dict.fromkeys(["keras", "tensorflow", "jax"]))
from pipeline.predict import predict
from image_shards.errors import UserError
for runs, options, _ in json.loads(sys.argv[1]):
    try:
        predict(runs, "absent", **options)
    except UserError as error:
        print(error)
"""
    process = helpers.start_python("-c", program, json.dumps(cases, default=str))
    messages = helpers.wait_for_output(process).splitlines()
    for (_, _, expected), message in zip(cases, messages, strict=True):
        assert expected in message


@pytest.mark.each_engine
def test_two_hosts_write_the_predictions_of_one(folds, tmp_path):
    run, data, output = folds / "small/fold-0", folds / "shards", tmp_path / "hosts.csv"
    flags = [f"--run={run}", f"--data={data}", f"--output={output}", "--probabilities"]
    helpers.run_on_two_hosts("-m", "pipeline.predict", *flags)
    _, expected = read_probabilities(predict(run, data, tmp_path / "p.csv", probabilities=True))
    np.testing.assert_allclose(read_probabilities(output)[1], expected, atol=1e-5)
