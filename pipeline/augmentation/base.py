"""The interface of a transform."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from pipeline.types import Tensor


class Examples(NamedTuple):
    """A batch during augmentation.

    Attributes:
        images: float32 from 0 to 255, batch x height x width x channels.
        labels: As the loader yields them, but int32 for masks.
        has_masks: Whether `labels` are masks, which must move with their images.
        mixed_fraction: After mixing, the weight of the previous example's labels in each target.
            It has one value for each example or, with masks, for each pixel.
    """

    images: Tensor
    labels: Tensor
    has_masks: bool
    mixed_fraction: Tensor | None = None


class TransformContext(NamedTuple):
    """What a transform may depend on besides the batch.

    Attributes:
        names: The enabled values of `--augment`.
        random_values: Uniform in [0, 1), float32, `random_value_count` x batch.
        epoch: The int32 index of the pass over the data.
    """

    names: Collection[str]
    random_values: Tensor
    epoch: Tensor


Transform = Callable[[Examples, TransformContext], Examples]
