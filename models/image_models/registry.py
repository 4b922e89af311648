"""The models by name. Keras is not imported, so a run can be planned before a backend is chosen."""

import os
from dataclasses import replace
from typing import Any

from image_models.checkpoint import create_backbone_spec, is_inspectable, read_backbone_spec
from image_models.spec import (
    SYMMETRIC_NORMALIZATION,
    LazyFunction,
    ModelSpec,
    Normalization,
    PretrainedError,
)


def _create_network_spec(name: str, builder: str, activations: int) -> ModelSpec:
    return ModelSpec(
        name=name, role="network", builder=LazyFunction(builder), activations_per_pixel=activations
    )


def _create_quicknet_spec(name: str, widths: tuple[int, ...], activations: int) -> ModelSpec:
    return ModelSpec(
        name=name,
        role="network",
        builder=LazyFunction("image_models.quicknet:build_quicknet", widths=widths),
        activations_per_pixel=activations,
        default_optimizer="muon",
        initialize_from_data=LazyFunction("image_models.quicknet:fit_whitening"),
    )


def _create_timm_spec(name: str, checkpoint: str, activations: int) -> ModelSpec:
    architecture, tag = checkpoint.split(".")
    config = {"architecture": architecture, "pretrained_cfg": {"tag": tag}}
    return create_backbone_spec(
        name, config, default_weights=f"timm/{checkpoint}", activations_per_pixel=activations
    )


def _create_transformer_spec(
    name: str, weights: str, config: dict[str, Any], width: int, **fields: Any
) -> ModelSpec:
    """Attention's memory is quadratic in the pixel count, so it has no size for each pixel."""
    config = config | {
        "hidden_size": width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": 12,
    }
    return create_backbone_spec(name, config, default_weights=weights, **fields)


def _create_application_spec(
    name: str, class_name: str, activations: int, **fields: Any
) -> ModelSpec:
    builder = "image_models.backbones.applications:build_application"
    return ModelSpec(
        name=name,
        role="backbone",
        builder=LazyFunction(builder, class_name=class_name),
        activations_per_pixel=activations,
        default_weights="imagenet",
        **fields,
    )


def _create_head_spec(name: str, builder: str, activations: int) -> ModelSpec:
    return replace(_create_network_spec(name, builder, activations), role="head", is_per_pixel=True)


_DINOV2 = {"model_type": "dinov2", "patch_size": 14, "layer_norm_eps": 1e-6}
_VIT = {"model_type": "vit", "patch_size": 16, "layer_norm_eps": 1e-12}
_SPECS = (
    _create_quicknet_spec("quicknet_tiny", (16, 32, 64), 90),
    _create_quicknet_spec("quicknet", (32, 64, 128), 180),
    _create_quicknet_spec("quicknet_medium", (64, 256, 256), 400),
    _create_quicknet_spec("quicknet_large", (128, 384, 384), 650),
    _create_network_spec("cnn", "image_models.cnn:build_cnn", 300),
    _create_timm_spec("resnet18", "resnet18.a1_in1k", 180),
    _create_timm_spec("resnet34", "resnet34.a1_in1k", 280),
    _create_timm_spec("resnet50", "resnet50.a1_in1k", 750),
    _create_timm_spec("densenet121", "densenet121.ra_in1k", 1000),
    _create_timm_spec("efficientnet_b0", "efficientnet_b0.ra_in1k", 540),
    _create_transformer_spec("dinov2_small", "facebook/dinov2-small", _DINOV2, 384),
    _create_transformer_spec("dinov2_base", "facebook/dinov2-base", _DINOV2, 768),
    _create_transformer_spec(
        "vit_base",
        "google/vit-base-patch16-224",
        _VIT,
        768,
        normalization=SYMMETRIC_NORMALIZATION,
    ),
    _create_application_spec(
        "mobilenet_v2",
        "MobileNetV2",
        430,
        normalization=SYMMETRIC_NORMALIZATION,
        feature_layers=(*(f"block_{index}_expand_relu" for index in (1, 3, 6, 13)), "out_relu"),
    ),
    _create_application_spec("convnext_tiny", "ConvNeXtTiny", 590),
    _create_application_spec("convnext_base", "ConvNeXtBase", 1250),
    _create_application_spec("efficientnet_v2_b0", "EfficientNetV2B0", 320),
    _create_application_spec(
        "efficientnet_v2_s",
        "EfficientNetV2S",
        830,
        normalization=Normalization((128 / 255,) * 3, (128 / 255,) * 3),
    ),
    _create_head_spec("unet", "image_models.heads:build_unet_head", 200),
    _create_head_spec("deeplabv3plus", "image_models.heads:build_deeplabv3plus_head", 120),
)
MODEL_SPECS = {spec.name: spec for spec in _SPECS}


