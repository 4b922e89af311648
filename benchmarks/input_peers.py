"""Baseline readers of shuffled, repeated batches, each written idiomatically for its library."""

from functools import partial
from typing import Any

import cv2
import numpy as np

from image_shards.formats.example_proto import parse_example
from image_shards.formats.tfrecord import read_records
from image_shards.utils.platform import get_core_count


def open_tfds_builder(directory: str) -> Any:
    """Opens `directory` with stock TFDS. Auto-caching is disabled so that it reads the files."""
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(directory)
    builder.as_dataset = partial(
        builder.as_dataset, read_config=tfds.ReadConfig(try_autocache=False)
    )
    return builder


def load_tfds_batches(
    directory: str,
    batch_size: int,
    image_size: int | None = None,
    cache: bool = False,
    antialias: bool = False,
) -> Any:
    import tensorflow as tf

    records = open_tfds_builder(directory).as_dataset(split="train", shuffle_files=True)

    def select_pair(example: dict[str, Any]) -> tuple[Any, Any]:
        image = example["image"]
        if image_size not in (None, image.shape[0]):
            image = tf.image.resize(image, (image_size, image_size), antialias=antialias)
            image = tf.cast(image, tf.uint8)
        return image, example["label"]

    pairs = records.map(select_pair, tf.data.AUTOTUNE)
    pairs = pairs.cache() if cache else pairs
    return pairs.shuffle(2048).repeat().batch(batch_size, True).prefetch(tf.data.AUTOTUNE)


def load_keras_batches(source: str, batch_size: int, image_size: int) -> Any:
    import keras

    return keras.utils.image_dataset_from_directory(
        source, batch_size=batch_size, image_size=(image_size, image_size), verbose=False
    ).repeat()


def load_grain_batches(shards: list[str], array_record_path: str, batch_size: int) -> Any:
    """Grain needs random access, so the records are first copied into an ArrayRecord file."""
    import grain
    from absl import flags
    from array_record.python.array_record_module import ArrayRecordWriter

    flags.FLAGS.mark_as_parsed()
    writer = ArrayRecordWriter(array_record_path, "group_size:1,uncompressed")
    for shard in shards:
        for record in read_records(shard):
            writer.write(record)
    writer.close()
    records = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(array_record_path))
    examples = records.shuffle(seed=0).repeat().map(_decode_record)
    # Threads only contend for the GIL; one process per core is faster.
    batches = examples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(batch_size)
    return batches.mp_prefetch(
        grain.MultiprocessingOptions(get_core_count(), per_worker_buffer_size=2)
    )


def _decode_record(record: bytes) -> tuple[Any, int]:
    features = parse_example(record)
    data = np.frombuffer(features["image"][0], np.uint8)
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB), features["label"][0]
