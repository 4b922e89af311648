"""Backbones from Keras Applications."""

import inspect

import keras

from image_models.backbones.feature_levels import expose_feature_maps
from image_models.spec import ModelSpec, translate_loading_errors


def build_application(
    spec: ModelSpec,
    pretrained: str | None,
    size: tuple[int, int],
    is_per_pixel: bool,
    class_name: str,
) -> keras.Model:
    """The builder of `keras.applications.<class_name>`. `pretrained` is `imagenet` or a file."""
    constructor = getattr(keras.applications, class_name)
    has_preprocessing = "include_preprocessing" in inspect.signature(constructor).parameters
    options = {"include_preprocessing": False} if has_preprocessing else {}
    with translate_loading_errors():
        network = constructor(include_top=False, weights=pretrained, **options)
    return expose_feature_maps(network, spec, is_per_pixel)
