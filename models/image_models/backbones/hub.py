"""Backbones that KerasHub loads."""

import io
import json
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras

from image_models.backbones.feature_levels import expose_feature_maps, get_patch_size
from image_models.backbones.position_embeddings import interpolate_position_embeddings, round_size
from image_models.checkpoint import locate_preset
from image_models.spec import ModelSpec, PretrainedError, translate_loading_errors


def build_hub_backbone(
    spec: ModelSpec, pretrained: str | None, size: tuple[int, int], is_per_pixel: bool
) -> keras.Model:
    """The builder of `spec.architecture`. `pretrained` is a hub name, a URL or a directory."""
    from keras_hub.models import Backbone  # Slow to import.

    if pretrained:
        is_preset = os.path.isdir(pretrained) or "://" in pretrained
        with translate_loading_errors(), redirect_stdout(io.StringIO()):  # Converters print.
            backbone = Backbone.from_preset(locate_preset(pretrained))
        if is_preset and spec.default_weights != pretrained:
            _check_weight_shapes(backbone, spec)
    else:
        backbone = _build_untrained(spec)
    backbone = getattr(backbone, "vision_encoder", backbone)
    if [x.ndim for x in backbone.inputs] != [4]:
        raise PretrainedError(f"{type(backbone).__name__} is not an image backbone")
    if None not in backbone.inputs[0].shape[1:3]:
        backbone = _rebuild_for_size(backbone, size)
    if not _has_serializable_layers(backbone):  # Swin and ViT. Their model is serializable.
        images, patch_size = keras.Input(backbone.inputs[0].shape[1:]), get_patch_size(backbone)
        backbone = keras.Model(images, backbone(images))
        backbone.patch_size = patch_size
    network = expose_feature_maps(backbone, spec, is_per_pixel)
    is_timm_densenet = spec.architecture.get("architecture", "").startswith("densenet")
    return _pad_symmetrically(network) if is_timm_densenet else network


def _has_serializable_layers(backbone: keras.Model) -> bool:
    try:
        for layer in backbone.layers:
            if type(layer).__module__.startswith("keras_hub"):
                keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    except (TypeError, ValueError):
        return False
    return True


def _pad_symmetrically(network: keras.Model) -> keras.Model:
    """KerasHub's DenseNet pads its strided layers on one side, which shifts timm's features."""

    def call_layer(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        if getattr(layer, "padding", None) != "same" or layer.strides == (1, 1):
            return layer(*arguments, **options)
        layer.padding = "valid"
        window = layer.kernel_size if hasattr(layer, "kernel_size") else layer.pool_size
        return layer(keras.layers.ZeroPadding2D(window[0] // 2)(*arguments))

    return keras.models.clone_model(
        network, clone_function=lambda layer: layer, call_function=call_layer
    )


def _build_untrained(spec: ModelSpec) -> keras.Model:
    from keras_hub.models import Backbone

    with tempfile.TemporaryDirectory() as directory, translate_loading_errors():
        Path(directory, "config.json").write_text(json.dumps(dict(spec.architecture)))
        return Backbone.from_preset(directory, load_weights=False)


def _check_weight_shapes(backbone: keras.Model, spec: ModelSpec) -> None:
    with keras.StatelessScope(initialize_variables=False):
        expected_shapes = [weight.shape for weight in _build_untrained(spec).weights]
    if [weight.shape for weight in backbone.weights] != expected_shapes:
        raise PretrainedError(
            f"its weights are not those of a {spec.name}; omit --model and --backbone"
        )


def _rebuild_for_size(backbone: keras.Model, size: tuple[int, int]) -> keras.Model:
    """Returns a backbone with the same weights, for the supported size nearest to `size`."""
    config, patch_size = backbone.get_config(), get_patch_size(backbone)
    multiple = patch_size
    if "window_size" in config:  # Swin's last stage needs whole windows.
        multiple *= config["window_size"] * 2 ** (len(config["depths"]) - 1)
    size = round_size(size, multiple)
    # KerasHub's DINOv2 takes only squares, and recomputes its position embeddings when loaded.
    if recomputes_positions := "position_embedding_shape" in config:
        size = config["position_embedding_shape"] = (max(size), max(size))
    resized = type(backbone).from_config(config | {"image_shape": (*size, 3)})
    grid = (size[0] // patch_size, size[1] // patch_size)
    for weight, value in zip(resized.weights, backbone.get_weights(), strict=True):
        if weight.shape != value.shape:
            value = interpolate_position_embeddings(value.reshape(-1, value.shape[-1]), grid)
        weight.assign(value.reshape(weight.shape))
    if recomputes_positions:
        resized.embeddings.trainable = False
    return resized
