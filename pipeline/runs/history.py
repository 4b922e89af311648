"""Writes the metrics of each epoch to history.csv and as TensorBoard events."""

import struct
import time

from image_shards import storage
from image_shards.formats.example_proto import encode_field_header, encode_varint
from image_shards.formats.tfrecord import frame_record
from pipeline.types import EpochRecord
from pipeline.utils.csv_writer import open_csv_writer

HISTORY_FILE = "history.csv"
TENSORBOARD_DIRECTORY = "tensorboard"
# Protocol buffer tags in TensorBoard's Event and Summary.Value.
_WALL_TIME, _STEP, _SIMPLE_VALUE = 0x09, 0x10, 0x15


def write_history(run: str, history: list[EpochRecord], written_count: int) -> None:
    """Writes the whole table, and the events of all but the first `written_count` epochs."""
    with open_csv_writer(storage.join(run, HISTORY_FILE)) as write_row:
        write_row(names := history[0])  # A resumed run keeps the columns that it began with.
        for epoch in history:
            write_row([epoch.get(name) for name in names])
    for epoch in history[written_count:]:
        _write_events(run, epoch)


def _write_events(run: str, epoch: EpochRecord) -> None:
    """One file for each epoch: GCS cannot append, and a resumed run must not log twice."""
    summary = b"".join(
        _encode_field(1, _encode_field(1, name.encode()) + struct.pack("<Bf", _SIMPLE_VALUE, value))
        for name, value in epoch.items()
        if name not in ("epoch", "step") and value is not None
    )
    event = struct.pack("<BdB", _WALL_TIME, time.time(), _STEP) + encode_varint(epoch["step"])
    path = storage.join(run, TENSORBOARD_DIRECTORY, f"events.out.tfevents.{epoch['epoch']:07d}")
    storage.write_bytes(path, frame_record(event + _encode_field(5, summary)))


def _encode_field(number: int, content: bytes) -> bytes:
    return encode_field_header(number, len(content)) + content
