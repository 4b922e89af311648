"""Applies the enabled transforms to a batch."""

import pkgutil
import zlib
from collections.abc import Callable, Sequence
from functools import cache

import keras
from keras import ops

from pipeline.augmentation.base import Examples, Transform, TransformContext
from pipeline.augmentation.geometric import crop_examples
from pipeline.augmentation.registry import SHARED_STREAM_ROW_COUNT, TRANSFORMS
from pipeline.augmentation.user_transform import apply_user_transform
from pipeline.types import Tensor
from pipeline.utils.plugins import is_plugin

_SHARED_STREAM = 0


class RandomStreams:
    """Independent random streams for one batch.

    Args:
        generator: Its state is replaced for each draw, and never changes.
        create_seed: From a stream's index to a state for `generator`.
    """

    def __init__(
        self, generator: keras.random.SeedGenerator, create_seed: Callable[[int], Tensor]
    ) -> None:
        self.generator, self.create_seed = generator, create_seed

    def sample_uniform(self, stream: int, shape: tuple[int, int]) -> Tensor:
        with keras.StatelessScope([(self.generator.state, self.create_seed(stream))]):
            return keras.random.uniform(shape, dtype="float32", seed=self.generator)


def augment_batch(
    examples: Examples,
    names: Sequence[str],
    epoch: Tensor,
    streams: RandomStreams,
    crop_size: int | None = None,
) -> Examples:
    """Crops, applies the user's transforms and then the built-in ones, and returns uint8 images.

    Args:
        examples: The batch, with images of any dtype.
        names: Values of `--augment`.
        epoch: The int32 index of the pass over the data.
        streams: The source of randomness.
        crop_size: The side of a random crop.
    """
    if not names and not crop_size:
        return examples

    @cache
    def sample_uniform(stream: int, row_count: int) -> Tensor:
        return streams.sample_uniform(stream, (row_count, examples.images.shape[0]))

    examples = examples._replace(images=ops.cast(examples.images, "float32"))
    if crop_size:
        examples = crop_examples(examples, crop_size, sample_uniform(_get_stream("crop_size"), 2))
    for position, reference in enumerate(filter(is_plugin, names)):

        def create_seed(index: int, position: int = position) -> Tensor:
            return streams.create_seed(_get_stream(f"user/{position}/{index}"))

        examples = apply_user_transform(reference, examples, streams.generator, create_seed)
    for spec in TRANSFORMS:
        if not any(name in names for name in spec.names):
            continue
        count, offset = spec.random_value_count, spec.shared_stream_offset
        if offset is not None:
            values = sample_uniform(_SHARED_STREAM, SHARED_STREAM_ROW_COUNT)[offset:][:count]
        else:
            values = sample_uniform(_get_stream(spec.names[0]), count) if count else None
        transform: Transform = pkgutil.resolve_name(f"{__package__}.{spec.function}")
        examples = transform(examples, TransformContext(names, values, epoch))
    return examples._replace(images=ops.cast(ops.clip(examples.images + 0.5, 0, 255), "uint8"))


def _get_stream(name: str) -> int:
    return zlib.crc32(name.encode())
