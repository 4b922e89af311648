"""Turns arrays of pixels and of labels into examples, for the readers of array formats."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from image_shards.errors import UserError
from image_shards.imaging.encode import encode_portable_map
from image_shards.imaging.intensity import encode_float_map
from image_shards.imaging.pillow_io import MAX_PIXELS
from image_shards.sources.base import Annotation, Example, Source
from image_shards.sources.file_listing import Workspace
from image_shards.storage.byte_ranges import ByteRange
from image_shards.utils.split_names import infer_split
from image_shards.utils.text import normalize_class_name, sort_naturally

_BATCH_BYTES = 2**22


def read_array_batches(
    stream: IO[bytes], shape: tuple[int, ...], dtype: Any
) -> Iterator[NDArray[Any]]:
    """Yields a row-major array of `shape` from `stream`, a few megabytes at a time.

    Raises:
        ValueError: `shape` is implausible.
        EOFError: The stream is too short.
    """
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    if not 0 < row_bytes <= 3 * MAX_PIXELS:
        raise ValueError(f"its header gives the shape {shape}")
    batch_size = max(1, _BATCH_BYTES // row_bytes)
    for start in range(0, shape[0], batch_size):
        row_count = min(batch_size, shape[0] - start)
        if len(data := stream.read(row_count * row_bytes)) < row_count * row_bytes:
            raise EOFError(f"it ends before row {start + row_count:,} of {shape[0]:,}")
        yield np.frombuffer(data, dtype).reshape(row_count, *shape[1:])


def infer_image_shape(batch: NDArray[Any]) -> tuple[int, ...]:
    """Returns the shape of one image of `batch`. A flat row is a square, interleaved or planar."""
    size = batch.shape[1]
    channel_count = 1 if math.isqrt(size) ** 2 == size else 3
    side = math.isqrt(size // channel_count)
    if batch.ndim > 2 or side * side * channel_count != size:
        return batch.shape[1:]
    if channel_count == 3:  # Vertical neighbors are similar, and `side` or `3 * side` values apart.
        rows = batch[:256].astype(np.float32)
        planar_error, interleaved_error = (
            np.abs(rows[:, stride:] - rows[:, :-stride]).mean() for stride in (side, 3 * side)
        )
        if planar_error < 0.9 * interleaved_error:
            return 3, side, side
    return side, side, channel_count


def spool_pixels(
    batch: NDArray[Any], name: str, workspace: Workspace, white_level: int = 255
) -> list[ByteRange]:
    """Stores each image of `batch` in the workspace, in an uncompressed image format.

    Args:
        batch: Shape (N, H, W), (N, H, W, C) or (N, C, H, W), where C is 1 or 3.
        name: Names the array in errors.
        workspace: Receives the images.
        white_level: For a dtype other than uint8, the value of white if no intensity range is set.

    Returns:
        The location of each image.

    Raises:
        UserError: `batch` has another shape.
    """
    shape = batch.shape[1:]
    if len(shape) == 2:
        batch = batch[..., None]
    elif len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
        batch = np.ascontiguousarray(batch.transpose(0, 2, 3, 1))
    if batch.ndim != 4 or batch.shape[3] not in (1, 3):
        problem = f"{min(shape)} bands" if len(shape) == 3 else "no height and width"
        raise UserError(
            f"{name} has images of shape {shape}, with {problem}. Expected gray or RGB images: "
            "(height, width), or with 1 or 3 channels first or last."
        )
    if batch.dtype != np.uint8:
        return [workspace.spool(encode_float_map(values, white_level)) for values in batch]
    return [workspace.spool(encode_portable_map(pixels)) for pixels in batch]


def choose_white_level(batches: Iterable[NDArray[Any]], name: str, choices: tuple[int, ...]) -> int:
    """Returns the first of the ascending `choices` that no value in `batches` exceeds.

    Raises:
        UserError: A value is negative or above all choices. `name` names the array.
    """
    extremes = np.array([(batch.min(), batch.max()) for batch in batches])
    low, high = extremes.min(), extremes.max()
    if not 0 <= low <= high <= choices[-1]:
        raise UserError(
            f"The pixels of {name} range from {low} to {high}. Expected numbers from 0 to 255."
        )
    return next(white_level for white_level in choices if high <= white_level)


def append_examples(
    source: Source, name: str, images: list[ByteRange], targets: Sequence[Annotation] | None
) -> None:
    """Appends one example for each image to `source`, with the id `name/ROW`, counted from 1.

    The split is inferred from `name`; otherwise it is train if there are `targets`, else test.

    Raises:
        UserError: `images` and `targets` differ in length.
    """
    if targets is not None and len(targets) != len(images):
        raise UserError(f"{name} has {len(images):,} images but {len(targets):,} labels.")
    split = infer_split(name) or ("train" if targets else "test")
    rows = enumerate(zip(images, targets or [None] * len(images), strict=True), 1)
    source.examples += [Example(f"{name}/{n}", split, image, target) for n, (image, target) in rows]


def append_labeled_examples(
    source: Source,
    name: str,
    images: list[ByteRange],
    labels: Sequence[Any] | None,
    class_names: list[str],
) -> None:
    """Calls `append_examples` with `labels`, which are indices into `class_names`, or names.

    The label -1 means unknown. `finalize_classes` completes the classes of `source`.

    Raises:
        UserError: `class_names` has duplicates.
    """
    if duplicates := [text for text, count in Counter(class_names).items() if count > 1]:
        raise UserError(f"{name} has several classes named {duplicates[0]!r}. Rename one.")
    source.classes = tuple(class_names) or source.classes
    names: dict[Any, str | None] = {-1: None, **dict(enumerate(class_names))}
    names |= {label: normalize_class_name(str(label)) for label in set(labels or ()) - names.keys()}
    append_examples(source, name, images, None if labels is None else [names[n] for n in labels])


def finalize_classes(source: Source) -> None:
    """Appends the labels that occur in the examples of `source` to its declared classes."""
    labels = {example.target for example in source.examples if isinstance(example.target, str)}
    source.classes += sort_naturally(labels - set(source.classes))
