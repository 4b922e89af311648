"""Inline images, and heat maps drawn over them."""

import base64
import io

import numpy as np

MAX_IMAGE_SIDE = 320
MAX_PNG_SIDE = 64  # Smaller images are shown enlarged, where JPEG's artifacts would be visible.
_HEAT_COLORS = np.array([(20, 20, 90), (220, 40, 40), (255, 240, 60)])  # Lowest to highest.


def shrink_image(pixels: np.ndarray) -> np.ndarray:
    """Limits the sides of a uint8 image, height x width x (1 or 3), or of a 2-dimensional mask."""
    from PIL import Image

    is_mask = pixels.ndim == 2
    image = Image.fromarray(pixels if is_mask or pixels.shape[-1] > 1 else pixels[..., 0])
    resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BICUBIC
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), resampling, reducing_gap=None)
    return np.asarray(image).reshape(image.height, image.width, *pixels.shape[2:])


def render_image(pixels: np.ndarray) -> str:
    """An `img` element that embeds uint8 `pixels`, height x width x (1 or 3)."""
    from PIL import Image

    pixels = shrink_image(pixels)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image_format = "png" if max(image.size) <= MAX_PNG_SIDE else "jpeg"
    image.save(data := io.BytesIO(), image_format, quality=90, subsampling=0)
    content = base64.b64encode(data.getvalue()).decode()
    return f"<img alt='' class={image_format} src='data:image/{image_format};base64,{content}'>"


def overlay_heat_map(pixels: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Blends the positive part of a 2-dimensional map of any size into the gray image."""
    from PIL import Image

    pixels, heat_map = shrink_image(pixels), np.maximum(np.nan_to_num(heat_map), 0)
    normalized = Image.fromarray((heat_map / (heat_map.max() or 1)).astype(np.float32))
    heat = np.asarray(normalized.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR))
    stops = np.linspace(0, 1, len(_HEAT_COLORS))
    colors = np.stack([np.interp(heat, stops, channel) for channel in _HEAT_COLORS.T], axis=-1)
    return np.asarray((pixels.mean(axis=-1, keepdims=True) + colors) / 2, np.uint8)
