"""Reads records by offset, verifies them, and decodes them into rows of a batch."""

import os
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from image_shards.dataset import VOID, ImageSpec, RecordLayout, Shard
from image_shards.errors import DamagedShardError, ImageDecodeError
from image_shards.imaging.decode import convert_channels, decode_into, load_image
from image_shards.imaging.resize import resize_to_spec
from image_shards.readers.record_index import compute_checksums


class DecodeTask(NamedTuple):
    """The images, or the masks, of several records. It can be pickled for a worker process."""

    files: dict[int, tuple[Shard, str]]  # By shard index: the shard, and the path of a local copy.
    shard_indices: np.ndarray
    spans: np.ndarray  # Shape (records, 3): OFFSET, LENGTH and CHECKSUM.
    is_mask: bool
    stored_spec: ImageSpec
    output_spec: ImageSpec


def decode_records(task: DecodeTask, output: np.ndarray) -> None:
    """Fills uint8 `output`, of shape (records, height, width, channels); for masks, 3 axes.

    Raises:
        DamagedShardError: A payload is truncated, has changed since indexing, or does not decode.
    """
    with ExitStack() as stack:
        descriptors = {
            index: stack.enter_context(open(path, "rb", buffering=0)).fileno()
            for index, (_, path) in task.files.items()
        }
        records = zip(output, task.shard_indices.tolist(), task.spans.tolist(), strict=True)
        for row, shard_index, (offset, length, checksum) in records:
            shard = task.files[shard_index][0]
            data = os.pread(descriptors[shard_index], length, offset)
            try:
                if len(data) < length:
                    raise ImageDecodeError("the file is truncated")
                if compute_checksums(np.frombuffer(data, np.uint8)[None])[0] != checksum:
                    raise ImageDecodeError("it fails its checksum")
                decode = decode_mask_payload if task.is_mask else decode_image_payload
                decode(data, shard.layout, task.stored_spec, task.output_spec, row)
            except ImageDecodeError as error:
                reason = f"the image at byte {offset:,} is unreadable: {error}"
                raise DamagedShardError(shard.path, reason) from None


def decode_image_payload(
    data: bytes,
    layout: RecordLayout,
    stored_spec: ImageSpec,
    output_spec: ImageSpec,
    output: np.ndarray,
) -> None:
    """Fills uint8 `output`, of shape (height, width, channels)."""
    if layout.image_encoding == "raw":
        pixels = _reshape_raw(data, stored_spec, stored_spec.channels)
        output[:] = convert_channels(resize_to_spec(pixels, output_spec), output_spec.channels)
    else:
        decode_into(data, output_spec, output)


def decode_mask_payload(
    data: bytes,
    layout: RecordLayout,
    stored_spec: ImageSpec,
    output_spec: ImageSpec,
    output: np.ndarray,
) -> None:
    """Fills uint8 `output`, of shape (height, width)."""
    is_raw = layout.mask_encoding == "raw"
    mask = _reshape_raw(data, stored_spec, 1) if is_raw else load_image(data).pixels
    output[:] = resize_to_spec(mask, output_spec, nearest=True, fill=VOID)


def _reshape_raw(data: bytes, spec: ImageSpec, channels: int) -> np.ndarray:
    if len(data) != (expected := spec.height * spec.width * channels):
        raise ImageDecodeError(f"it has {len(data):,} bytes of pixels, expected {expected:,}")
    pixels = np.frombuffer(data, np.uint8).reshape(spec.height, spec.width, channels)
    return pixels[..., 0] if channels == 1 else pixels
