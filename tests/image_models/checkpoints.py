"""Tiny checkpoints with random weights, and the models that the contract tests cover."""

import json
import os

import numpy as np
from safetensors.numpy import save_file

from image_models.registry import MODEL_SPECS, get_model_spec

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
WIDTH, PATCH_SIZE, IMAGE_SIZE, BLOCK_COUNT = 16, 8, 32, 2


def list_contract_models():
    """The first registered model of each builder, or those that SHARDLINE_TEST_MODELS lists."""
    if names := os.environ.get("SHARDLINE_TEST_MODELS"):
        return list(MODEL_SPECS) if names == "all" else names.split(",")
    by_builder = {spec.builder.reference: name for name, spec in reversed(MODEL_SPECS.items())}
    return list(reversed(by_builder.values()))


def get_small_variant(name, directory):
    """Returns `name`, or for a transformer the path of a tiny checkpoint of the same type."""
    model_type = get_model_spec(name).architecture.get("model_type")
    return write_transformer(directory, model_type) if model_type else name


def write_transformer(directory, model_type="dinov2", seed=0, **overrides):
    """Writes a checkpoint in the format of Transformers, and returns its path."""
    config = {
        "model_type": model_type,
        "hidden_size": WIDTH,
        "num_hidden_layers": BLOCK_COUNT,
        "num_attention_heads": 2,
        "patch_size": PATCH_SIZE,
        "image_size": IMAGE_SIZE,
        "layer_norm_eps": 1e-6,
        "qkv_bias": True,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "drop_path_rate": 0.0,
        "layerscale_value": 1.0,
        "use_swiglu_ffn": False,
        **({"mlp_ratio": 3} if "dino" in model_type else {"intermediate_size": 3 * WIDTH}),
        **overrides,
    }
    rng, prefix = np.random.default_rng(seed), "" if "dino" in model_type else f"{model_type}."
    arrays = {}
    for name, shape in _list_shapes(config).items():
        is_kernel = name.endswith("weight") and len(shape) > 1
        scale = np.prod(shape[1:]) ** -0.5 if is_kernel else 0.2
        offset = name.endswith("weight") and not is_kernel
        arrays[prefix + name] = rng.normal(offset, scale, shape).astype(np.float32)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(arrays, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    processor = {"image_mean": MEAN, "image_std": STD}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(directory)


def _list_shapes(config):
    is_dino, is_deit = "dino" in config["model_type"], config["model_type"] == "deit"
    token_count = (IMAGE_SIZE // PATCH_SIZE) ** 2 + 1 + is_deit
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.mask_token": (1, WIDTH),
        "embeddings.position_embeddings": (1, token_count, WIDTH),
    }
    if is_deit:
        shapes["embeddings.distillation_token"] = (1, 1, WIDTH)
    if register_count := config.get("num_register_tokens"):
        shapes["embeddings.register_tokens"] = (1, register_count, WIDTH)
    block = {f"attention.attention.{x}": (WIDTH, WIDTH) for x in ("query", "key", "value")}
    block["attention.output.dense"] = (WIDTH, WIDTH)
    norms = ("norm1", "norm2") if is_dino else ("layernorm_before", "layernorm_after")
    block |= dict.fromkeys(norms, (WIDTH,))
    if config["use_swiglu_ffn"]:
        block |= {"mlp.weights_in": (4 * WIDTH, WIDTH), "mlp.weights_out": (WIDTH, 2 * WIDTH)}
    else:
        first, second = (
            ("mlp.fc1", "mlp.fc2") if is_dino else ("intermediate.dense", "output.dense")
        )
        block |= {first: (3 * WIDTH, WIDTH), second: (WIDTH, 3 * WIDTH)}
    modules = {
        "embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH_SIZE, PATCH_SIZE),
        "layernorm": (WIDTH,),
    }
    for index in range(BLOCK_COUNT):
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in block.items()}
        shapes |= {f"encoder.layer.{index}.layer_scale{x}.lambda1": (WIDTH,) for x in (1, 2)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
