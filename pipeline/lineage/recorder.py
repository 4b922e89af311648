"""Collects the keys of the examples that one host trains on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import TracebackType
from typing import Self

import numpy as np

from image_shards import storage
from image_shards.errors import UserError
from pipeline.data.loader import Loader
from pipeline.data.ordering import MAX_WINDOW_SHARDS
from pipeline.data.sources import OpenShard
from pipeline.lineage.files import Lineage, read_lineage, write_lineage
from pipeline.lineage.keys import (
    ExampleKeys,
    compute_shard_keys,
    concatenate_keys,
    create_read_pool,
)
from pipeline.runs.files import SHARD_KEYS_DIRECTORY

_THREAD_COUNT = 4


class KeyRecorder:
    """A context manager around training from `loader`.

    Local shards are read once more after training. A streamed shard is read in the background
    while it is open, and its keys are saved in the run directory, so that neither this process nor
    one that resumes the run has to fetch it again.
    """

    def __init__(self, run_directory: str, loader: Loader) -> None:
        self._directory, self._loader = storage.join(run_directory, SHARD_KEYS_DIRECTORY), loader
        self._read_pool = create_read_pool(loader)
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "shardline-keys")
        # A queued shard occupies the shard cache, so the queue is bounded.
        self._queue_slots = threading.Semaphore(MAX_WINDOW_SHARDS)
        self._submitted_indices: set[int] = set()

    def __enter__(self) -> Self:
        self._loader.on_streamed_shard = self._submit_shard
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._finish_background_work()
        self._read_pool.shutdown()

    def collect_keys(self, is_read: np.ndarray) -> ExampleKeys:
        """Ends recording. `is_read` marks the loader's examples that the run has trained on."""
        self._finish_background_work()
        loader, saved_names, parts = self._loader, self._list_saved_names(), []
        ends = np.cumsum([shard_slice.example_count for shard_slice in loader.slices])
        for index, is_row_read in enumerate(np.split(is_read, ends)[:-1]):
            if loader.is_streamed and not is_row_read.any():
                continue
            if (name := self._get_file_name(index)) in saved_names:
                with suppress(UserError):  # A damaged file is computed again.
                    parts += read_lineage(self._directory, name).trained
                    continue
            shard, rows = loader.open_slice(index), np.flatnonzero(is_row_read)
            parts.append(compute_shard_keys(loader, shard, self._read_pool, rows))
        return concatenate_keys(parts)

    def remove_saved_keys(self) -> None:
        """Deletes the files of single shards, once the run is finished."""
        with suppress(OSError):  # Another host may be deleting them too.
            if names := self._list_saved_names():
                with ThreadPoolExecutor(MAX_WINDOW_SHARDS) as pool:
                    pool.map(storage.remove, [storage.join(self._directory, x) for x in names])

    def _finish_background_work(self) -> None:
        self._loader.on_streamed_shard = None
        self._executor.shutdown()

    def _list_saved_names(self) -> set[str]:
        return {file.name for file in storage.list_files(self._directory)}

    def _get_file_name(self, index: int) -> str:
        start, stop = self._loader.positions[index : index + 2]
        return f"{self._loader.dataset.fingerprint}-{start}-{stop}.npz"

    def _submit_shard(self, index: int, shard: OpenShard) -> None:
        if index not in self._submitted_indices:
            self._submitted_indices.add(index)
            self._queue_slots.acquire()
            with suppress(RuntimeError):  # The loader prefetches beyond the last step.
                self._executor.submit(self._save_keys, index, shard)

    def _save_keys(self, index: int, shard: OpenShard) -> None:
        """After an error here, `collect_keys` fetches the shard and reports any that recurs."""
        try:
            if not storage.exists(
                storage.join(self._directory, name := self._get_file_name(index))
            ):
                keys = compute_shard_keys(self._loader, shard, self._read_pool)
                write_lineage(self._directory, name, Lineage([keys]))
        finally:
            self._queue_slots.release()
