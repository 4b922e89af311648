"""A run whose files were deleted or damaged gives a clear error, and training restores it."""

import json
import shutil

import h5py
import numpy as np
import pytest

from image_shards.errors import UserError
from pipeline.predict import predict
from pipeline.runs.directory import read_metrics
from pipeline.runs.model_io import load_model
from pipeline.train import train
from tests.pipeline import helpers


@pytest.fixture(scope="module")
def intact_run(shards, tmp_path_factory):
    train(shards, directory := tmp_path_factory.mktemp("intact"), model="quicknet_tiny", steps=2)
    return directory


@pytest.fixture
def run(intact_run, tmp_path):
    return shutil.copytree(intact_run, tmp_path / "run")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete_file(path):
    path.unlink()


def flip_weight_bit(path):
    offsets = []
    with h5py.File(path) as file:
        file.visititems(
            lambda _, item: offsets.append(item.id.get_offset()) if hasattr(item, "shape") else None
        )
    data = bytearray(path.read_bytes())
    data[offsets[-1] + 3] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.json", truncate_file),
        ("model.json", delete_file),
        ("model.weights.h5", truncate_file),
        ("model.weights.h5", flip_weight_bit),
        ("model.weights.h5", delete_file),
    ],
)
def test_damaged_model_is_reported_and_restored(run, intact_run, shards, name, damage):
    damage(run / name)
    with pytest.raises(UserError, match=f"{name} is (missing|damaged).*restores it"):
        load_model(run)
    metrics = train(shards, run)
    assert metrics["test"]["loss"] == read_metrics(str(intact_run))["test"]["loss"]
    expected = load_model(intact_run).get_weights()
    np.testing.assert_equal(load_model(run).get_weights(), expected)


def test_deleted_weights_without_checkpoint_are_an_error(run, shards):
    shutil.rmtree(run / "checkpoints")
    (run / "model.weights.h5").unlink()
    with pytest.raises(UserError, match=r"lost model\.weights\.h5 and has no checkpoint"):
        train(shards, run)


def test_json_that_is_not_a_network_is_an_error(run):
    (run / "model.json").write_text('{"class_name": "Functional"}')
    with pytest.raises(UserError, match=r"model\.json is not a network"):
        load_model(run)


def test_weights_saved_by_keras_load(run):
    model = load_model(run)
    model.set_weights([array + 1 for array in model.get_weights()])
    model.save_weights(run / "model.weights.h5")
    np.testing.assert_equal(load_model(run).get_weights(), model.get_weights())


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["classes"], None),
        (["image"], None),
        (["image", "height"], None),
        (["settings", "test_augment"], None),
        (["classes"], "abc"),
        (["task"], "detection"),
        (["image", "width"], "12"),
        (["settings", "model"], 5),
    ],
)
def test_damaged_config_names_the_key(run, shards, keys, value):
    """A `value` of None deletes the key."""
    config = json.loads((run / "config.json").read_text())
    section = config[keys[0]] if len(keys) > 1 else config
    del section[keys[-1]]
    section |= {keys[-1]: value} if value else {}
    (run / "config.json").write_text(json.dumps(config))
    for command in (lambda: load_model(run), lambda: train(shards, run)):
        with pytest.raises(UserError, match=rf"config\.json is damaged: .*{keys[-1]}"):
            command()


def test_deleted_fold_outputs_are_restored(tmp_path):
    data = helpers.create_shards(tmp_path, {"folds": 2}, train=12)
    expected = train(data, tmp_path / "run", fold="all", model=helpers.LINEAR_MODEL, steps=1)
    (tmp_path / "run/fold-1/validation_outputs.npz").unlink()
    assert train(data, tmp_path / "run", fold="all") == expected


def test_predict_rejects_an_incomplete_set_of_folds(tmp_path):
    data = helpers.create_shards(tmp_path, {"folds": 2}, train=12)
    train(data, run := tmp_path / "run", fold="all", model=helpers.LINEAR_MODEL, steps=1)
    shutil.rmtree(run / "fold-1")
    with pytest.raises(UserError, match="incomplete --fold=all run"):
        predict(run, data, tmp_path / "labels.csv")
    (run / "metrics.json").unlink()
    with pytest.raises(UserError, match="incomplete --fold=all run"):
        predict(run, data, tmp_path / "labels.csv")
