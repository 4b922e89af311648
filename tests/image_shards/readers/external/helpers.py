"""Writes external TFRecords."""

import numpy as np

from image_shards.formats import example_proto
from image_shards.formats.tfrecord import frame_record


def encode_feature(key, value):
    if isinstance(value, bytes):
        return example_proto.encode_bytes_feature(key, value)
    values = np.ravel(value)
    if values.dtype.kind == "f":
        return example_proto.encode_floats_feature(key, values.astype("<f4").tobytes())
    return example_proto.encode_integers_feature(key, tuple(values.tolist()))


def encode_records(rows):
    """Returns a TFRecord file. Each row maps keys to bytes, numbers or arrays."""
    examples = (example_proto.join_example(*map(encode_feature, row, row.values())) for row in rows)
    return b"".join(map(frame_record, examples))
