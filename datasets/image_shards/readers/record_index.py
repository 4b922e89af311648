"""The index of a shard: the offsets of each record's image and mask, and its label and id."""

import hashlib
import json
import os
import zipfile
from contextlib import suppress
from typing import NamedTuple

import google_crc32c
import numpy as np

from image_shards import storage
from image_shards.dataset import SOURCE_SIZE_KEY, Shard
from image_shards.errors import DamagedShardError
from image_shards.formats.example_proto import parse_example
from image_shards.formats.targets import TargetCodec
from image_shards.formats.tfrecord import FRAME_BYTES, HEADER_BYTES, read_records

INDEX_VERSION = 3
OFFSET, LENGTH, CHECKSUM = range(3)
_CHECKSUM_BATCH_BYTES = 2**16


class RecordIndex(NamedTuple):
    """The columns of one shard.

    Attributes:
        spans: int64, shape (records, payloads, 3), with OFFSET, LENGTH and CHECKSUM on the last
            axis. The payloads are the image and, if there is one, the mask.
        labels: The result of `TargetCodec.decode_labels`.
        ids_json: uint8 JSON text. It is decoded on demand, since training does not use ids.
        image_hashes: int64, shape (records,). Unlike CHECKSUM, it depends on the order of bytes.
        source_sizes: int32, shape (records, 2): each image's height and width before conversion,
            or zeros where the record does not store them. Segmentation records do, except those
            written by version 0.1.0.
    """

    spans: np.ndarray
    labels: np.ndarray
    ids_json: np.ndarray
    image_hashes: np.ndarray
    source_sizes: np.ndarray

    def decode_ids(self) -> list[str]:
        """Returns each record's id, or the empty string if it has none."""
        return list(json.loads(self.ids_json.tobytes()))


def compute_checksums(payloads: np.ndarray) -> np.ndarray:
    """Sums each row of a uint8 matrix as 64-bit words.

    A record's CRC32C is verified when it is indexed. This sum detects damage after that, on every
    read: unlike the CRC it takes one call for a batch, at memory speed and without the GIL.
    """
    aligned_length = payloads.shape[1] // 8 * 8
    sums: np.ndarray = payloads[:, :aligned_length].view(np.int64).sum(axis=1)
    if aligned_length < payloads.shape[1]:
        sums += payloads[:, aligned_length:].sum(axis=1, dtype=np.int64)
    return sums


def load_index(shard: Shard, local_path: str, codec: TargetCodec, use_cache: bool) -> RecordIndex:
    """Returns the cached index of `shard`, or reads its copy at `local_path` to build one.

    Raises:
        DamagedShardError: A record fails its checksum or has an invalid label, or the record count
            differs from the metadata.
    """
    if not use_cache:
        return _build_index(shard, local_path, codec)
    stat = os.stat(local_path)
    # Archives and `cp -p` restore mtime, but nothing restores ctime.
    version = (os.path.realpath(local_path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    key = repr((INDEX_VERSION, version, shard.example_count, shard.layout, codec))
    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    cache_path = str(storage.get_cache_directory() / "indexes" / f"{name}.npz")
    cache_errors = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with suppress(*cache_errors), np.load(cache_path) as arrays:
        return RecordIndex(*(arrays[field] for field in RecordIndex._fields))
    index = _build_index(shard, local_path, codec)
    with suppress(OSError), storage.write_atomically(cache_path, sync=False) as temporary_path:
        np.savez(temporary_path, **index._asdict())
    return index


def _build_index(shard: Shard, local_path: str, codec: TargetCodec) -> RecordIndex:
    layout = shard.layout
    payload_keys = [layout.image_key, *filter(None, [layout.mask_key])]
    extents, label_rows, ids, image_crcs = [], [], [], []
    source_sizes = np.zeros((shard.example_count, 2), np.int32)
    checksums = _ChecksumCollector()
    position = HEADER_BYTES
    for number, record in enumerate(read_records(local_path, shard.path), 1):
        try:
            features = parse_example(record)
            for key in payload_keys:
                payload = features[key][0]
                extents.append((position + _find_payload(record, payload), len(payload)))
                checksums.add_payload(payload)
            image_crcs.append(google_crc32c.value(features[layout.image_key][0]))
            label_rows.append([v for key in layout.label_keys for v in features.get(key, ())])
            if layout.mask_key and SOURCE_SIZE_KEY in features:
                source_sizes[number - 1 : number] = features[SOURCE_SIZE_KEY]
            value = features[layout.id_key][0] if layout.id_key else b""
        except (KeyError, IndexError, TypeError, ValueError) as error:
            reason = f"lacks {error}" if isinstance(error, KeyError) else f"is invalid: {error}"
            raise DamagedShardError(shard.path, f"record {number} {reason}") from None
        ids.append(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
        position += len(record) + FRAME_BYTES
    if len(ids) != shard.example_count:
        reason = f"it has {len(ids):,} records, but the metadata specifies {shard.example_count:,}"
        raise DamagedShardError(shard.path, reason)
    spans = np.column_stack([np.array(extents, np.int64).reshape(-1, 2), checksums.get_values()])
    try:
        labels = codec.decode_labels(label_rows, layout)
    except (TypeError, ValueError) as error:
        raise DamagedShardError(shard.path, str(error)) from None
    return RecordIndex(
        spans.reshape(len(ids), len(payload_keys), 3),
        labels,
        np.frombuffer(json.dumps(ids).encode(), np.uint8),
        spans[:: len(payload_keys), CHECKSUM] ^ np.array(image_crcs, np.int64),
        source_sizes,
    )


def _find_payload(record: bytes, payload: bytes) -> int:
    """Returns the offset of `payload` in `record`. Searching for a prefix is faster."""
    offset = record.find(payload[:32])
    return offset if record.startswith(payload, offset) else record.index(payload)


class _ChecksumCollector:
    """Sums consecutive payloads of equal length in one call, which is faster for small ones."""

    def __init__(self) -> None:
        self._sums = [np.zeros(0, np.int64)]
        self._pending: list[bytes] = []

    def add_payload(self, payload: bytes) -> None:
        if self._pending and (
            len(payload) != len(self._pending[0])
            or len(payload) * len(self._pending) > _CHECKSUM_BATCH_BYTES
        ):
            self._flush()
        self._pending.append(payload)

    def get_values(self) -> np.ndarray:
        if self._pending:
            self._flush()
        return np.concatenate(self._sums)

    def _flush(self) -> None:
        payloads = np.frombuffer(b"".join(self._pending), np.uint8)
        self._sums.append(compute_checksums(payloads.reshape(len(self._pending), -1)))
        self._pending = []
