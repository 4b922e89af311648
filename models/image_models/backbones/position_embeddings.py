"""Adapts a transformer to another image size."""

import math

import numpy as np


def round_size(size: tuple[int, int], multiple: int) -> tuple[int, int]:
    """Returns the nearest height and width that are positive multiples of `multiple`."""
    height, width = (max(1, round(side / multiple)) * multiple for side in size)
    return height, width


def interpolate_position_embeddings(
    embeddings: np.ndarray,
    grid: tuple[int, int],
    antialias: bool = False,
    old_grid: tuple[int, int] | None = None,
) -> np.ndarray:
    """Resamples position embeddings bicubically, with the same result as PyTorch.

    Args:
        embeddings: `(tokens, width)`: any leading tokens, then the patches in row-major order.
        grid: The new numbers of rows and columns.
        antialias: Whether to low-pass filter when downsampling.
        old_grid: The rows and columns in `embeddings`; by default the largest square that fits.

    Returns:
        float32 `(leading tokens + rows * columns, width)`.
    """
    old_grid = old_grid or (math.isqrt(len(embeddings)),) * 2
    leading, patches = np.split(embeddings, [len(embeddings) - math.prod(old_grid)])
    rows, columns = (
        _create_resampling_matrix(old_grid[axis], grid[axis], antialias) for axis in (0, 1)
    )
    patches = np.einsum(
        "yi,xj,ijd->yxd", rows, columns, patches.reshape(*old_grid, -1), optimize=True
    )
    return np.concatenate([leading, patches.reshape(math.prod(grid), -1)], dtype=np.float32)


def _create_resampling_matrix(old_length: int, new_length: int, antialias: bool) -> np.ndarray:
    """PyTorch uses Pillow's cubic kernel with antialiasing, and OpenCV's without."""
    identity, size = np.eye(old_length, dtype=np.float32), (old_length, new_length)
    if antialias:
        from PIL import Image

        return np.asarray(Image.fromarray(identity).resize(size, Image.Resampling.BICUBIC))
    import cv2

    return np.asarray(cv2.resize(identity, size, interpolation=cv2.INTER_CUBIC))
