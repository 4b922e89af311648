"""Chooses the model, its initial weights and what is trained, from the model registry."""

import os
from typing import NamedTuple

from image_models.registry import (
    find_backbone_name,
    get_model_spec,
    is_checkpoint,
    is_user_model,
    list_models,
    resolve_model_spec,
)
from image_models.spec import ModelSpec, PretrainedError
from image_shards.errors import UserError
from image_shards.utils.validation import check_choice
from pipeline.config.options import SettingOptions

SMALL_IMAGE_MODEL = "quicknet"
PHOTOGRAPH_MODEL = "dinov2_small"
SEGMENTATION_MODEL = "unet"
CONVOLUTIONAL_BACKBONE = "resnet18"
HEAD_STEPS = 300
INCLUDED = "included"  # The --pretrained of a user's model that loads its own weights.


class ModelSelection(NamedTuple):
    options: SettingOptions  # Of the model, its weights and fine-tuning.
    spec: ModelSpec  # The backbone's, if there is one.


def select_model(
    requested: SettingOptions, is_per_pixel: bool, is_small: bool, on_cpu: bool
) -> ModelSelection:
    """Resolves the model's options. It reads the configuration of an unregistered checkpoint.

    Args:
        requested: The user's options over the recipe's.
        is_per_pixel: Whether the task needs logits for each pixel.
        is_small: Whether the images are too small to gain from a pretrained backbone.
        on_cpu: Whether training a whole transformer would be too slow for a default.
    """
    try:
        options = _select_architecture(requested, is_per_pixel, is_small)
        pretrained = None if options["pretrained"] == "none" else options["pretrained"]
        spec = resolve_model_spec(options.get("backbone", options["model"]), pretrained)
    except PretrainedError as error:
        flags = (name for name in ("pretrained", "backbone", "model") if name in requested)
        flag = next(name for name in flags if requested.get(name) != "none")
        raise create_pretrained_error(f"--{flag}={requested.get(flag)}", error) from None
    if pretrained and spec.role != "backbone" and (spec.role, pretrained) != ("user", INCLUDED):
        raise UserError(
            f"--model={spec.name} takes no --pretrained weights; "
            f"{', '.join(list_models('backbone'))} do."
        )
    is_default_model = requested.keys().isdisjoint({"model", "pretrained"})
    # A decoder starts from random weights, at a rate that would destroy a transformer's features.
    prefers_freeze = is_per_pixel or (on_cpu and is_default_model)
    has_weights = bool(pretrained) or "init_from" in requested
    is_staged = has_weights and spec.fine_tuning.fits_head_first
    is_frozen = requested.get(
        "freeze",
        is_staged and prefers_freeze and requested.keys().isdisjoint({"layer_decay", "head_steps"}),
    )
    is_staged = is_staged and not is_frozen
    options["freeze"] = is_frozen
    default_decay = spec.fine_tuning.layer_decay if is_staged else 1.0
    options["layer_decay"] = requested.get("layer_decay", default_decay)
    default_steps = HEAD_STEPS if is_staged and not is_per_pixel else 0
    options["head_steps"] = requested.get("head_steps", default_steps)
    _check_fine_tuning(options, spec, is_per_pixel, has_weights)
    return ModelSelection(options, spec)


def create_pretrained_error(flag: str, error: PretrainedError) -> UserError:
    """`flag` is the `--name=value` that selected the checkpoint."""
    return UserError(
        f"{flag} could not be loaded: {error}\n"
        "Check that name or directory. Without internet access, use a local copy of the weights. "
        "To train from random weights, set --pretrained=none."
    )


def _select_architecture(
    requested: SettingOptions, is_per_pixel: bool, is_small: bool
) -> SettingOptions:
    pretrained, backbones = requested.get("pretrained"), list_models("backbone")
    implied_name = None
    if pretrained == INCLUDED and not is_user_model(requested.get("model", "")):
        raise UserError(f"--pretrained={INCLUDED} needs --model=my_module:build.")
    if pretrained in backbones and not os.path.isdir(pretrained):
        implied_name, pretrained = pretrained, get_model_spec(pretrained).default_weights

    def choose_name(name: str | None, default: str, flag: str, choices: list[str]) -> str:
        if name and name not in choices and not is_checkpoint(name) and os.path.isdir(name):
            name = f"./{name}"
        if name and not is_checkpoint(name):
            check_choice(flag, name, choices)
            return name
        if pretrained in (None, "none"):
            return name or default
        return implied_name or find_backbone_name(pretrained)

    model = requested.get("model")
    options: SettingOptions = {}
    if is_per_pixel and model in backbones:
        raise UserError(f"--data has masks, so {model} needs a head. Set --backbone={model}.")
    if not is_per_pixel and model in list_models("head"):
        raise UserError(f"--model={model} is for segmentation, but --data has no masks.")
    if model and is_user_model(model):
        options["model"] = model
    elif is_per_pixel:
        options["model"] = model or SEGMENTATION_MODEL
        check_choice("--model for segmentation data:", options["model"], list_models("head"))
        backbone = requested.get("backbone")
        options["backbone"] = choose_name(backbone, CONVOLUTIONAL_BACKBONE, "--backbone", backbones)
    else:
        # From random weights, a transformer needs far more data than a convolutional network.
        default = CONVOLUTIONAL_BACKBONE if pretrained == "none" else PHOTOGRAPH_MODEL
        default = SMALL_IMAGE_MODEL if is_small else default
        choices = list_models("network", "backbone")
        options["model"] = choose_name(model, default, "--model for labeled images:", choices)
    if "backbone" in requested and "backbone" not in options:
        heads = " and ".join(list_models("head"))
        raise UserError(f"--backbone is for {heads}, not {options['model']}.")
    if pretrained is None and "init_from" not in requested:
        pretrained = get_model_spec(options.get("backbone", options["model"])).default_weights
    return options | {"pretrained": pretrained or "none"}


def _check_fine_tuning(
    options: SettingOptions, spec: ModelSpec, is_per_pixel: bool, has_weights: bool
) -> None:
    is_set = {
        "--freeze": options["freeze"],
        "--head_steps": options["head_steps"] > 0,
        "--layer_decay": options["layer_decay"] < 1,
    }
    if not (flags := [flag for flag, value in is_set.items() if value]):
        return
    if spec.role != "backbone" or not has_weights:
        raise UserError(
            f"{flags[0]} needs a backbone with weights from --pretrained or --init_from, and "
            f"{options['model']} has none here. Omit {flags[0]}, or set such a --model."
        )
    if options["freeze"] and flags[1:]:
        raise UserError(f"{flags[1]} is for training the backbone. Omit it or --freeze.")
    if is_per_pixel and options["head_steps"]:
        raise UserError(
            "--head_steps is not for segmentation. Train with --freeze, then with --init_from and "
            "--nofreeze."
        )
