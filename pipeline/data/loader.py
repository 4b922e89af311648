"""Reads one host's part of a split as NumPy batches, for either engine or for the user's code."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import accumulate, chain, cycle, pairwise

import numpy as np

from image_shards import storage
from image_shards.dataset import Dataset, ImageSpec
from image_shards.errors import DamagedShardError, UserError
from image_shards.formats.targets import get_target_codec
from image_shards.readers.shard_cache import ShardFile, fetch_shards, fetch_temporary_copy
from image_shards.utils.console import create_progress_bar
from pipeline.data import batching, ordering
from pipeline.data.decode_cache import CachedSource, DecodeCache
from pipeline.data.ordering import Window
from pipeline.data.read_pool import MAX_COPYING_THREADS, ReadPool
from pipeline.data.sources import ArraySource, ExampleSource, OpenShard, ShardSource
from pipeline.types import Batch, TrainingInput

MEMORY_LIMIT = 2 * 2**30  # A host's part of the training data is decoded once if it is this small.
LONG_JOB_BYTES = 2**29  # Decoding this many bytes of pixels amortizes process startup.
RESIDENT_SIZE_BITS = 4
TRAINING_FIELDS = ("image", "label")


class Loader:
    """The examples of `split` that belong to one of `host_count` hosts, resized to `image_spec`.

    A batch maps each requested field to an array with a row for each example:
    `image` is uint8, height x width x channels; `id` is a string; `label` has the shape and dtype
    of `codec`; `source_size` is the original's int32 height and width, or zeros if not stored.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        image_spec: ImageSpec,
        host_index: int = 0,
        host_count: int = 1,
    ) -> None:
        self.dataset, self.split, self.image_spec = dataset, dataset.splits[split], image_spec
        self.host_index, self.host_count = host_index, host_count
        self.slices = ordering.get_host_slices(self.split.shards, host_index, host_count)
        sizes = [shard_slice.example_count for shard_slice in self.slices]
        self.example_count = sum(sizes)
        self.first_position = self.split.example_count * host_index // host_count
        # Called with each slice's index and shard as streaming opens it, on a background thread.
        self.on_streamed_shard: Callable[[int, OpenShard], None] | None = None
        # The index in the split of each slice's first example, and of the end.
        self.positions = list(accumulate(sizes, initial=self.first_position))
        size = (image_spec.height, image_spec.width)
        self.codec = get_target_codec(dataset, split)
        is_mask = self.codec.is_mask
        self._shapes = {"image": (*size, image_spec.channels), "label": size if is_mask else None}
        self.example_bytes = size[0] * size[1] * (image_spec.channels + is_mask)
        self.decoded_bytes = self.example_count * self.example_bytes
        self.needs_decoding = image_spec != dataset.image or any(
            shard.layout.image_encoding != "raw" for shard in self.split.shards
        )

    @cached_property
    def _files(self) -> list[ShardFile] | None:
        return fetch_shards([shard_slice.shard for shard_slice in self.slices])

    @property
    def is_streamed(self) -> bool:
        """Whether the shards exceed the cache, so that only a window of them is open at a time."""
        return self._files is None

    def is_long_job(self, example_count: int | None) -> bool:
        """Whether decoding this many examples, or endlessly many, is worth worker processes."""
        return example_count is None or example_count * self.example_bytes > LONG_JOB_BYTES

    def mark_read_examples(self, seed: int, example_count: int, use_windows: bool) -> np.ndarray:
        """Returns whether each example is among the first `example_count` in shuffled order."""
        is_read = np.full(self.example_count, example_count >= self.example_count)
        if example_count < self.example_count:
            for window in self._iterate_shuffled_windows(seed, 0, example_count, use_windows):
                is_read[self._get_example_indices(window)[window.example_indices]] = True
        return is_read

    def iterate_in_order(
        self, batch_size: int, fields: Collection[str], repeat: bool = False
    ) -> Iterator[Batch]:
        """Yields the examples in stored order. Without `repeat`, the last batch may be short."""
        window_size = ordering.MIN_WINDOW_SHARDS if self.is_streamed else len(self.slices) or 1
        windows = ordering.iterate_sequential_windows(self.slices, window_size)
        if repeat:
            return self._read_shards(cycle(windows), batch_size, fields, None)
        return self._read_shards(windows, batch_size, fields, self.example_count)

    def iterate_shuffled(
        self,
        batch_size: int,
        seed: int,
        offset: int = 0,
        example_count: int | None = None,
        fields: Collection[str] = TRAINING_FIELDS,
        use_windows: bool = False,
    ) -> Iterator[Batch]:
        """Yields batches from the shards, reshuffled for each epoch.

        Args:
            batch_size: The number of examples in a batch. Batches span epochs.
            seed: Determines the order.
            offset: The number of examples to skip. They are not read.
            example_count: The number of examples to yield, or None to repeat indefinitely.
            fields: Any of `image`, `label` and `id`.
            use_windows: Shuffles within windows of shards, even if they are not streamed.
        """
        windows = self._iterate_shuffled_windows(
            seed, offset, example_count, self.is_streamed or use_windows
        )
        return self._read_shards(windows, batch_size, fields, example_count)

    def create_training_input(
        self, seed: int, offset: int, total_count: int, device_bytes: int, use_windows: bool
    ) -> TrainingInput:
        """Returns the examples from `offset` to `total_count` of the shuffled sequence.

        A small split that the run reads more than once is decoded once. On a single host, it is
        then stored on the devices if it fits in `device_bytes`. The order is the same in any case.
        """
        remaining_count = total_count - offset
        if self.decoded_bytes > MEMORY_LIMIT or total_count <= self.example_count:
            iterate = partial(
                self.iterate_shuffled,
                seed=seed,
                offset=offset,
                example_count=remaining_count,
                use_windows=use_windows,
            )
            return TrainingInput(iterate, self.example_bytes)
        # Rounded up, so that folds of slightly different sizes share one compiled program.
        granularity = 2 ** max(0, self.example_count.bit_length() - RESIDENT_SIZE_BITS)
        arrays = self._decode_all_examples(-(-self.example_count // granularity) * granularity)

        def iterate_epoch_indices() -> Iterator[np.ndarray]:
            for window in self._iterate_shuffled_windows(
                seed, offset, remaining_count, use_windows
            ):
                yield self._get_example_indices(window)[window.example_indices]

        def iterate_index_batches(batch_size: int) -> Iterator[np.ndarray]:
            return _regroup_indices(iterate_epoch_indices(), batch_size)

        def iterate_array_batches(batch_size: int) -> Iterator[Batch]:
            segments = ((ArraySource(arrays), indices) for indices in iterate_epoch_indices())
            return self._assemble_batches(
                segments, batch_size, TRAINING_FIELDS, False, remaining_count
            )

        if self.host_count == 1 and self.decoded_bytes <= device_bytes:
            return TrainingInput(iterate_index_batches, np.int32().nbytes, arrays)
        return TrainingInput(iterate_array_batches, self.example_bytes)

    def _get_example_indices(self, window: Window) -> np.ndarray:
        """Returns the int32 index in this host's part of each example in the window's slices."""
        ranges = [np.arange(*self.positions[i : i + 2]) for i in window.slice_indices]
        return (np.concatenate(ranges) - self.first_position).astype(np.int32)

    def _decode_all_examples(self, row_count: int) -> dict[str, np.ndarray]:
        """Returns every example in stored order, followed by zeros up to `row_count` rows."""
        arrays: dict[str, np.ndarray] = {}
        batch_size, position = max(1, 2**24 // self.example_bytes), 0
        for batch in self.iterate_in_order(min(batch_size, row_count), TRAINING_FIELDS):
            for name, rows in batch.items():
                if name not in arrays:
                    arrays[name] = np.zeros((row_count, *rows.shape[1:]), rows.dtype)
                arrays[name][position : position + len(rows)] = rows
            position += len(batch["image"])
        return arrays

    def _iterate_shuffled_windows(
        self, seed: int, offset: int, example_count: int | None, use_windows: bool
    ) -> Iterator[Window]:
        size = ordering.get_window_size(self.split.shards) if use_windows else len(self.slices)
        windows = ordering.iterate_shuffled_windows(
            self.slices, size, seed, self.host_index, offset
        )
        return ordering.limit_examples(windows, example_count)

    def _read_shards(
        self,
        windows: Iterable[Window],
        batch_size: int,
        fields: Collection[str],
        example_count: int | None,
    ) -> Iterator[Batch]:
        is_repeated = example_count is None or example_count > self.example_count
        cache = DecodeCache(self.example_count) if self.needs_decoding and is_repeated else None
        segments = self._open_windows(windows, cache)
        return self._assemble_batches(
            segments, batch_size, fields, self.needs_decoding, example_count
        )

    def _assemble_batches(
        self,
        segments: Iterable[tuple[ExampleSource, np.ndarray]],
        batch_size: int,
        fields: Collection[str],
        needs_decoding: bool,
        example_count: int | None,
    ) -> Iterator[Batch]:
        pool = ReadPool(needs_decoding, self.is_long_job(example_count))
        shapes = {name: self._shapes.get(name) for name in fields}
        batch_size, process_id = min(batch_size, example_count or batch_size), os.getpid()
        try:
            for batch in batching.iterate_batches(segments, batch_size, shapes, pool):
                yield batch
                if os.getpid() != process_id:  # The pool's threads do not exist after a fork.
                    raise UserError(
                        "These batches were started in another process. Call load_batches in the "
                        "process that reads them, such as in a DataLoader's worker."
                    )
        finally:
            # The garbage collector may run this on one of the pool's own threads.
            pool.shutdown(wait=False, cancel_futures=True)

    def _open_windows(
        self, windows: Iterable[Window], cache: DecodeCache | None
    ) -> Iterator[tuple[ExampleSource, np.ndarray]]:
        """Opens each window while the previous one is read. Shards in both stay open."""
        pool = ThreadPoolExecutor(MAX_COPYING_THREADS, "shardline-open")
        shards: dict[int, Future[OpenShard]] = {}
        source: ExampleSource | None = None
        source_indices = None
        try:
            for window, next_window in pairwise(chain(windows, [Window((), np.zeros(0))])):
                if window.slice_indices != source_indices:
                    source = None
                shards = {
                    index: shards.get(index) or pool.submit(self._open_and_notify, index)
                    for index in dict.fromkeys(window.slice_indices + next_window.slice_indices)
                }
                if source is None:
                    source_indices = window.slice_indices
                    source = self._create_source([shards[index] for index in source_indices])
                    if cache:
                        source = CachedSource(source, cache, self._get_example_indices(window))
                yield source, window.example_indices
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _open_and_notify(self, index: int) -> OpenShard:
        shard = self.open_slice(index)
        if self.is_streamed and (callback := self.on_streamed_shard):
            callback(index, shard)
        return shard

    def open_slice(self, index: int) -> OpenShard:
        """Opens and indexes the shard of `slices[index]`. A streamed shard is downloaded."""
        shard_slice = self.slices[index]
        file = self._files[index] if self._files else fetch_temporary_copy(shard_slice.shard)
        open_shard = partial(OpenShard, shard_slice, file, self.codec, self.positions[index])
        try:
            return open_shard()
        except DamagedShardError:
            if file.is_temporary or not storage.is_remote(shard_slice.shard.path):
                raise
            storage.copy(
                shard_slice.shard.path, file.path
            )  # The cached copy may be the damaged one.
            return open_shard()

    def _create_source(self, futures: list[Future[OpenShard]]) -> ShardSource:
        shards = []
        with create_progress_bar(
            "Indexing", len(futures), " shards", delay=2, disable=self.is_streamed
        ) as bar:
            for future in futures:
                shards.append(future.result())
                bar.update()
        return ShardSource(shards, self.dataset.image, self.image_spec, self.needs_decoding)


def _regroup_indices(parts: Iterable[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    remainder = np.zeros(0, np.int32)
    for part in parts:
        indices = np.concatenate([remainder, part])
        full_size = len(indices) // batch_size * batch_size
        yield from indices[:full_size].reshape(-1, batch_size)
        remainder = indices[full_size:]
    if len(remainder):
        yield remainder