def list_models(*roles: str) -> list[str]:
    """Returns the registered names that have one of these values of `ModelSpec.role`."""
    return [spec.name for spec in _SPECS if spec.role in roles]


def is_user_model(name: str) -> bool:
    """Returns whether `name` has the form `module:function`."""
    return ":" in name and "/" not in name


def is_checkpoint(name: str) -> bool:
    """Returns whether `name` is a hub name, a URL or the path of a directory."""
    return "/" in name


def get_model_spec(name: str) -> ModelSpec:
    """Returns the record of a registered model, a user's `module:function` or a checkpoint.

    Nothing is read or downloaded, so a checkpoint's record lacks what `resolve_model_spec` adds.

    Raises:
        ValueError: No model has this name.
    """
    if is_user_model(name):
        return ModelSpec(name=name, role="user", builder=LazyFunction(name), is_per_pixel=None)
    if is_checkpoint(name):
        return create_backbone_spec(name, {}, default_weights=name)
    if name not in MODEL_SPECS:
        raise ValueError(f"Unknown model {name!r}. Use one of {', '.join(MODEL_SPECS)}.")
    return MODEL_SPECS[name]


def resolve_model_spec(name: str, pretrained: str | None) -> ModelSpec:
    """Returns the record of `name`, completed from the configuration of its checkpoint.

    Raises:
        PretrainedError: The configuration cannot be read, or describes another architecture.
    """
    spec = get_model_spec(name)
    if is_checkpoint(name):
        return read_backbone_spec(name, pretrained or name)
    if not (spec.architecture and pretrained and is_inspectable(pretrained)):
        return spec
    if pretrained == spec.default_weights and not os.path.isdir(pretrained):
        return spec
    resolved = read_backbone_spec(name, pretrained)
    if "registered_name" in resolved.architecture and "architecture" in spec.architecture:
        # KerasHub's format has no architecture name, so the builder compares the weights' shapes.
        return replace(spec, normalization=resolved.normalization, fine_tuning=resolved.fine_tuning)
    if not _has_architecture(resolved, spec):
        raise PretrainedError(f"its weights are not those of a {name}; omit --model and --backbone")
    return replace(resolved, activations_per_pixel=spec.activations_per_pixel)


def find_backbone_name(pretrained: str) -> str:
    """Returns the registered name of a checkpoint's architecture, or else a checkpoint name.

    Raises:
        PretrainedError: The checkpoint's configuration cannot be read.
    """
    specs = [spec for spec in _SPECS if spec.architecture]
    names = [spec.name for spec in specs if pretrained == spec.default_weights]
    if not names:
        resolved = read_backbone_spec(pretrained, pretrained)
        names = [
            spec.name
            for spec in specs
            if _has_architecture(resolved, spec) and resolved.normalization == spec.normalization
        ]
    if names:
        return names[0]
    return pretrained if "/" in pretrained else f"./{pretrained}"


def _has_architecture(candidate: ModelSpec, spec: ModelSpec) -> bool:
    keys = spec.architecture.keys() - {"pretrained_cfg"}
    return all(candidate.architecture.get(key) == spec.architecture[key] for key in keys)
