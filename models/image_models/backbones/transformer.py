"""ViT, DeiT and DINOv2 from Transformers checkpoints, in stock Keras layers.

KerasHub's versions need KerasHub wherever the model is loaded. Its DINOv2 also takes only square
images, and discards the training of its position embeddings when it is saved.
"""

import math
from collections.abc import Mapping
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from image_models.backbones.feature_levels import (
    convert_tokens_to_map,
    get_backbone_layer_name,
    pool_tokens,
)
from image_models.backbones.position_embeddings import interpolate_position_embeddings, round_size
from image_models.backbones.transformer_weights import load_transformer_weights
from image_models.spec import ModelSpec, PretrainedError

FEATURE_MAP_COUNT = 4
REQUIRED_KEYS = (
    "patch_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "layer_norm_eps",
)


def build_transformer(
    spec: ModelSpec, pretrained: str | None, size: tuple[int, int], is_per_pixel: bool
) -> keras.Model:
    """The builder of a plain transformer. Its feature maps come from evenly spaced blocks."""
    config = spec.architecture
    if missing_keys := [key for key in REQUIRED_KEYS if key not in config]:
        raise PretrainedError(f"config.json lacks {', '.join(missing_keys)}")
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        raise PretrainedError(f"hidden_act is {activation}, and only gelu is supported")
    patch_size, block_count = config["patch_size"], config["num_hidden_layers"]
    size = round_size(size, patch_size)
    grid = (size[0] // patch_size, size[1] // patch_size)
    images = keras.Input((*size, 3))
    # Keras has no layer that only holds a weight. A linear map of the constant 1 is equivalent.
    one = layers.Rescaling(0, offset=1)(images[:, 0, 0, :1])
    tokens = _embed_patches(images, one, config)
    block_outputs = []
    for index in range(block_count):
        tokens = _apply_block(tokens, one, config, f"block_{index}")
        block_outputs.append(tokens)
    normalize = layers.LayerNormalization(epsilon=config["layer_norm_eps"], name="final_norm")
    if is_per_pixel:
        depths = [
            math.ceil(block_count * (i + 1) / FEATURE_MAP_COUNT) for i in range(FEATURE_MAP_COUNT)
        ]
        outputs = [convert_tokens_to_map(normalize(block_outputs[x - 1]), grid) for x in depths]
    else:
        outputs = [pool_tokens(normalize(tokens), grid)]
    model = keras.Model(images, outputs, name=get_backbone_layer_name(spec))
    if pretrained:
        load_transformer_weights(model, config, pretrained, grid)
    return model


def transfer_positions(source: keras.Model, backbone: keras.Model) -> bool:
    """Resamples the position embeddings of one plain transformer into another, for its size.

    Returns whether it assigned embeddings of another shape than those of `source`.
    """
    if not all(any(x.name == "positions" for x in model.layers) for model in (source, backbone)):
        return False
    old_grid, grid = (x.get_layer("patch_projection").output.shape[1:3] for x in (source, backbone))
    (old_values,), (weight,) = (
        source.get_layer("positions").get_weights(),
        backbone.get_layer("positions").weights,
    )
    values = interpolate_position_embeddings(old_values[0], grid, old_grid=old_grid)[None]
    if values.shape == weight.shape:
        weight.assign(values)
    return bool(values.shape == weight.shape != old_values.shape)


def _embed_patches(images: Tensor, one: Tensor, config: Mapping[str, Any]) -> Tensor:
    """The class, distillation and register tokens are the first rows of the position weights."""
    width, patch_size = config["hidden_size"], config["patch_size"]
    leading_count = 1 + (config["model_type"] == "deit") + config.get("num_register_tokens", 0)
    patches = layers.Conv2D(width, patch_size, patch_size, name="patch_projection")(images)
    patches = layers.Reshape((math.prod(patches.shape[1:3]), width))(patches)
    tokens = layers.ZeroPadding1D((leading_count, 0))(patches)
    initializer = keras.initializers.TruncatedNormal(stddev=0.02)
    return layers.Add()([tokens, _create_weight(one, tokens.shape[1:], initializer, "positions")])


def _apply_block(tokens: Tensor, one: Tensor, config: Mapping[str, Any], name: str) -> Tensor:
    width, epsilon = config["hidden_size"], config["layer_norm_eps"]

    def add_residual(tokens: Tensor, branch: Tensor, scale_name: str) -> Tensor:
        if config["model_type"].startswith("dinov2"):
            branch = layers.Multiply()(
                [branch, _create_weight(one, (1, width), "ones", scale_name)]
            )
        return layers.Add()([tokens, branch])

    x = layers.LayerNormalization(epsilon=epsilon, name=f"{name}_attention_norm")(tokens)
    head_count = config["num_attention_heads"]
    x = layers.MultiHeadAttention(head_count, width // head_count, name=f"{name}_attention")(x, x)
    tokens = add_residual(tokens, x, f"{name}_attention_scale")
    x = layers.LayerNormalization(epsilon=epsilon, name=f"{name}_mlp_norm")(tokens)
    hidden_width = config.get("intermediate_size") or int(width * config.get("mlp_ratio", 4))
    if config.get("use_swiglu_ffn"):
        hidden_width = math.ceil(int(hidden_width * 2 / 3) / 8) * 8
        gate, x = ops.split(layers.Dense(2 * hidden_width, name=f"{name}_mlp_in")(x), 2, axis=-1)
        x = layers.Multiply()([layers.Activation("silu")(gate), x])
    else:
        x = layers.Dense(hidden_width, activation="gelu", name=f"{name}_mlp_in")(x)
    x = layers.Dense(width, name=f"{name}_mlp_out")(x)
    return add_residual(tokens, x, f"{name}_mlp_scale")


def _create_weight(one: Tensor, shape: tuple[int, int], initializer: Any, name: str) -> Tensor:
    return layers.EinsumDense("bi,itd->btd", shape, kernel_initializer=initializer, name=name)(one)
