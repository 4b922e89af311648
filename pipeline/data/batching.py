"""Assembles batches in parallel, ahead of their consumer."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future

import numpy as np

from pipeline.data.read_pool import ReadPool
from pipeline.data.sources import ExampleSource
from pipeline.types import Batch


class _PendingBatch:
    def __init__(self, pixels: dict[str, np.ndarray]) -> None:
        self.pixels, self.row_count = pixels, 0
        self.columns: list[Batch] = []
        self.tasks: list[Future[None]] = []

    def wait_for_arrays(self) -> Batch:
        for task in self.tasks:
            task.result()
        return {name: array[: self.row_count] for name, array in self.pixels.items()} | {
            name: np.concatenate([chunk[name] for chunk in self.columns])
            for name in self.columns[0]
        }


def iterate_batches(
    segments: Iterable[tuple[ExampleSource, np.ndarray]],
    batch_size: int,
    shapes: Mapping[str, tuple[int, ...] | None],
    pool: ReadPool,
) -> Iterator[Batch]:
    """Yields the segments' examples in batches, of which the last may be short.

    Args:
        segments: Pairs of a source and the indices to read from it. Batches span segments.
        batch_size: The number of examples in a batch.
        shapes: The fields to read: one example's shape for pixel fields, and None for others.
        pool: Runs the reads.
    """
    pixel_shapes = {name: shape for name, shape in shapes.items() if shape}
    column_names = [name for name in shapes if name not in pixel_shapes]
    example_bytes = max(1, sum(map(math.prod, pixel_shapes.values())))
    tasks_per_batch = min(batch_size, math.ceil(batch_size * example_bytes / pool.task_bytes))
    task_size = math.ceil(batch_size / tasks_per_batch)
    prefetch_count = math.ceil(2 * pool.thread_count / tasks_per_batch)
    pending: deque[_PendingBatch] = deque()
    for source, indices in segments:
        while len(indices):
            if not pending or pending[-1].row_count == batch_size:
                pixels = {
                    name: pool.allocate_array((batch_size, *shape))
                    for name, shape in pixel_shapes.items()
                }
                pending.append(_PendingBatch(pixels))
            batch = pending[-1]
            batch_indices, indices = np.split(indices, [batch_size - batch.row_count])
            batch.columns.append(
                {name: source.get_column(name)[batch_indices] for name in column_names}
            )
            for start in range(0, len(batch_indices), task_size):
                task_indices = batch_indices[start : start + task_size]
                for name, array in batch.pixels.items():
                    output = array[batch.row_count + start :][: len(task_indices)]
                    batch.tasks.append(
                        pool.submit(source.read_pixels, name, task_indices, output, pool)
                    )
            batch.row_count += len(batch_indices)
            if len(pending) > prefetch_count:
                yield pending.popleft().wait_for_arrays()
    while pending:
        yield pending.popleft().wait_for_arrays()
