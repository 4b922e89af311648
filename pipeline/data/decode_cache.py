"""Keeps the pixels that the first epoch decodes in spare host memory, for later epochs.

The cache is not on disk: many cores decode faster than a cloud disk reads the decoded pixels.
"""

import os
import threading
from contextlib import suppress

import numpy as np

from image_shards.errors import UserError
from image_shards.utils.platform import get_available_bytes
from pipeline.data.read_pool import ReadPool
from pipeline.data.sources import ExampleSource

LIMIT_VARIABLE = "SHARDLINE_DECODE_CACHE_GB"
_ABSENT, _PENDING = -1, -2
_CHECK_INTERVAL_BYTES = 2**26


class DecodeCache:
    """The decoded pixels of up to `example_count` examples. Thread-safe.

    It stops growing once half of the initially available memory is in use, by this or any other
    process. Nothing is evicted, since a shuffled epoch reads every example equally often.
    """

    def __init__(self, example_count: int) -> None:
        self._example_count = example_count
        self._reserved_bytes = get_available_bytes() // 2
        self._limit_bytes = int(min(self._reserved_bytes, _get_configured_limit()))
        self._used_bytes = self._next_check_bytes = 0
        self._stores: dict[str, _RowStore] = {}
        self._lock = threading.Lock()

    def read_rows(self, field: str, indices: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Fills the rows of `output` that are cached. Returns a boolean mask of the others."""
        if not (store := self._stores.get(field)):
            return np.ones(len(indices), bool)
        slots = store.slots[indices]
        is_missing: np.ndarray = slots < 0
        if not is_missing.any():
            store.rows.take(slots, 0, output, "clip")  # The default mode adds a copy.
        elif not is_missing.all():
            output[~is_missing] = store.rows[slots[~is_missing]]
        return is_missing

    def write_rows(self, field: str, indices: np.ndarray, rows: np.ndarray) -> None:
        """Stores `rows` as the examples at `indices`, unless the cache is full."""
        with self._lock:
            if not self._reserve_bytes(rows.nbytes):
                return
            if field not in self._stores:
                capacity = min(self._example_count, self._limit_bytes // rows[0].nbytes)
                self._stores[field] = _RowStore(self._example_count, capacity, rows.shape[1:])
            store = self._stores[field]
            # Prefetching can decode an example for the next epoch before it is stored.
            is_new = store.slots[indices] == _ABSENT
            indices, start = indices[is_new], store.row_count
            store.slots[indices] = _PENDING
            store.row_count = stop = start + len(indices)
        store.rows[start:stop] = rows if is_new.all() else rows[is_new]
        store.slots[indices] = np.arange(start, stop)

    def _reserve_bytes(self, byte_count: int) -> bool:
        if self._used_bytes >= self._next_check_bytes:
            self._next_check_bytes = self._used_bytes + _CHECK_INTERVAL_BYTES
            if get_available_bytes() < self._reserved_bytes:
                self._limit_bytes = self._used_bytes
        if self._used_bytes + byte_count > self._limit_bytes:
            return False
        self._used_bytes += byte_count
        return True


class CachedSource:
    """Reads `source` through `cache`. `cache_indices` maps its example indices to the cache's."""

    def __init__(
        self, source: ExampleSource, cache: DecodeCache, cache_indices: np.ndarray
    ) -> None:
        self.source, self.cache, self.cache_indices = source, cache, cache_indices

    def get_column(self, field: str) -> np.ndarray:
        return self.source.get_column(field)

    def read_pixels(
        self, field: str, indices: np.ndarray, output: np.ndarray, pool: ReadPool
    ) -> None:
        cache_indices = self.cache_indices[indices]
        is_missing = self.cache.read_rows(field, cache_indices, output)
        if missing_count := int(is_missing.sum()):
            is_partial = missing_count < len(indices)
            rows = np.empty_like(output[:missing_count]) if is_partial else output
            self.source.read_pixels(field, indices[is_missing], rows, pool)
            self.cache.write_rows(field, cache_indices[is_missing], rows)
            if is_partial:
                output[is_missing] = rows


class _RowStore:
    """An append-only array. The operating system allocates its pages as they are written."""

    def __init__(self, example_count: int, capacity: int, row_shape: tuple[int, ...]) -> None:
        self.rows = np.empty((capacity, *row_shape), np.uint8)
        self.slots = np.full(example_count, _ABSENT, np.int64)  # Each example's row, if stored.
        self.row_count = 0


def _get_configured_limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or "inf"
    with suppress(ValueError):
        if (gigabytes := float(text)) >= 0:
            return gigabytes * 1e9
    raise UserError(f"{LIMIT_VARIABLE} must be a non-negative number, not {text!r}.")
