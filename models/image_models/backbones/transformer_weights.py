"""Copies a Transformers checkpoint into the layers of `transformer.py`."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from safetensors.numpy import load_file

from image_models.backbones.position_embeddings import interpolate_position_embeddings
from image_models.checkpoint import fetch_file
from image_models.spec import PretrainedError, translate_loading_errors

_VIT_MODULES = {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "mlp_in": "intermediate.dense",
    "mlp_out": "output.dense",
}
_DINOV2_MODULES = {
    "attention_norm": "norm1",
    "mlp_norm": "norm2",
    "mlp_in": "mlp.fc1",
    "mlp_out": "mlp.fc2",
}
_SWIGLU_MODULES = _DINOV2_MODULES | {"mlp_in": "mlp.weights_in", "mlp_out": "mlp.weights_out"}
_ATTENTION_MODULES = ("attention.query", "attention.key", "attention.value", "output.dense")


def load_transformer_weights(
    model: keras.Model, config: Mapping[str, Any], source: str, grid: tuple[int, int]
) -> None:
    """Assigns every weight of `model`, with position embeddings for `grid` patches.

    Raises:
        PretrainedError: `source` has no `model.safetensors` that matches `config`.
    """
    if (path := fetch_file(source, "model.safetensors")) is None:
        raise PretrainedError(f"{source} has no model.safetensors")
    with translate_loading_errors():
        prefix = f"{config['model_type']}."  # Present if the checkpoint includes a task's head.
        arrays = {key.removeprefix(prefix): x for key, x in load_file(path).items()}
    try:
        for name, values in _iterate_layer_values(arrays, config, grid):
            for weight, value in zip(model.get_layer(name).weights, values, strict=True):
                weight.assign(value.astype(np.float32).reshape(weight.shape))
    except (KeyError, ValueError) as error:
        raise PretrainedError(f"{path} does not match its config.json: {error!r}") from error


def _iterate_layer_values(
    arrays: dict[str, np.ndarray], config: Mapping[str, Any], grid: tuple[int, int]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    def get_kernel_and_bias(module: str) -> list[np.ndarray]:
        kernel = arrays[f"{module}.weight"]
        bias = arrays.get(f"{module}.bias", np.zeros(len(kernel)))
        return [kernel.transpose(2, 3, 1, 0) if kernel.ndim == 4 else kernel.T, bias]

    yield "patch_projection", get_kernel_and_bias("embeddings.patch_embeddings.projection")
    yield "positions", [_merge_token_embeddings(arrays, grid)]
    yield "final_norm", get_kernel_and_bias("layernorm")
    modules = _VIT_MODULES
    if is_dinov2 := config["model_type"].startswith("dinov2"):
        modules = _SWIGLU_MODULES if config.get("use_swiglu_ffn") else _DINOV2_MODULES
    for index in range(config["num_hidden_layers"]):
        block, prefix = f"block_{index}", f"encoder.layer.{index}"
        for name, module in modules.items():
            yield f"{block}_{name}", get_kernel_and_bias(f"{prefix}.{module}")
        projections = (get_kernel_and_bias(f"{prefix}.attention.{x}") for x in _ATTENTION_MODULES)
        yield f"{block}_attention", [value for pair in projections for value in pair]
        if is_dinov2:
            yield f"{block}_attention_scale", [arrays[f"{prefix}.layer_scale1.lambda1"]]
            yield f"{block}_mlp_scale", [arrays[f"{prefix}.layer_scale2.lambda1"]]


def _merge_token_embeddings(arrays: dict[str, np.ndarray], grid: tuple[int, int]) -> np.ndarray:
    """Adds the leading tokens to their position embeddings. Register tokens have none."""
    registers = arrays.get("embeddings.register_tokens")
    positions = interpolate_position_embeddings(
        arrays["embeddings.position_embeddings"][0], grid, antialias=registers is not None
    )
    positions[0] += arrays["embeddings.cls_token"][0, 0]
    if (distillation_token := arrays.get("embeddings.distillation_token")) is not None:
        positions[1] += distillation_token[0, 0]
    return positions if registers is None else np.insert(positions, 1, registers[0], axis=0)
