"""--freeze with cached features, --head_steps and --layer_decay."""

import shutil
from dataclasses import replace

import keras
import numpy as np
import pytest

from image_models.build import build_model, get_backbone
from image_models.registry import MODEL_SPECS, read_backbone_spec
from image_shards.errors import UserError
from pipeline.evaluate import evaluate
from pipeline.runs.directory import read_config
from pipeline.runs.model_io import load_model
from pipeline.train import train
from pipeline.training.fine_tuning.feature_cache import FeatureCache
from pipeline.training.step.optimizers import Schedule, build_optimizer
from tests.image_models.checkpoints import write_transformer
from tests.image_shards.helpers import create_noise, write_files
from tests.pipeline import helpers

pytestmark = pytest.mark.each_engine
SHAPE = (24, 24)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return helpers.create_shards(
        tmp_path_factory.mktemp("data"), shape=SHAPE, train=45, validation=11
    )


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path / "cache"))
    return write_transformer(tmp_path / "checkpoint")


@pytest.fixture
def computed_counts(monkeypatch):
    """The size of each batch whose features were computed."""
    counts, write_features = [], FeatureCache.write_features

    def record(cache, images, features):
        counts.append(len(images))
        write_features(cache, images, features)

    monkeypatch.setattr(FeatureCache, "write_features", record)
    return counts


def get_pretrained_weights(checkpoint):
    return get_backbone(
        build_model(checkpoint, (*SHAPE, 3), 3, pretrained=checkpoint)
    ).get_weights()


def test_frozen_run_computes_each_feature_once_and_loads_without_the_checkpoint(
    data, checkpoint, tmp_path, computed_counts
):
    options = {"pretrained": checkpoint, "freeze": True, "steps": 40}
    metrics = train(data, tmp_path / "run", **options)["validation"]
    assert metrics["accuracy"] == 1
    train(data, tmp_path / "other_seed", seed=1, **options)
    assert sum(computed_counts) == 45 + 11
    expected_weights = get_pretrained_weights(checkpoint)

    write_transformer(tmp_path / "checkpoint", seed=1)
    train(data, tmp_path / "other_weights", **options)
    assert sum(computed_counts) == 2 * (45 + 11)

    shutil.rmtree(checkpoint)
    model = load_model(tmp_path / "run")
    np.testing.assert_equal(get_backbone(model).get_weights(), expected_weights)
    assert model.trainable_weights == model.weights
    assert evaluate(tmp_path / "run", data)["loss"] == pytest.approx(metrics["loss"], abs=1e-5)


@pytest.mark.parametrize("url", [None, "hf://owner/name"])
def test_frozen_run_resumes_exactly_without_cache_or_checkpoint(
    data, checkpoint, tmp_path, monkeypatch, url
):
    """A URL has a colon, as `module:function` does, but its network comes from model.json."""
    monkeypatch.setattr(
        "huggingface_hub.try_to_load_from_cache", lambda _, name: f"{checkpoint}/{name}"
    )
    options = {"model": url or checkpoint, "freeze": True, "steps": 14, "checkpoint_every": 7}
    train(data, tmp_path / "first", **options)
    shutil.copytree(tmp_path / "first", resumed := tmp_path / "resumed")
    for path in ("metrics.json", "model.weights.h5", "checkpoints/step-000000014.npz"):
        (resumed / path).unlink()
    shutil.rmtree(checkpoint)
    shutil.rmtree(tmp_path / "cache" / "features")
    train(data, resumed, **options)
    np.testing.assert_equal(*(helpers.read_weights(x) for x in (resumed, tmp_path / "first")))


def test_frozen_run_with_augmentation_keeps_the_backbone(
    data, checkpoint, tmp_path, computed_counts
):
    train(data, tmp_path / "run", model=checkpoint, freeze=True, augment="flip", steps=3)
    model = load_model(tmp_path / "run")
    np.testing.assert_equal(get_backbone(model).get_weights(), get_pretrained_weights(checkpoint))
    assert model.layers[-1].get_weights()[0].any()
    assert not computed_counts


def test_head_is_fitted_before_the_whole_network(data, checkpoint, tmp_path):
    options = {"model": checkpoint, "steps": 2, "learning_rate": 1e-4}
    staged = train(data, tmp_path / "staged", head_steps=300, **options)["validation"]
    direct = train(data, tmp_path / "direct", head_steps=0, **options)["validation"]
    assert staged["loss"] < direct["loss"] / 2
    weights = get_backbone(load_model(tmp_path / "staged")).get_weights()
    assert not np.array_equal(weights[0], get_pretrained_weights(checkpoint)[0])


