"""Wrote 0.1.0.tar.xz. Run it with a release's own code on PYTHONPATH, from outside the clone:

python write_archive.py OUTPUT.tar.xz
"""

import io
import json
import os
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from image_shards.catalog import open_dataset
from PIL import Image
from pipeline.engines.start import import_tensorflow

from image_shards.convert import convert
from image_shards.errors import UserError
from pipeline.predict import predict
from pipeline.train import train

CLASSES = ("blue", "green", "red")
MODEL_SOURCE = """import keras
from keras import layers


def build_classifier(shape, classes):
    pixels = keras.Input(shape, dtype="uint8")
    x = layers.Conv2D(8, 3, activation="relu")(layers.Rescaling(1 / 255)(pixels))
    x = layers.GlobalAveragePooling2D()(layers.BatchNormalization()(x))
    return keras.Model(pixels, layers.Dense(classes)(x))


def build_segmenter(shape, classes):
    pixels = keras.Input(shape, dtype="uint8")
    return keras.Model(pixels, layers.Conv2D(classes, 1)(layers.Rescaling(1 / 32, -4)(pixels)))
"""
CLASSIFIER = {"model": "released_models:build_classifier", "learning_rate": 0.03}
SEGMENTER = {"model": "released_models:build_segmenter", "learning_rate": 0.1}
# Run name: data, options, and whether it is stopped before its end.
RUNS = {
    "single_label": ("shards/single_label", {"model": "quicknet_tiny"}, False),
    "multi_label": ("shards/multi_label", CLASSIFIER, False),
    "segmentation": ("shards/segmentation", SEGMENTER, False),
    "external": ("external/kaggle", CLASSIFIER, False),
    "folds": ("shards/folds", CLASSIFIER | {"fold": "all"}, False),
    "from_source": ("sources/mixed_sizes", CLASSIFIER, False),
    "unfinished": ("shards/single_label", {"model": "quicknet_tiny"}, True),
    "unfinished_averaged": ("shards/multi_label", CLASSIFIER | {"weight_averaging": 0.9}, True),
    "unfinished_from_source": ("sources/mixed_sizes", CLASSIFIER, True),
    "unfinished_from_mask_source": ("sources/masks", SEGMENTER, True),
}
rng = np.random.default_rng(0)


def create_image(channel_flags, shape=(12, 12)):
    return (rng.integers(0, 80, (*shape, 3)) + 170 * np.asarray(channel_flags)).astype(np.uint8)


def create_class_image(label, shape=(12, 12)):
    return create_image(np.asarray(label)[..., None] == [2, 1, 0], shape)


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_sources():
    rows = ["id,labels"]
    for index in range(60):
        label, flags = index % 3, [(index % 7 + 1) >> bit & 1 for bit in range(3)]
        save_image(f"sources/classes/{CLASSES[label]}/{index}.png", create_class_image(label))
        pixels = create_class_image(label, (16 + index % 2 * 4, 24 + index % 5))
        save_image(f"sources/mixed_sizes/{CLASSES[label]}/{index}.jpg", pixels)
        save_image(f"sources/table/images/{index}.png", create_image(flags[::-1]))
        rows.append(f"{index}.png,{' '.join(np.compress(flags, CLASSES))}")
        mask = rng.permutation(3).repeat(4)[:, None].repeat(16, 1).astype(np.uint8)
        save_image(f"sources/masks/images/{index}.png", create_class_image(mask, (12, 16)))
        save_image(f"sources/masks/masks/{index}.png", mask)
    # A row with no file and a file with no row, as audit findings are part of the fingerprint.
    save_image("sources/table/images/unlisted.png", create_image([0, 0, 0]))
    Path("sources/table/train.csv").write_text("\n".join([*rows, "absent.png,red"]) + "\n")


def write_external_datasets():
    tf = import_tensorflow()
    import tensorflow_datasets as tfds

    Path("external/kaggle").mkdir(parents=True)
    for name in ("train00-30.tfrec", "train01-30.tfrec", "val00-30.tfrec"):
        with tf.io.TFRecordWriter(f"external/kaggle/{name}") as writer:
            for index in range(30):
                Image.fromarray(create_class_image(index % 3, (16, 16))).save(
                    jpeg := io.BytesIO(), "JPEG"
                )
                features = (example := tf.train.Example()).features.feature
                features["image"].bytes_list.value.append(jpeg.getvalue())
                features["id"].bytes_list.value.append(f"{name[:7]}{index}".encode())
                features["class"].int64_list.value.append(index % 3)
                writer.write(example.SerializeToString())

    class Colors(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(12, 12, 3)),
                "label": tfds.features.ClassLabel(names=CLASSES),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for index in range(12):
                yield index, {"image": create_class_image(index % 3), "label": index % 3}

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Colors(data_dir="external/tfds").download_and_prepare(download_config=config)


def train_until_stopped(data, run, options):
    from pipeline.loop import Loop

    advance = Loop._advance

    def advance_and_signal(loop, *arguments):
        if loop.progress.step == 16:
            signal.raise_signal(signal.SIGTERM)
        return advance(loop, *arguments)

    with patch.object(Loop, "_advance", advance_and_signal), suppress(UserError):
        train(data, run, **options)


def write_runs():
    Path("released_models.py").write_text(MODEL_SOURCE)
    for name, (data, options, is_stopped) in RUNS.items():
        run, options = f"runs/{name}", options | {"steps": 32, "batch_size": 16}
        options["precision"] = "float32"
        if is_stopped:
            train_until_stopped(data, run, options)
            continue
        train(data, run, **options)
        predict(run, data, f"predictions/{name}.csv", probabilities=name != "segmentation")


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    os.environ["SHARDLINE_CACHE"] = tempfile.mkdtemp()
    os.chdir(tempfile.mkdtemp())
    write_sources()
    convert("sources/classes", "shards/single_label")
    convert("sources/classes", "shards/folds", folds=2)
    convert("sources/table", "shards/multi_label", encoding="compressed")
    convert("sources/masks", "shards/segmentation")
    write_external_datasets()
    write_runs()
    paths = [
        str(path) for kind in ("sources", "shards", "external") for path in Path(kind).iterdir()
    ]
    index = {
        "fingerprints": {path: open_dataset(path).fingerprint for path in sorted(paths)},
        "data": {name: data for name, (data, _, _) in RUNS.items()},
    }
    Path("index.json").write_text(json.dumps(index, indent=2))
    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(".", filter=lambda member: None if "__pycache__" in member.name else member)
