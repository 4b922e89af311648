"""Reads and writes the TFRecord format without importing TensorFlow, which takes seconds."""

import struct
from collections.abc import Generator
from functools import lru_cache

import google_crc32c

from image_shards import storage
from image_shards.errors import DamagedShardError, UserError

HEADER_BYTES, FRAME_BYTES = 12, 16
_UINT32 = struct.Struct("<I")


def frame_record(record: bytes) -> bytes:
    """Returns `record` with the length header and checksums of a TFRecord file."""
    return b"".join((_encode_header(len(record)), record, _compute_masked_crc(record)))


def read_records(path: str, display_path: str | None = None) -> Generator[bytes, None, None]:
    """Yields each record of a TFRecord file, after verifying its checksums.

    Args:
        path: A local path or a gs:// URI.
        display_path: The path to show in errors, if `path` is a local copy.

    Raises:
        DamagedShardError: A record is truncated or fails its checksum.
        UserError: The file is compressed with gzip.
    """
    display_path = display_path or path
    with storage.open_read(path) as stream:
        record_number = 0
        while header := stream.read(HEADER_BYTES):
            record_number += 1
            size = int.from_bytes(header[:8], "little")
            if header != _encode_header(size):
                if record_number == 1 and header.startswith(b"\x1f\x8b"):
                    raise UserError(f"{display_path} is compressed with gzip. Decompress it first.")
                raise DamagedShardError(
                    display_path, f"record {record_number} has an invalid header"
                )
            record, checksum = stream.read(size), stream.read(4)
            if checksum != _compute_masked_crc(record):
                reason = "fails its checksum" if len(checksum) == 4 else "is truncated"
                raise DamagedShardError(display_path, f"record {record_number} {reason}")
            yield record


def _compute_masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _UINT32.pack((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@lru_cache(4096)
def _encode_header(size: int) -> bytes:
    length = size.to_bytes(8, "little")
    return length + _compute_masked_crc(length)
