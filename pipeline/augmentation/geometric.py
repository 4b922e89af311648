"""Transforms that move pixels, and masks with them."""

import math

from keras import ops

from pipeline.augmentation.base import Examples, TransformContext
from pipeline.types import Tensor

MAX_SHIFT_FRACTION = 1 / 16
ZOOM_RANGE = (0.6, 1.1)  # The fraction of each side that a scaled crop shows.
MIN_CROP_AREA = 0.25
MAX_CROP_ASPECT_RATIO = 4 / 3


def flip_horizontally(examples: Examples, context: TransformContext) -> Examples:
    """Flips each image in every other epoch, which beats random flips (arXiv 2404.00498)."""
    # The image's own pixels select the epoch, so the batch needs no example indices.
    checksum = ops.sum(ops.cast(examples.images[:, ::4], "int32"), axis=(1, 2, 3))
    return _flip_examples(examples, (checksum + context.epoch) % 2 == 1, axis=2)


def flip_vertically(examples: Examples, context: TransformContext) -> Examples:
    return _flip_examples(examples, context.random_values[0] < 0.5, axis=1)


def _flip_examples(examples: Examples, is_flipped: Tensor, axis: int) -> Examples:
    images, labels, is_flipped = examples.images, examples.labels, is_flipped[:, None, None]
    if examples.has_masks:
        labels = ops.where(is_flipped, ops.flip(labels, axis), labels)
    images = ops.where(is_flipped[..., None], ops.flip(images, axis), images)
    return examples._replace(images=images, labels=labels)


def crop_and_resize(examples: Examples, context: TransformContext) -> Examples:
    """Enlarges a box of random area, aspect ratio and position to the whole image."""
    values = context.random_values[..., None]
    side = ops.sqrt(MIN_CROP_AREA + (1 - MIN_CROP_AREA) * values[0])
    stretch = ops.exp((values[1] - 0.5) * math.log(MAX_CROP_ASPECT_RATIO))

    def compute_coordinates(size: int, fraction: Tensor, position: Tensor) -> Tensor:
        fraction = ops.minimum(fraction, 1.0)
        centers = (ops.arange(size, dtype="float32") + 0.5) * fraction
        return ops.clip(centers + position * (1 - fraction) * size - 0.5, 0, size - 1)

    height, width = examples.images.shape[1:3]
    return _resample_examples(
        examples,
        compute_coordinates(height, side / stretch, values[2]),
        compute_coordinates(width, side * stretch, values[3]),
    )


def crop_examples(examples: Examples, crop_size: int, random_values: Tensor) -> Examples:
    """Takes a random square, without scaling. `random_values` is 2 x batch."""
    coordinates = []
    for axis, size in enumerate(examples.images.shape[1:3]):
        side = min(crop_size, size)
        start = ops.floor(random_values[axis][:, None] * (size - side + 1))
        coordinates.append(ops.minimum(start, size - side) + ops.arange(side, dtype="float32"))
    return _resample_examples(examples, *coordinates)


def shift_and_scale(examples: Examples, context: TransformContext) -> Examples:
    height, width = examples.images.shape[1:3]
    values, has_shift = context.random_values[..., None], "shift" in context.names
    zoom: Tensor = 1.0
    if "scale" in context.names:
        zoom = ZOOM_RANGE[0] + values[2] * (ZOOM_RANGE[1] - ZOOM_RANGE[0])
    return _resample_examples(
        examples,
        _compute_source_coordinates(height, zoom, values[0], has_shift),
        _compute_source_coordinates(width, zoom, values[1], has_shift),
    )


def _resample_examples(
    examples: Examples, y_coordinates: Tensor, x_coordinates: Tensor
) -> Examples:
    """Samples images bilinearly, and masks by nearest neighbor.

    Args:
        examples: The batch.
        y_coordinates: The source row of each output row, float32, batch x height.
        x_coordinates: The source column of each output column, float32, batch x width.
    """
    labels = examples.labels
    if examples.has_masks:
        masks = ops.cast(labels, "float32")[..., None]
        masks = _resample(masks, ops.round(y_coordinates), ops.round(x_coordinates))
        labels = ops.cast(masks[..., 0], "int32")
    images = _resample(examples.images, y_coordinates, x_coordinates)
    return examples._replace(images=images, labels=labels)


def _compute_source_coordinates(size: int, zoom: Tensor, value: Tensor, has_shift: bool) -> Tensor:
    """The source of each output pixel along one axis, reflected at the edges."""
    center = (size - 1) / 2
    max_shift = (max(1, round(size * MAX_SHIFT_FRACTION)) + 0.499) * has_shift
    # Whole pixels, so that a shift without scaling does not blur.
    offset = ops.round((2 * value - 1) * (ops.abs(1 - zoom) * size / 2 + max_shift))
    coordinates = center + (ops.arange(size, dtype="float32") - center) * zoom + offset
    return ops.clip((size - 1) - ops.abs((size - 1) - ops.abs(coordinates)), 0, size - 1)


def _resample(images: Tensor, y_coordinates: Tensor, x_coordinates: Tensor) -> Tensor:
    """One batched matrix product for each axis, since a gather is slow on a TPU."""

    def compute_weights(coordinates: Tensor, size: int) -> Tensor:
        indices = ops.arange(size, dtype="float32")
        return ops.relu(1 - ops.abs(coordinates[..., None] - indices))

    images = ops.einsum("bij,bjkl->bikl", compute_weights(y_coordinates, images.shape[1]), images)
    images = ops.einsum("bij,bkjl->bikl", compute_weights(x_coordinates, images.shape[2]), images)
    return ops.transpose(images, (0, 2, 1, 3))