def test_every_fold_has_the_default_freeze_of_the_first(checkpoint, tmp_path, monkeypatch):
    spec = replace(read_backbone_spec("dinov2_small", checkpoint), default_weights=checkpoint)
    monkeypatch.setitem(MODEL_SPECS, "dinov2_small", spec)
    files = {f"{n % 2}/{n}.png": create_noise(n, (72, 72, 3)) for n in range(12)}
    train(write_files(tmp_path / "source", files), tmp_path / "run", fold="all", folds=2, steps=2)
    first, second = (read_config(f"{tmp_path}/run/fold-{index}").settings for index in range(2))
    assert first.freeze
    assert replace(second, fold=first.fold) == first


def test_init_from_keeps_how_the_backbone_was_trained(data, checkpoint, tmp_path):
    def plan_fine_tuning(parent, **options):
        plan = train(data, tmp_path / "new", init_from=str(parent), dry_run=True, **options)
        return plan["freeze"], plan["layer_decay"]

    train(data, frozen := tmp_path / "frozen", pretrained=checkpoint, freeze=True, steps=1)
    assert plan_fine_tuning(frozen) == (True, 1)
    assert plan_fine_tuning(frozen, freeze=False) == (False, 0.75)
    train(data, tuned := tmp_path / "tuned", init_from=str(frozen), layer_decay=0.5, steps=1)
    assert plan_fine_tuning(tuned) == (False, 0.5)
    assert plan_fine_tuning(tuned, freeze=True) == (True, 1)


def test_init_from_resamples_position_embeddings(data, checkpoint, tmp_path):
    options = {"freeze": True, "steps": 1}
    train(data, tmp_path / "small", model=checkpoint, image_size=16, **options)
    train(data, tmp_path / "large", init_from=str(tmp_path / "small"), **options)
    small, large = (
        get_backbone(load_model(tmp_path / name)).get_layer("positions").get_weights()[0][0]
        for name in ("small", "large")
    )
    np.testing.assert_array_equal(large[0], small[0])
    np.testing.assert_allclose(large[5], small[1:].mean(axis=0), atol=1e-6)  # The center of 3x3.


@pytest.mark.parametrize("optimizer_name", ["adamw", "sgd"])
def test_layer_decay_scales_the_whole_update_by_depth(checkpoint, optimizer_name):
    def compute_updates(layer_decay):
        model = build_model(checkpoint, (*SHAPE, 3), 3, pretrained=checkpoint)
        settings = helpers.create_settings(
            optimizer=optimizer_name, layer_decay=layer_decay, warmup=0, learning_rate=1.0
        )
        before = model.get_weights()
        optimizer = build_optimizer(settings, Schedule(settings), model)
        optimizer.apply([keras.ops.ones(x.shape) for x in before], model.trainable_variables)
        return [(new - old).sum() for old, new in zip(before, model.get_weights(), strict=True)]

    ratios = np.divide(compute_updates(0.8), compute_updates(1.0))
    assert ratios[0] == pytest.approx(0.8**12, rel=1e-4)
    assert ratios[-2:] == pytest.approx([1, 1])
    assert (np.diff(ratios) > -1e-4).all()


def test_damaged_cache_is_reported_and_bypassed(tmp_path, checkpoint, capsys):
    images, features = np.arange(8, dtype=np.uint8).reshape(2, 4), np.eye(2, dtype=np.float32)
    FeatureCache([b"weights"]).write_features(images, features)
    np.testing.assert_equal(FeatureCache([b"weights"]).read_features(images[::-1]), features[::-1])
    assert FeatureCache([b"weights"]).read_features(np.stack([images[0], images[1] + 1])) is None
    next((tmp_path / "cache").rglob("*.sqlite")).write_text("damaged" * 100)
    assert FeatureCache([b"weights"]).read_features(images) is None
    assert "Features are not cached" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "cnn", "freeze": True}, "--freeze needs a backbone"),
        ({"model": "resnet18", "pretrained": "none", "layer_decay": 0.5}, "--layer_decay needs"),
        ({"model": "resnet18", "freeze": True, "head_steps": 5}, "Omit it or --freeze"),
    ],
)
def test_contradictory_fine_tuning_options_are_rejected(data, options, message):
    with pytest.raises(UserError, match=message):
        train(data, dry_run=True, **options)
