"""Derives a backbone's record from a timm, Transformers or KerasHub checkpoint, without Keras."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from image_models.spec import (
    IMAGENET_NORMALIZATION,
    RGB,
    FineTuning,
    LazyFunction,
    ModelSpec,
    Normalization,
    PretrainedError,
    translate_loading_errors,
)

PLAIN_TRANSFORMER_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers")
TRANSFORMER_FINE_TUNING = FineTuning(
    0.1, 1e-4, head_rate=2e-3, layer_decay=0.75, fits_head_first=True
)
# timm's recipes A1 to A3 give weights of large magnitude, which adapt slowly at the usual rate.
LARGE_WEIGHT_FINE_TUNING = FineTuning(2, 3e-3)
_LARGE_WEIGHT_TAG = re.compile(r"a[123]h?(_|$)")
_TRANSFORMER_CLASS = re.compile(r"ViT|DeiT|DINO|Swin|CLIP|SigLIP|MiT")


def is_inspectable(source: str) -> bool:
    """Returns whether `fetch_file` supports `source`. KerasHub also reads other URL schemes."""
    return "://" not in source or source.startswith(("hf://", "kaggle://"))


def fetch_file(source: str, file_name: str) -> str | None:
    """Returns the local path of a checkpoint's file, or None if it has no such file.

    Args:
        source: A directory, a Hugging Face name with or without `hf://`, or a `kaggle://` URL.
        file_name: A path relative to the checkpoint.
    """
    if source.startswith("kaggle://"):
        import kagglehub

        with translate_loading_errors():
            source = kagglehub.model_download(source.removeprefix("kaggle://"))
    if os.path.isdir(source):
        return path if os.path.exists(path := os.path.join(source, file_name)) else None
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository := source.removeprefix("hf://")):
        raise PretrainedError(f"{source} is neither a directory nor a hub name (OWNER/NAME)")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    with translate_loading_errors():
        if isinstance(cached_path := try_to_load_from_cache(repository, file_name), str):
            return cached_path
        try:
            return str(hf_hub_download(repository, file_name))
        except errors.RemoteEntryNotFoundError:
            return None


def locate_preset(source: str) -> str:
    """Returns what KerasHub loads `source` by: its cached directory, if that needs no request."""
    if os.path.isdir(source) or ("://" in source and not source.startswith("hf://")):
        return source
    from huggingface_hub import try_to_load_from_cache

    repository = source.removeprefix("hf://")
    paths = [try_to_load_from_cache(repository, x) for x in ("config.json", "model.safetensors")]
    is_cached = all(isinstance(path, str) for path in paths)
    return os.path.dirname(str(paths[0])) if is_cached else f"hf://{repository}"


def read_json(source: str, file_name: str) -> dict[str, Any] | None:
    """Returns the content of a checkpoint's JSON file, or None if it has no such file."""
    if (path := fetch_file(source, file_name)) is None:
        return None
    try:
        with open(path, encoding="utf-8") as file:
            return dict(json.load(file))
    except (ValueError, TypeError) as error:
        raise PretrainedError(f"{path} is not a JSON object: {error}") from error


def create_backbone_spec(name: str, config: Mapping[str, Any], **fields: Any) -> ModelSpec:
    """Returns the record for the content of a `config.json`, with `fields` added."""
    is_plain_transformer = config.get("model_type") in PLAIN_TRANSFORMER_TYPES
    builder = "transformer:build_transformer" if is_plain_transformer else "hub:build_hub_backbone"
    if "model_type" in config or _TRANSFORMER_CLASS.search(config.get("class_name", "")):
        fields["fine_tuning"] = TRANSFORMER_FINE_TUNING
    elif _LARGE_WEIGHT_TAG.match(config.get("pretrained_cfg", {}).get("tag", "")):
        fields["fine_tuning"] = LARGE_WEIGHT_FINE_TUNING
    return ModelSpec(
        name=name,
        role="backbone",
        builder=LazyFunction(f"image_models.backbones.{builder}"),
        architecture=config,
        **fields,
    )


def read_backbone_spec(name: str, source: str) -> ModelSpec:
    """Returns the record of the checkpoint at `source`. Its weights are not downloaded.

    Raises:
        PretrainedError: The configuration cannot be read.
    """
    if not is_inspectable(source):
        raise PretrainedError(f"the configuration of {source} cannot be read; use a local copy")
    config = read_json(source, "config.json") or {}
    if config.keys().isdisjoint({"architecture", "model_type", "registered_name"}):
        raise PretrainedError(f"{source} has no config.json of timm, Transformers or KerasHub")
    normalization = _read_normalization(source, config)
    return create_backbone_spec(name, config, default_weights=source, normalization=normalization)


def _read_normalization(source: str, config: Mapping[str, Any]) -> Normalization:
    if "model_type" in config:
        processor = read_json(source, "preprocessor_config.json") or {}
        if not processor.get("do_normalize", True):
            return Normalization(_to_rgb(0), _to_rgb(1))
        if not {"image_mean", "image_std"} <= processor.keys():
            raise PretrainedError(
                f"{source} has no preprocessor_config.json with image_mean and image_std"
            )
        return Normalization(_to_rgb(processor["image_mean"]), _to_rgb(processor["image_std"]))
    if "mean" in (timm_config := config.get("pretrained_cfg", config)):
        return Normalization(_to_rgb(timm_config["mean"]), _to_rgb(timm_config["std"]))
    if "registered_name" in config and (converter := read_json(source, "image_converter.json")):
        scale = _to_rgb(converter["config"].get("scale") or 1)
        offset = _to_rgb(converter["config"].get("offset") or 0)
        mean = [-shift / factor / 255 for shift, factor in zip(offset, scale, strict=True)]
        return Normalization(_to_rgb(mean), _to_rgb([1 / factor / 255 for factor in scale]))
    return IMAGENET_NORMALIZATION


def _to_rgb(value: float | list[float]) -> RGB:
    values = value if isinstance(value, list) else [value]
    red, green, blue = values * 3 if len(values) == 1 else values
    return red, green, blue
