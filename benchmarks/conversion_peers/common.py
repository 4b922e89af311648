"""The peers' command-line arguments, and their shared OpenCV and `tf.train.Example` code."""

import glob
import os
import random
import sys
from typing import Any

SOURCE, OUTPUT, SIZE, IS_RAW = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] == "raw"
SHARD_COUNT, JPEG_QUALITY = 16, 95
CLASSES = sorted(os.listdir(SOURCE))


def list_shuffled_files() -> list[str]:
    files = sorted(glob.glob("*/*", root_dir=SOURCE))
    random.Random(0).shuffle(files)
    return files


def get_label(name: str) -> int:
    return CLASSES.index(name.partition("/")[0])


def read_with_opencv(name: str) -> Any:
    """Returns the center-cropped, resized image as RGB pixels or as JPEG bytes."""
    import cv2

    pixels: Any = cv2.imread(
        f"{SOURCE}/{name}", cv2.IMREAD_COLOR_RGB if IS_RAW else cv2.IMREAD_COLOR
    )
    height, width = pixels.shape[:2]
    if (height, width) != (SIZE, SIZE):
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        square = pixels[top : top + side, left : left + side]
        pixels = cv2.resize(square, (SIZE, SIZE), interpolation=cv2.INTER_AREA)
    if IS_RAW:
        return pixels
    return cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def serialize_example(tf: Any, name: str, image: bytes) -> Any:
    example = tf.train.Example()
    features = example.features.feature
    features["image"].bytes_list.value.append(image)
    features["id"].bytes_list.value.append(name.encode())
    features["label"].int64_list.value.append(get_label(name))
    return example.SerializeToString()
