import numpy as np
from PIL import Image


def create_images(directory, count, side):
    """Writes deterministic noise images in the classes `dark` and `light`."""
    random = np.random.default_rng(0)
    for index in range(count):
        label, minimum = ("light", 128) if index % 2 else ("dark", 0)
        (directory / label).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(minimum, minimum + 128, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(directory / label / f"{index}.png", compress_level=0)
    return directory
