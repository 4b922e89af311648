"""Random access to examples: in open shards, or decoded in memory."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from image_shards.dataset import VOID, ImageSpec
from image_shards.formats.targets import TargetCodec
from image_shards.readers.decoding import DecodeTask, decode_records
from image_shards.readers.memory_map import MemoryMap, gather_rows
from image_shards.readers.record_index import (
    CHECKSUM,
    LENGTH,
    OFFSET,
    RecordIndex,
    compute_checksums,
    load_index,
)
from image_shards.readers.shard_cache import ShardFile
from pipeline.data.ordering import ShardSlice
from pipeline.data.read_pool import ReadPool


class ExampleSource(Protocol):
    def get_column(self, field: str) -> np.ndarray:
        """Returns every example's `id`, `source_size`, or `label` if that is not a mask."""

    def read_pixels(
        self, field: str, indices: np.ndarray, output: np.ndarray, pool: ReadPool
    ) -> None:
        """Fills `output` with these examples' `image`, or with their `label` masks."""


class ArraySource:
    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays

    def get_column(self, field: str) -> np.ndarray:
        return self.arrays[field]

    def read_pixels(
        self, field: str, indices: np.ndarray, output: np.ndarray, pool: ReadPool
    ) -> None:
        self.arrays[field].take(indices, 0, output, "clip")  # The default mode adds a copy.


class OpenShard:
    """A slice of a shard, with its local file and its index."""

    def __init__(
        self, shard_slice: ShardSlice, file: ShardFile, codec: TargetCodec, position: int
    ) -> None:
        """`position` is the index in the split of the slice's first example."""
        self.shard, self.file, self.position = shard_slice.stored_shard, file, position
        self.rows = shard_slice.rows
        self.index: RecordIndex = load_index(
            self.shard, file.path, codec, use_cache=not file.is_temporary
        )
        self.labels = self.index.labels[self.rows]

    @cached_property
    def memory_map(self) -> MemoryMap:
        return MemoryMap(self.file.path)

    def get_ids(self) -> list[str]:
        """Returns the ids. A record without one is identified by its index in the split."""
        ids = enumerate(np.array(self.index.decode_ids(), object)[self.rows], self.position)
        return [example_id or str(position) for position, example_id in ids]


class ShardSource:
    """The concatenated examples of several open shards.

    Args:
        shards: The shards, in order.
        stored_spec: The size of raw pixels.
        output_spec: The size to deliver.
        needs_decoding: False if every payload is raw pixels of `output_spec`.
    """

    def __init__(
        self,
        shards: Sequence[OpenShard],
        stored_spec: ImageSpec,
        output_spec: ImageSpec,
        needs_decoding: bool,
    ) -> None:
        self.shards, self.stored_spec, self.output_spec = shards, stored_spec, output_spec
        # An unlabeled shard of external records has no mask payload.
        payload_count = min(shard.index.spans.shape[1] for shard in shards)
        self.spans = np.concatenate([s.index.spans[s.rows, :payload_count] for s in shards])
        self.shard_indices = np.repeat(range(len(shards)), [len(s.labels) for s in shards])
        self.labels = np.concatenate([shard.labels for shard in shards])
        self.addresses = None
        if not needs_decoding and all(shard.memory_map.address for shard in shards):
            self.addresses = np.array([shard.memory_map.address for shard in shards])

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array([value for shard in self.shards for value in shard.get_ids()], object)

    @cached_property
    def source_sizes(self) -> np.ndarray:
        return np.concatenate([shard.index.source_sizes[shard.rows] for shard in self.shards])

    def get_column(self, field: str) -> np.ndarray:
        if field == "source_size":
            return self.source_sizes
        return self.ids if field == "id" else self.labels

    def read_pixels(
        self, field: str, indices: np.ndarray, output: np.ndarray, pool: ReadPool
    ) -> None:
        is_mask = field == "label"
        if is_mask and self.spans.shape[1] == 1:
            output[:] = VOID
            return
        spans, shard_indices = self.spans[indices, int(is_mask)], self.shard_indices[indices]
        rows = output.reshape(len(output), -1)
        if (
            self.addresses is not None
            and (spans[:, LENGTH] == rows.shape[1]).all()
            and gather_rows(self.addresses[shard_indices] + spans[:, OFFSET], rows)
            and (compute_checksums(rows) == spans[:, CHECKSUM]).all()
        ):
            return
        # If the direct copy failed, this raises an error that names the cause.
        files = {
            i: (self.shards[i].shard, self.shards[i].file.path) for i in shard_indices.tolist()
        }
        task = DecodeTask(files, shard_indices, spans, is_mask, self.stored_spec, self.output_spec)
        pool.fill_array(decode_records, task, output)
