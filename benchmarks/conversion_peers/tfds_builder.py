"""A TFDS builder tuned for speed: OpenCV decodes, and TFDS has nothing to encode."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from benchmarks.conversion_peers import common


class Peer(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def create_image_feature(self, shape: tuple[int, int, int]) -> Any:
        if common.IS_RAW:
            return tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")
        return tfds.features.Image(shape=shape, encoding_format="jpeg")

    def read_image(self, name: str) -> Any:
        image = common.read_with_opencv(name)
        return image if common.IS_RAW else io.BytesIO(image)

    def _info(self) -> Any:
        features = {
            "id": tfds.features.Text(),
            "image": self.create_image_feature((common.SIZE, common.SIZE, 3)),
            "label": tfds.features.ClassLabel(names=common.CLASSES),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name in common.list_shuffled_files():
            yield (
                name,
                {"id": name, "image": self.read_image(name), "label": common.get_label(name)},
            )


def prepare_dataset(builder: type[Peer]) -> None:
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    builder(data_dir=common.OUTPUT).download_and_prepare(download_config=offline)


if __name__ == "__main__":
    prepare_dataset(Peer)
