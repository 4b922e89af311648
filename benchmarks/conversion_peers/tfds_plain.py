"""A TFDS builder with the stock `Image` feature, whose images Pillow decodes."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image, ImageOps

from benchmarks.conversion_peers import common
from benchmarks.conversion_peers.tfds_builder import Peer, prepare_dataset


class PlainPeer(Peer):
    def create_image_feature(self, shape: tuple[int, int, int]) -> Any:
        return tfds.features.Image(shape=shape, encoding_format="png" if common.IS_RAW else "jpeg")

    def read_image(self, name: str) -> Any:
        image = Image.open(f"{common.SOURCE}/{name}").convert("RGB")
        return np.asarray(ImageOps.fit(image, (common.SIZE, common.SIZE)))


if __name__ == "__main__":
    prepare_dataset(PlainPeer)
