"""The records that describe a model. Keras is imported only when a model is built."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

RGB = tuple[float, float, float]


class PretrainedError(Exception):
    """The pretrained weights cannot be loaded, or belong to another architecture."""


@contextmanager
def translate_loading_errors() -> Iterator[None]:
    """Raises `PretrainedError` for any error, as each hub client has its own exception types."""
    try:
        yield
    except Exception as error:
        raise PretrainedError(str(error).strip().partition("\n")[0]) from error


class LazyFunction:
    """Imports `reference`, a `module:function`, only when it is called."""

    def __init__(self, reference: str, **bound_arguments: Any) -> None:
        self.reference, self._bound_arguments = reference, bound_arguments

    def __call__(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.reference)(*arguments, **self._bound_arguments)


@dataclass(frozen=True)
class Normalization:
    """The mean and standard deviation of each channel, for pixel values from 0 to 1."""

    mean: RGB
    std: RGB


IMAGENET_NORMALIZATION = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC_NORMALIZATION = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@dataclass(frozen=True)
class FineTuning:
    """The defaults for training from pretrained weights with AdamW."""

    rate_scale: float = 0.3  # Relative to the learning rate from random weights.
    max_rate: float = 5e-4  # A higher rate destroys the pretrained features.
    head_rate: float = 1e-2  # Of a linear layer on the frozen features, at a batch of 128.
    layer_decay: float = 1.0
    fits_head_first: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that is known about a model.

    Attributes:
        name: The value of `--model`.
        role: Selects the signature of `builder`.
            `network`: `(images, class_count) -> keras.Model`, from a uint8 `keras.Input`.
            `backbone`: `(spec, pretrained, (height, width), is_per_pixel) -> keras.Model`, from
            normalized float32 RGB images to a list of feature maps, finest first. Unless
            `is_per_pixel`, only the last output is used, and it may be a vector. The model may
            require another image size.
            `head`: `(feature_maps, class_count, (height, width)) -> logits`.
            `user`: `(image_shape, class_count) -> keras.Model`.
        builder: Creates the layers.
        is_per_pixel: Whether there are logits for each pixel. None if either is possible.
        activations_per_pixel: Values stored for the backward pass, for each input pixel. None if
            the model must be built to measure it.
        architecture: The entries of a checkpoint's `config.json` that define the layers.
        default_weights: The default of `--pretrained`; None for random weights.
        normalization: What a backbone's input is normalized with.
        feature_layers: Names of the backbone's layers whose outputs are feature maps. By default,
            the last layer at each stride.
        default_optimizer: The optimizer for training from random weights.
        fine_tuning: The defaults for training from pretrained weights.
        initialize_from_data: Sets weights from uint8 images `(count, height, width, channels)`.
    """

    name: str
    role: Literal["network", "backbone", "head", "user"]
    builder: Callable[..., Any]
    is_per_pixel: bool | None = False
    activations_per_pixel: int | None = None
    architecture: Mapping[str, Any] = field(default_factory=dict)
    default_weights: str | None = None
    normalization: Normalization = IMAGENET_NORMALIZATION
    feature_layers: tuple[str, ...] = ()
    default_optimizer: Literal["adamw", "muon"] = "adamw"
    fine_tuning: FineTuning = FineTuning()
    initialize_from_data: Callable[[Any, Any], None] | None = None
