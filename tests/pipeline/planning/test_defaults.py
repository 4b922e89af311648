"""Defaults for pretrained weights, the training size and the metric."""

import json

import numpy as np
import pytest
from PIL import Image

from image_shards.errors import UserError
from pipeline.train import train
from tests.pipeline import helpers


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "resnet18"}, "timm/resnet18.a1_in1k"),
        ({"model": "resnet50"}, "timm/resnet50.a1_in1k"),
        ({"model": "mobilenet_v2"}, "imagenet"),
        ({"model": "resnet18", "pretrained": "none"}, "none"),
        ({"model": "cnn"}, "none"),
    ],
)
def test_named_backbone_is_pretrained_unless_disabled(shards, options, expected):
    assert train(shards, dry_run=True, **options)["pretrained"] == expected


@pytest.mark.parametrize("options", [{}, {"model": "deeplabv3plus"}])
def test_segmentation_backbone_is_pretrained(tmp_path, options):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
        for index in range(4):
            pixels = np.eye(16, k=index, dtype=np.uint8) * 255
            Image.fromarray(pixels).save(tmp_path / directory / f"{index}.png")
    assert train(tmp_path, dry_run=True, **options)["pretrained"] == "timm/resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"model": "dinov2_small", "freeze": True, "augment": "none", "head_steps": 0}),
        ({"simulate": "v3-8"}, {"model": "dinov2_small", "freeze": False, "head_steps": 300}),
        ({"layer_decay": 0.5}, {"freeze": False, "layer_decay": 0.5}),
        ({"pretrained": "none"}, {"model": "resnet18", "freeze": False}),
        ({"model": "resnet18"}, {"freeze": False, "head_steps": 0, "layer_decay": 1}),
        ({"pretrained": "dinov2_base"}, {"pretrained": "facebook/dinov2-base"}),
        ({"pretrained": "timm/efficientnet_b0.ra_in1k"}, {"model": "efficientnet_b0"}),
    ],
)
def test_photograph_defaults_follow_hardware_and_flags(tmp_path, options, expected):
    data = helpers.write_class_directories(tmp_path, shape=(72, 72), train=6)
    assert expected.items() <= train(data, dry_run=True, **options).items()


@pytest.mark.parametrize(
    ("directory_name", "architecture", "tag", "expected_model", "expected_rate"),
    [
        ("weights", "resnet50", "a1_in1k", "resnet50", 2e-3),
        ("resnet18_a1", "resnet50", "tv_in1k", "resnet50", 3e-4),
        ("resnet18", "vgg16", "tv_in1k", "./resnet18", 3e-4),
    ],
)
def test_architecture_and_learning_rate_come_from_the_configuration(
    shards, tmp_path, monkeypatch, directory_name, architecture, tag, expected_model, expected_rate
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / directory_name).mkdir()
    config = {"architecture": architecture, "pretrained_cfg": {"tag": tag}}
    (tmp_path / directory_name / "config.json").write_text(json.dumps(config))
    plan = train(shards, dry_run=True, batch_size=32, pretrained=directory_name)
    assert (plan["model"], plan["learning_rate"]) == (expected_model, expected_rate)
    with pytest.raises(UserError, match="not those of a resnet34"):
        train(shards, dry_run=True, model="resnet34", pretrained=directory_name)


def test_batch_size_of_an_unregistered_model_follows_its_graph(shards, tmp_path, monkeypatch):
    # About 3,500 bytes for the linear model's graph; 432,000 by the estimate for an unknown model.
    monkeypatch.setattr("pipeline.planning.batch_size.CPU_ACTIVATION_BYTES", 200_000)
    assert train(shards, dry_run=True, model=helpers.LINEAR_MODEL)["batch_size"] == 4
    assert train(shards, tmp_path, model=helpers.LINEAR_MODEL, steps=1)["batch_size"] == 32


def test_user_model_with_included_weights_gets_the_fine_tuning_defaults(shards):
    plan = train(
        shards, dry_run=True, model=helpers.LINEAR_MODEL, pretrained="included", batch_size=32
    )
    assert (plan["learning_rate"], plan["pretrained"]) == (3e-4, "included")
    with pytest.raises(UserError, match="needs --model=my_module:build"):
        train(shards, dry_run=True, model="resnet18", pretrained="included")


def test_unreachable_default_weights_are_an_error(tmp_path, monkeypatch):
    def refuse_connection(*arguments):
        raise ConnectionError("connection refused")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse_connection)
    data = helpers.create_shards(tmp_path, shape=(72, 72), train=6)
    with pytest.raises(UserError, match=r"(?s)dinov2-small could not be loaded.*--pretrained=none"):
        train(data, tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{}, {"dry_run": True}, {"fold": "all"}])
def test_image_size_above_stored_size_is_refused(tmp_path, options):
    data = helpers.create_shards(tmp_path, {"image_size": 12, "folds": 2}, shape=(32, 32), train=12)
    with pytest.raises(UserError, match=r"12x12 .*make_tfrecords .*--image_size=24"):
        train(data, tmp_path / "run", model=helpers.LINEAR_MODEL, steps=1, image_size=24, **options)
    assert train(data, dry_run=True, image_size=8)["image"] == [8, 8, 3]
    assert train(tmp_path / "source", dry_run=True, image_size=24)["image"] == [24, 24, 3]


@pytest.mark.parametrize(
    ("class_counts", "expected"),
    [
        ([190, 10], "auc"),
        ([170, 20, 10], "macro_f1"),
        ([120, 80], "accuracy"),
        ([2, 3, 1, 2] * 25, "accuracy"),
    ],
)
def test_default_metric_suits_class_balance(tmp_path, class_counts, expected):
    labels = np.repeat(range(len(class_counts)), class_counts)
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, 3), np.uint8)
    data = tmp_path / "arrays.npz"
    np.savez(data, x_train=images, y_train=labels, x_test=images[:2] // 2, y_test=labels[:2])
    assert train(data, dry_run=True)["metric"] == expected
    assert train(data, dry_run=True, metric="loss")["metric"] == "loss"
