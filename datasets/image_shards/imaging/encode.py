"""Encodes pixels as image files."""

import cv2
import numpy as np
import simplejpeg

from image_shards.dataset import Pixels

JPEG_QUALITY = 95


def encode_png(pixels: Pixels) -> bytes:
    """Encodes uint8 pixels of shape (height, width), or (height, width, 1 or 3) in RGB order."""
    return cv2.imencode(".png", pixels[..., ::-1] if pixels.ndim == 3 else pixels)[1].tobytes()


def encode_jpeg(pixels: Pixels) -> bytes:
    """Encodes uint8 pixels of shape (height, width, 1 or 3) in RGB order."""
    color_space, subsampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
    pixels = np.ascontiguousarray(pixels)
    return bytes(simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, color_space, subsampling))


def encode_portable_map(pixels: Pixels) -> bytes:
    """Encodes shape (height, width, 1 or 3) as a PGM or PPM file, which decodes without a copy."""
    height, width, channels = pixels.shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height) + pixels.tobytes()
