"""Finds the feature maps in a backbone's graph."""

import math
import re

import keras
from keras import KerasTensor as Tensor
from keras import layers

from image_models.spec import ModelSpec

STRIDES = (2, 4, 8, 16, 32)
PROBE_SIZE = (256, 256)  # For tracing a backbone that takes any size.


def expose_feature_maps(network: keras.Model, spec: ModelSpec, is_per_pixel: bool) -> keras.Model:
    """Returns `network`'s layers as a plain model, with the outputs that `ModelSpec` describes."""
    output = keras.tree.flatten(network.output)[-1]
    if spec.feature_layers:
        outputs = [network.get_layer(name).output for name in spec.feature_layers]
    elif output.ndim == 4:
        outputs = _find_feature_maps(network, output)
    elif is_per_pixel:
        outputs = [convert_tokens_to_map(output, _get_patch_grid(network, output))]
    else:
        outputs = [pool_tokens(output, _get_patch_grid(network, output))]
    return keras.Model(network.inputs[0], outputs, name=get_backbone_layer_name(spec))


def get_backbone_layer_name(spec: ModelSpec) -> str:
    """Returns `spec.name` if it is a valid layer name, which a hub name or a path is not."""
    return spec.name if spec.name.isidentifier() else "backbone"


def convert_tokens_to_map(tokens: Tensor, grid: tuple[int, int]) -> Tensor:
    """From `(batch, tokens, width)` to `(batch, *grid, width)`, without the leading tokens."""
    patches = layers.Cropping1D((tokens.shape[1] - math.prod(grid), 0))(tokens)
    return layers.Reshape((*grid, tokens.shape[2]))(patches)


def pool_tokens(tokens: Tensor, grid: tuple[int, int]) -> Tensor:
    """Returns the class token, if there is one, concatenated with the mean of the patch tokens."""
    mean = layers.GlobalAveragePooling2D()(convert_tokens_to_map(tokens, grid))
    if tokens.shape[1] == math.prod(grid):
        return mean
    class_token = layers.Flatten()(layers.Cropping1D((0, tokens.shape[1] - 1))(tokens))
    return layers.Concatenate()([class_token, mean])


def _find_feature_maps(network: keras.Model, output: Tensor) -> list[Tensor]:
    """At each stride: the network's output, else its declared level, else its last tensor."""
    pyramid = getattr(network, "pyramid_outputs", None) or {}
    declared = [tensor for name, tensor in pyramid.items() if re.fullmatch(r"P\d", name)]
    candidates = [x for x in (*_list_layer_outputs(network), *declared, output) if x.ndim == 4]
    size = PROBE_SIZE if None in (fixed_size := network.inputs[0].shape[1:3]) else fixed_size
    traced = keras.Model(network.inputs[0], candidates).compute_output_spec(Tensor((1, *size, 3)))
    by_height = {probe.shape[1]: x for probe, x in zip(traced, candidates, strict=True)}
    heights = [math.ceil(size[0] / stride) for stride in STRIDES]
    finer_heights = [x for x in heights if x in by_height and x > traced[-1].shape[1]]
    return [*(by_height[height] for height in finer_heights), output]


def _list_layer_outputs(network: keras.Model) -> list[Tensor]:
    return [x for layer in network.layers[1:] for x in keras.tree.flatten(layer.output)]


def _get_patch_grid(network: keras.Model, tokens: Tensor) -> tuple[int, int]:
    """The largest grid with the image's aspect ratio that `tokens` can hold."""
    height, width = network.inputs[0].shape[1:3]
    stride = patch_size = get_patch_size(network)
    while height * width > tokens.shape[1] * stride**2:
        stride += patch_size
    return height // stride, width // stride


def get_patch_size(network: keras.Model) -> int:
    """Returns the side of a KerasHub transformer's patches, or 1 for any other network."""
    return int(keras.tree.flatten(getattr(network, "patch_size", 1))[0])
