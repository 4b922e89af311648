"""The color of each class, and masks blended over their images."""

import colorsys

import numpy as np

from image_shards.dataset import VOID, Pixels

# Golden-angle steps keep consecutive hues apart; alternating brightness separates the nearest ones.
_COLORS = [colorsys.hsv_to_rgb(i * 0.382 % 1, 0.85, 1 - 0.3 * (i % 2)) for i in range(VOID)]
PALETTE: Pixels = (np.array([*_COLORS, (0, 0, 0)]) * 255).astype(np.uint8)  # Shape (256, 3).


def overlay_mask(pixels: Pixels, mask: Pixels) -> Pixels:
    """Blends each class's color into an image. Void pixels are darkened.

    Args:
        pixels: uint8, shape (height, width, 1 or 3).
        mask: uint8 class indices, shape (height, width).

    Returns:
        uint8 RGB pixels of shape (height, width, 3).
    """
    blended: Pixels = pixels // 2 + PALETTE[mask] // 2
    return blended
