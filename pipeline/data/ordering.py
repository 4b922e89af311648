"""Which examples a host reads, and in which order.

An order is a pure function of the seed, the epoch and the host count, so the position in the data
is one integer: the number of examples consumed.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from image_shards.dataset import Shard

# A streamed split is shuffled within windows of shards. These limits determine its order.
WINDOW_BYTES = 2**30
MIN_WINDOW_SHARDS, MAX_WINDOW_SHARDS = 2, 16


@dataclass(frozen=True)
class ShardSubset(Shard):
    """The records of `parent` at the ascending indices `rows`."""

    parent: Shard
    rows: tuple[int, ...]


def select_examples(shards: Iterable[Shard], is_selected: np.ndarray) -> tuple[Shard, ...]:
    """Restricts whole `shards` to the examples for which the boolean `is_selected` is set."""
    selection = []
    for shard in shards:
        shard_mask, is_selected = np.split(is_selected, [shard.example_count])
        if shard_mask.all():
            selection.append(shard)
        elif rows := tuple(np.flatnonzero(shard_mask).tolist()):
            fields = shard.path, len(rows), shard.size_bytes, shard.layout
            selection.append(ShardSubset(*fields, shard, rows))
    return tuple(selection)


class ShardSlice(NamedTuple):
    shard: Shard
    start: int
    example_count: int

    @property
    def stored_shard(self) -> Shard:
        """The whole file that holds the slice."""
        return self.shard.parent if isinstance(self.shard, ShardSubset) else self.shard

    @property
    def rows(self) -> slice | np.ndarray:
        """The slice's records, as an index into those of `stored_shard`."""
        rows = slice(self.start, self.start + self.example_count)
        return np.array(self.shard.rows[rows]) if isinstance(self.shard, ShardSubset) else rows


class Window(NamedTuple):
    """Shards that are open at the same time, and the order in which their examples are read."""

    slice_indices: tuple[int, ...]
    example_indices: np.ndarray  # Into the concatenation of those slices.


def get_host_slices(
    shards: Collection[Shard], host_index: int, host_count: int
) -> list[ShardSlice]:
    """Returns one host's equal, contiguous part of the examples, for any number of shards."""
    total_count = sum(shard.example_count for shard in shards)
    first, last = (
        total_count * host_index // host_count,
        total_count * (host_index + 1) // host_count,
    )
    slices = []
    for shard in shards:
        start, stop = max(first, 0), min(last, shard.example_count)
        if stop > start:
            slices.append(ShardSlice(shard, start, stop - start))
        first, last = first - shard.example_count, last - shard.example_count
    return slices


def get_window_size(shards: Collection[Shard]) -> int:
    """Returns the number of shards in a window."""
    largest_bytes = max(1, *(shard.size_bytes for shard in shards))
    return min(MAX_WINDOW_SHARDS, max(MIN_WINDOW_SHARDS, WINDOW_BYTES // largest_bytes))


def iterate_sequential_windows(slices: Sequence[ShardSlice], window_size: int) -> Iterator[Window]:
    """Yields one epoch in stored order."""
    for start in range(0, len(slices), window_size):
        indices = tuple(range(start, min(start + window_size, len(slices))))
        yield Window(indices, np.arange(sum(slices[i].example_count for i in indices)))


def iterate_shuffled_windows(
    slices: Sequence[ShardSlice], window_size: int, seed: int, host_index: int, offset: int
) -> Iterator[Window]:
    """Yields epochs indefinitely, skipping the first `offset` examples.

    A `window_size` of at least `len(slices)` gives a uniform shuffle of all examples.
    """
    sizes = np.array([shard_slice.example_count for shard_slice in slices])
    first_epoch, skip_count = divmod(offset, int(sizes.sum()))
    window_count = -(-len(slices) // window_size)
    for epoch in count(first_epoch):
        # Unlike Generator, RandomState gives the same stream in every version of NumPy.
        generator = np.random.RandomState([seed, epoch, host_index])
        for group in np.array_split(generator.permutation(len(slices)), window_count):
            order = generator.permutation(sizes[group].sum())
            if skip_count < len(order):
                yield Window(tuple(sorted(group.tolist())), order[skip_count:])
            skip_count = max(0, skip_count - len(order))


def limit_examples(windows: Iterable[Window], example_count: int | None) -> Iterator[Window]:
    """Yields the first `example_count` examples, or all of them if it is None."""
    for window in windows:
        if example_count == 0:
            return
        yield window._replace(example_indices=window.example_indices[:example_count])
        if example_count is not None:
            example_count = max(0, example_count - len(window.example_indices))
