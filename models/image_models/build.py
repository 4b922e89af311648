"""Builds a model by name, and sets its compute precision."""

import keras
import numpy as np
from keras import layers

from image_models.heads import build_classifier_head, create_pyramid
from image_models.registry import get_model_spec, resolve_model_spec

DECAY_GROUP_COUNT = 12


def build_model(
    name: str,
    shape: tuple[int, int, int],
    classes: int,
    backbone: str = "resnet18",
    pretrained: str | None = None,
) -> keras.Model:
    """Builds a float32 model from uint8 images to logits.

    Args:
        name: A registered model, a checkpoint (hub name, URL or directory), or `module:function`,
            which is called with `shape` and `classes`.
        shape: The `(height, width, channels)` of one image, with 1 or 3 channels.
        classes: The number of logits for each image or pixel.
        backbone: The backbone of a segmentation model. Other models ignore it.
        pretrained: The source of the backbone's weights, or None for random weights.

    Returns:
        A model from uint8 `(batch, height, width, channels)` to float32 `(batch, classes)`, or
        to `(batch, height, width, classes)` for segmentation.

    Raises:
        PretrainedError: `pretrained` cannot be loaded into the backbone.
    """
    spec = get_model_spec(name)
    if spec.role == "user":
        return spec.builder(shape, classes)
    images = keras.Input(shape, dtype="uint8", name="image")
    if spec.role == "network":
        return spec.builder(images, classes)
    if spec.role == "head":
        feature_maps = _extract_features(images, backbone, pretrained, is_per_pixel=True)
        logits = spec.builder(create_pyramid(feature_maps, images), classes, shape[:2])
    else:
        features = _extract_features(images, name, pretrained, is_per_pixel=False)
        logits = build_classifier_head(features, classes)
    return keras.Model(
        images, logits, name=f"{name}_model" if name.isidentifier() else "classifier"
    )


def _extract_features(
    images: keras.KerasTensor, name: str, pretrained: str | None, is_per_pixel: bool
) -> list[keras.KerasTensor]:
    spec, size = resolve_model_spec(name, pretrained), images.shape[1:3]
    network = spec.builder(spec, pretrained, size, is_per_pixel)
    mean, std = np.array(spec.normalization.mean), np.array(spec.normalization.std)
    if images.shape[-1] == 1:
        images = layers.Concatenate()([layers.Rescaling(1)(images)] * 3)
    images = layers.Rescaling((1 / 255 / std).tolist(), (-mean / std).tolist())(images)
    if (required_size := network.inputs[0].shape[1:3]) not in (size, (None, None)):
        images = layers.Resizing(*required_size)(images)
    return list(keras.tree.flatten(network(images)))


def get_backbone(model: keras.Model) -> keras.Model:
    """Returns the nested backbone of a model from `build_model` that has one."""
    return next(layer for layer in model.layers if isinstance(layer, keras.Model))


def split_classifier(model: keras.Model) -> tuple[keras.Model, keras.Model]:
    """Returns two models that share the layers of a classifier with a backbone.

    The first maps uint8 images to features `(batch, width)`, and the second those to logits.
    """
    logits_layer = model.get_layer("logits")
    outputs = features = keras.Input(logits_layer.input.shape[1:])
    for layer in model.layers[model.layers.index(logits_layer) :]:
        outputs = layer(outputs)
    return keras.Model(model.input, logits_layer.input), keras.Model(features, outputs)


def compute_rate_scales(model: keras.Model, layer_decay: float) -> list[float]:
    """Returns a factor for the learning rate of each of `model.trainable_variables`.

    It is 1 in the head, and falls by `layer_decay` for each twelfth of the backbone's layers
    toward the input. In a transformer of 12 blocks, that is once for each block.
    """
    backbone_layers = [x for x in get_backbone(model).layers if x.trainable_variables]
    scales = {
        id(variable): layer_decay ** (DECAY_GROUP_COUNT * (1 - index / len(backbone_layers)))
        for index, layer in enumerate(backbone_layers)
        for variable in layer.trainable_variables
    }
    return [scales.get(id(variable), 1.0) for variable in model.trainable_variables]


def list_layers(model: keras.Model) -> list[keras.Layer]:
    """Returns every layer, including those inside nested models and custom layers."""
    return list(model._flatten_layers(include_self=False))


def set_precision(model: keras.Model, precision: str) -> None:
    """Sets the compute dtype to `bfloat16` or `float32`.

    Weights stay float32. So do the logits, which would have ties in bfloat16.
    """
    policy = "mixed_bfloat16" if precision == "bfloat16" else "float32"
    for layer in list_layers(model):
        # XLA cannot compile the gradient of a resize in bfloat16.
        if not isinstance(layer, keras.Model | layers.Resizing) and layer is not model.layers[-1]:
            layer.dtype_policy = policy
