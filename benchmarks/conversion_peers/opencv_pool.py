"""A process pool in which each worker decodes with OpenCV and writes its own shards."""

import multiprocessing
import os

import cv2
import tensorflow as tf

from benchmarks.conversion_peers import common

FILES = common.list_shuffled_files()


def write_shard(index: int) -> None:
    with tf.io.TFRecordWriter(f"{common.OUTPUT}/{index}.tfrecord") as writer:
        for name in FILES[index :: common.SHARD_COUNT]:
            image = common.read_with_opencv(name)
            writer.write(
                common.serialize_example(tf, name, image.tobytes() if common.IS_RAW else image)
            )


os.makedirs(common.OUTPUT)
cv2.setNumThreads(0)
with multiprocessing.get_context("fork").Pool() as pool:
    pool.map(write_shard, range(common.SHARD_COUNT), chunksize=1)
