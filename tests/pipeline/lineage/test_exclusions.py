"""No score includes an example that the run or one of its ancestors trained on."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

import shardline
from image_shards.convert import convert
from image_shards.errors import UserError
from pipeline.evaluate import evaluate
from pipeline.runs.model_io import load_model
from pipeline.train import train
from tests.image_shards.helpers import create_noise
from tests.pipeline import helpers

OPTIONS = {"model": helpers.LINEAR_MODEL, "steps": 1}
WHOLE_EPOCH = OPTIONS | {"batch_size": 16}


def write_arrays(path, train_data, test_data):
    """Each split is given as (images, labels)."""
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(path, **dict(zip(names, (*train_data, *test_data), strict=True)))
    return path


def create_examples(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % 3
    return helpers.create_labeled_images(labels, (12, 12), rng), labels


def read_ids(data, split):
    batches = shardline.load_batches(data, split, fields=["id"])
    return {name for batch in batches for name in batch["id"]}


@pytest.mark.parametrize("options", [{}, {"image_size": 8}], ids=["same size", "another size"])
def test_init_from_keeps_the_parents_validation_examples(tmp_path, options):
    source = str(helpers.write_class_directories(tmp_path / "source", train=60))
    old = convert(source, str(tmp_path / "old"), validation_fraction=0.4)
    new = convert(source, str(tmp_path / "new"), validation_fraction=0.4, seed=1, **options)
    assert 0 < len(read_ids(old, "validation") & read_ids(new, "validation")) < 12
    train(old, tmp_path / "first", **OPTIONS)
    metrics = train(new, tmp_path / "second", init_from=tmp_path / "first", steps=1)
    assert metrics["validation"]["examples"] == 24 and "excluded_examples" not in metrics
    for data in (new, old):  # Both give the same examples, none of which either run trained on.
        scores = evaluate(tmp_path / "second", data)
        assert scores["examples"] == 24
    assert evaluate(tmp_path / "second", new)["loss"] == pytest.approx(
        metrics["validation"]["loss"]
    )
    (tmp_path / "second/metrics.json").unlink()
    assert train(new, tmp_path / "second")["validation"] == metrics["validation"]
    epoch_loss = float(helpers.read_history(tmp_path / "second")[0]["val_loss"])
    assert epoch_loss == pytest.approx(metrics["validation"]["loss"], rel=0.02)


def test_examples_of_grouped_data_are_never_moved(tmp_path):
    source = helpers.write_class_directories(tmp_path / "source", train=120)
    rows = [f"{path.stem},{path.parent.name},p{path.stem[-2:]}" for path in source.rglob("*.png")]
    (source / "train.csv").write_text("\n".join(["id,label,patient", *rows]))
    options = {"validation_fraction": 0.4, "group_column": "patient"}
    old, new = (convert(source, tmp_path / str(seed), seed=seed, **options) for seed in (0, 1))
    train(old, tmp_path / "first", **OPTIONS)
    metrics = train(new, tmp_path / "second", init_from=tmp_path / "first", steps=1)
    trained_ids = read_ids(new, "validation") & read_ids(old, "train")
    assert len(trained_ids) > len(read_ids(new, "validation")) / 2
    assert metrics["excluded_examples"]["validation"] >= len(trained_ids)


def test_too_few_unseen_validation_examples_are_not_scored(tmp_path):
    source = str(helpers.write_class_directories(tmp_path / "source", train=30))
    train(convert(source, str(tmp_path / "old"), validation_fraction=0), tmp_path / "a", **OPTIONS)
    helpers.write_class_directories(tmp_path / "source", train=36)
    new = convert(source, str(tmp_path / "new"), validation_fraction=0.5)
    assert 0 < len(read_ids(new, "validation") - read_ids(tmp_path / "old", "train")) < 9
    metrics = train(new, tmp_path / "b", init_from=tmp_path / "a", steps=1)
    assert "validation" not in metrics and metrics["best_epoch"] is None


def write_photographs(directory, seeds, side=64, extension="png"):
    for seed in seeds:
        path = directory / helpers.CLASSES[seed % 3] / f"{extension}{side}-{seed}.{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_noise(seed, (4, 4, 3))).resize((side, side)).save(path)
    return directory


def test_renamed_recompressed_and_resized_copies_are_excluded(tmp_path):
    train(
        write_photographs(tmp_path / "old/train", range(12)).parent, tmp_path / "a", **WHOLE_EPOCH
    )
    trained = read_ids(tmp_path / "old", "train")
    write_photographs(tmp_path / "new/train", range(100, 106))
    write_photographs(tmp_path / "new/test", range(6, 15), extension="jpg")
    write_photographs(tmp_path / "new/test", range(6), side=48)
    expected = {"test": len(trained)}
    assert evaluate(tmp_path / "a", tmp_path / "new")["examples"] == 15 - len(trained)
    metrics = train(tmp_path / "new", tmp_path / "b", init_from=tmp_path / "a", steps=1)
    assert metrics["excluded_examples"] == expected


def test_copies_across_several_data_are_excluded(tmp_path):
    data = []
    for split, seeds, extension in (("train", range(9), "png"), ("test", range(5, 15), "jpg")):
        source = write_photographs(tmp_path / extension / split, seeds, extension=extension).parent
        data.append(convert(str(source), str(tmp_path / split), validation_fraction=0))
    assert train(data, tmp_path / "run", **OPTIONS)["excluded_examples"] == {"test": 4}
    assert evaluate(tmp_path / "run", data)["examples"] == 6


def test_record_without_thumbnails_is_still_read(folds, tmp_path):
    ancestor = shutil.copytree(folds / "run/fold-0", tmp_path / "ancestor")
    np.savez(ancestor / "trained_examples.npz", np.load(ancestor / "trained_examples.npz")["arr_0"])
    other_split = convert(str(folds / "source"), str(tmp_path / "shards"), validation_fraction=0)
    assert evaluate(ancestor, other_split)["examples"] == 12


def test_evaluate_excludes_trained_examples_unless_requested(tmp_path):
    source = helpers.write_class_directories(tmp_path, images=30) / "images"
    train(source, run := tmp_path / "run", **OPTIONS)
    helpers.write_class_directories(tmp_path, images=33)  # Adds three images.
    assert evaluate(run, source)["examples"] == 6
    assert evaluate(run, source, "train")["examples"] == 33
    shards = convert(str(source), str(tmp_path / "shards"), validation_fraction=0)
    train(shards, tmp_path / "whole", **OPTIONS)
    with pytest.raises(UserError, match=r"trained on all 33 .*--split=train"):
        evaluate(tmp_path / "whole", shards)


def test_lineage_outlives_deleted_ancestors(tmp_path):
    first, second, third, unseen = (create_examples(12, seed) for seed in range(4))
    train(write_arrays(tmp_path / "a.npz", first, unseen), tmp_path / "a", **OPTIONS)
    data = write_arrays(tmp_path / "b.npz", second, first)
    metrics = train(data, tmp_path / "b", init_from=tmp_path / "a", steps=1)
    assert "test" not in metrics and metrics["excluded_examples"] == {"test": 12}
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b/metrics.json").unlink()
    assert train(data, tmp_path / "b")["excluded_examples"] == {"test": 12}
    mixed = tuple(map(np.concatenate, zip(first, unseen, second, strict=True)))
    data = write_arrays(tmp_path / "c.npz", third, mixed)
    metrics = train(data, tmp_path / "c", init_from=tmp_path / "b", steps=1)
    assert (metrics["test"]["examples"], metrics["excluded_examples"]) == (12, {"test": 24})


@pytest.mark.parametrize("options", [{}, {"image_size": 8}], ids=["same size", "another size"])
def test_unrelated_examples_with_equal_ids_are_scored(tmp_path, options):
    for seed, name in enumerate("ab"):
        images, labels = create_examples(90, seed)
        np.savez(tmp_path / f"{name}.npz", x_train=images, y_train=labels)
    train(tmp_path / "a.npz", tmp_path / "a", **OPTIONS)
    metrics = train(tmp_path / "b.npz", tmp_path / "b", init_from=tmp_path / "a", **options)
    assert metrics["validation"]["examples"] == 9


def test_shifted_patterns_are_different_examples(tmp_path):
    images = np.zeros((12, 16, 16, 1), np.uint8)
    images[np.arange(12), np.arange(12), 4:8] = 255
    labels = np.arange(12) % 2
    data = write_arrays(tmp_path / "a.npz", (images[:6], labels[:6]), (images[6:], labels[6:]))
    train(data, tmp_path / "a", **OPTIONS)
    assert train(data, tmp_path / "b", init_from=tmp_path / "a", steps=1)["test"]["examples"] == 6


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    directory = tmp_path_factory.mktemp("folds")
    data = helpers.create_shards(directory, {"folds": 2}, train=24)
    train(data, directory / "run", fold="all", **OPTIONS)
    return directory


def test_each_fold_starts_from_the_same_fold(folds, tmp_path):
    options = {"fold": "all", "init_from": folds / "run", "steps": 1, "learning_rate": 1e-9}
    metrics = train(folds / "shards", tmp_path, **options)
    assert metrics["cross_validation"]["examples"] == 24
    shutil.rmtree(tmp_path / "fold-1")
    assert train(folds / "shards", tmp_path, fold="all") == metrics
    for name in ("fold-0", "fold-1"):
        actual, expected = (load_model(r / name).get_weights() for r in (tmp_path, folds / "run"))
        np.testing.assert_allclose(actual[0], expected[0], atol=1e-6)


def test_folds_that_the_ancestor_trained_on_are_refused(folds, tmp_path):
    with pytest.raises(UserError, match=r"--fold=1 needs validation examples.*trained on all"):
        train(folds / "shards", tmp_path / "run", fold="all", init_from=folds / "run/fold-0")
    with pytest.raises(UserError, match="holds 2 folds, but this run has 3"):
        train(folds / "source", tmp_path / "run", fold="all", folds=3, init_from=folds / "run")
    assert not (tmp_path / "run").exists()


def test_out_of_fold_predictions_exclude_trained_examples(folds, tmp_path):
    recut = convert(str(folds / "source"), str(tmp_path / "shards"), folds=2, seed=1)
    metrics = train(recut, tmp_path / "run", fold="all", init_from=folds / "run", steps=1)
    rows = {}
    for run in (folds / "run", tmp_path / "run"):
        with open(run / "oof_predictions.csv") as file:
            rows[run] = {(row["id"], row["fold"]) for row in csv.DictReader(file)}
    assert rows[tmp_path / "run"] < rows[folds / "run"]
    assert metrics["cross_validation"]["examples"] == len(rows[tmp_path / "run"])


def test_ancestor_without_a_record_is_recognized_by_its_dataset(folds, tmp_path):
    """Runs of format 1 have no record."""
    ancestor = shutil.copytree(folds / "run/fold-0", tmp_path / "ancestor")
    (ancestor / "trained_examples.npz").unlink()
    with pytest.raises(UserError, match="trained on all"):
        train(folds / "shards", tmp_path / "run", fold=1, init_from=ancestor)


def test_whitening_is_fitted_when_the_ancestor_has_other_channels(tmp_path):
    """The layer is frozen, so it would keep its random values and its zero bias."""
    images, labels = create_examples(24, seed=0)
    np.savez(tmp_path / "gray.npz", x_train=images[..., :1], y_train=labels)
    np.savez(tmp_path / "color.npz", x_train=images, y_train=labels)
    train(tmp_path / "gray.npz", tmp_path / "gray", model="quicknet_tiny", steps=1)
    train(tmp_path / "color.npz", tmp_path / "color", init_from=tmp_path / "gray", steps=1)
    assert load_model(tmp_path / "color").get_layer("whitening").get_weights()[1].any()
