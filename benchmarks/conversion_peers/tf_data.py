"""Parallel `tf.data` decoding into a `TFRecordWriter`, as in the Kaggle and Keras tutorials."""

import os
from typing import Any

import tensorflow as tf

from benchmarks.autotuning import disable_autotuning
from benchmarks.conversion_peers import common


def load_image(name: Any) -> Any:
    data = tf.io.read_file(common.SOURCE + "/" + name)
    image = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")  # Also reads PNG.
    height, width = tf.shape(image)[0], tf.shape(image)[1]
    if height != common.SIZE or width != common.SIZE:
        side = tf.minimum(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        square = image[top : top + side, left : left + side]
        resized = tf.image.resize(square, (common.SIZE, common.SIZE), antialias=True)
        image = tf.saturate_cast(tf.round(resized), tf.uint8)
    return name, image if common.IS_RAW else tf.io.encode_jpeg(image, quality=common.JPEG_QUALITY)


os.makedirs(common.OUTPUT)
writers = [tf.io.TFRecordWriter(f"{common.OUTPUT}/{n}.tfrecord") for n in range(common.SHARD_COUNT)]
files = tf.data.Dataset.from_tensor_slices(common.list_shuffled_files())
batches = disable_autotuning(
    files.map(load_image, num_parallel_calls=tf.data.AUTOTUNE).batch(64).prefetch(2)
)
for index, (names, images) in enumerate(batches.as_numpy_iterator()):
    for name, image in zip(names, images, strict=True):
        record = common.serialize_example(
            tf, name.decode(), image.tobytes() if common.IS_RAW else image
        )
        writers[index % common.SHARD_COUNT].write(record)
for writer in writers:
    writer.close()
