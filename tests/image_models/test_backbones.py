"""Backbones take their architecture, weights and normalization from a checkpoint."""

import json
import shutil

import keras
import numpy as np
import pytest

from image_models.activations import count_activations
from image_models.backbones.position_embeddings import interpolate_position_embeddings
from image_models.build import build_model, get_backbone, split_classifier
from image_models.inference_mode import build_from_json
from image_models.registry import get_model_spec
from image_models.spec import PretrainedError
from tests.image_models.checkpoints import MEAN, STD, WIDTH, write_transformer

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


def compute_features(checkpoint, images=IMAGES):
    model = build_model(checkpoint, images.shape[1:], 2, pretrained=checkpoint)
    return np.array(split_classifier(model)[0](images))


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("vit", {}),
        ("deit", {}),
        ("dinov2", {}),
        ("dinov2_with_registers", {"num_register_tokens": 4, "use_swiglu_ffn": True}),
    ],
)
def test_transformer_features_equal_those_of_keras_hub(tmp_path, model_type, overrides):
    from keras_hub.models import Backbone

    checkpoint = write_transformer(tmp_path, model_type, **overrides)
    reference = Backbone.from_preset(checkpoint)
    normalized = ((IMAGES / 255 - MEAN) / STD).astype(np.float32)
    tokens = np.array(reference(keras.tree.map_structure(lambda _: normalized, reference.input)))
    expected = np.concatenate([tokens[:, 0], tokens[:, -16:].mean(axis=1)], axis=1)
    np.testing.assert_allclose(compute_features(checkpoint), expected, atol=1e-4)


def test_position_embeddings_keep_leading_tokens_and_axis_order():
    coordinates = np.stack(np.mgrid[:8, :8], axis=-1).reshape(64, 2)
    embeddings = np.concatenate([[[-5, -6]], coordinates]).astype(np.float32)
    resampled = interpolate_position_embeddings(embeddings, (4, 8))
    expected = np.stack(np.meshgrid(np.arange(4) * 2 + 0.5, range(8), indexing="ij"), axis=-1)
    np.testing.assert_array_equal(resampled[0], [-5, -6])
    np.testing.assert_allclose(resampled[1:].reshape(4, 8, 2), expected, atol=0.1)


def create_keras_hub_backbone(family):
    from keras_hub import models

    shape = (32, 32, 3)
    return {
        "vit": lambda: models.ViTBackbone(shape, 8, 1, 2, 8, 16),
        "dinov2": lambda: models.DINOV2Backbone(
            8, 1, 8, 2, 16, image_shape=shape, position_embedding_shape=shape
        ),
        "swin": lambda: models.SwinTransformerBackbone(shape, 8, (1, 1), (2, 2), 2, drop_path=0.0),
        "vgg": lambda: models.VGGBackbone([1, 1, 1], [4, 4, 8]),
    }[family]()


@pytest.mark.parametrize("family", ["vit", "dinov2", "swin", "vgg"])
def test_keras_hub_preset_works_at_another_size_and_reloads_without_its_files(tmp_path, family):
    create_keras_hub_backbone(family).save_to_preset(checkpoint := str(tmp_path / "preset"))
    images = np.random.default_rng(0).integers(0, 256, (2, 50, 44, 3), np.uint8)
    assert compute_features(checkpoint, images).std(axis=0).max() > 0
    model = build_model("unet", (50, 44, 3), 2, checkpoint, checkpoint)
    for weight in model.trainable_weights:  # As training would.
        weight.assign(weight.value - 0.05 * np.random.default_rng(0).random(weight.shape))
    expected = model(images, training=False)
    model.save_weights(tmp_path / "model.weights.h5")
    shutil.rmtree(checkpoint)
    reloaded = build_from_json(model.to_json().encode())
    reloaded.load_weights(tmp_path / "model.weights.h5")
    assert expected.shape == (2, 50, 44, 2)
    np.testing.assert_allclose(reloaded(images, training=False), expected, atol=1e-6)


def test_normalization_comes_from_the_presets_image_converter(tmp_path):
    from keras_hub.layers import VGGImageConverter

    (backbone := create_keras_hub_backbone("vgg")).save_to_preset(tmp_path)
    converter = VGGImageConverter(scale=[0.01, 0.02, 0.03], offset=[-1.0, -2.0, 0.5])
    converter.save_to_preset(tmp_path)
    expected = np.array(backbone(converter(IMAGES))).mean(axis=(1, 2))
    np.testing.assert_allclose(compute_features(str(tmp_path)), expected, atol=1e-5)


@pytest.mark.parametrize("head", ["unet", "deeplabv3plus"])
def test_segmentation_head_uses_every_block_of_a_plain_transformer(tmp_path, head):
    checkpoint = write_transformer(tmp_path)
    model = build_model(head, (37, 50, 1), 3, checkpoint, checkpoint)
    assert get_backbone(model).output_shape == [(None, 5, 6, WIDTH)] * 4
    assert model(np.zeros((2, 37, 50, 1), np.uint8)).shape == (2, 37, 50, 3)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", "{}", "no config.json of timm"),
        ("config.json", "[", "not a JSON object"),
        ("config.json", json.dumps({"architecture": "levit_128"}), "levit_128"),
        ("config.json", json.dumps({"model_type": "vit"}), "patch_size"),
        ("preprocessor_config.json", "{}", "image_mean"),
        ("model.safetensors", "", "header"),
    ],
)
def test_damaged_checkpoint_is_reported(tmp_path, file_name, content, message):
    checkpoint = write_transformer(tmp_path)
    (tmp_path / file_name).write_text(content)
    with pytest.raises(PretrainedError, match=message):
        compute_features(checkpoint)


def test_activation_count_includes_nested_layers_and_attention_scores():
    tokens = keras.layers.Reshape((16, 3))(images := keras.Input((4, 4, 3)))
    tokens = keras.Sequential([keras.layers.Dense(5)])(tokens)
    model = keras.Model(images, keras.layers.MultiHeadAttention(2, 7)(tokens, tokens))
    projections, scores = 16 * (3 * 2 * 7 + 5), 2 * 2 * 16**2
    assert count_activations(model, (4, 4, 3)) == 16 * 3 + 16 * 5 + projections + scores


@pytest.mark.parametrize("name", ["quicknet_medium", "resnet18"])
def test_registered_activation_size_matches_the_graph(name):
    count = count_activations(build_model(name, (64, 64, 3), 2), (64, 64, 3))
    assert get_model_spec(name).activations_per_pixel == pytest.approx(count / 64**2, rel=0.2)
