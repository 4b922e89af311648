"""python -m benchmarks.input --source=CIFAR/train"""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Annotated, Any
from unittest.mock import patch

from benchmarks import input_peers
from benchmarks.timing import time_call, time_interleaved
from image_shards.convert import convert
from image_shards.loading import open_dataset
from pipeline.data.batches import load_batches
from pipeline.data.decode_cache import LIMIT_VARIABLE
from pipeline.data.loader import Loader
from pipeline.engines.factory import import_tensorflow
from pipeline.utils.cli import run_command

MIN_TIMED_SECONDS = 3


def benchmark_input(
    source: Annotated[str, "Class directories, with no split directories."],
    image_size: Annotated[int, "The side of the images in a batch."] = 32,
    batch_size: Annotated[int, "Images in a batch."] = 256,
    repeats: Annotated[int, "Number of timings of each reader."] = 3,
    stored_size: Annotated[int | None, "Store larger images, compressed, and resize them."] = None,
) -> dict[str, Any]:
    """Times an epoch of shuffled uint8 batches from the Shardline loader and the baselines."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        options: Any = {"image_size": stored_size or image_size, "validation_fraction": 0}
        # Compressed shards hold what TFDS itself would store: one PNG or JPEG for each image.
        compressed = convert(
            source, f"{temporary_directory}/compressed", encoding="compressed", **options
        )
        split = open_dataset(compressed).splits["train"]
        load_shardline = partial(
            load_batches, batch_size=batch_size, repeat=True, image_size=image_size
        )
        load_tfds = partial(input_peers.load_tfds_batches, compressed, batch_size, image_size)
        factories: dict[str, Callable[[], Iterable[Any]]] = {
            "tfds": load_tfds,
            "tfds with cache": partial(load_tfds, cache=True),
            "shardline, compressed, later epochs": partial(load_shardline, compressed),
            "shardline, compressed, no decode cache": partial(
                _load_uncached, load_shardline, compressed
            ),
        }
        if stored_size:
            factories["tfds, antialiased"] = partial(load_tfds, antialias=True)
        else:
            raw = open_dataset(
                raw_path := convert(source, f"{temporary_directory}/raw", encoding="raw", **options)
            )
            in_memory = Loader(raw, "train", raw.image).create_training_input(0, 0, 2**62, 0, False)
            paths = [shard.path for shard in split.shards]
            factories |= {
                "shardline, raw": partial(load_shardline, raw_path),
                "shardline, host memory": partial(in_memory.iterate, batch_size),
                "keras directory": partial(
                    input_peers.load_keras_batches, source, batch_size, image_size
                ),
                "grain": partial(
                    input_peers.load_grain_batches,
                    paths,
                    f"{temporary_directory}/records",
                    batch_size,
                ),
            }
        import_tensorflow()
        step_count = split.example_count // batch_size
        timers = {
            name: partial(_time_later_epochs, create, step_count)
            for name, create in factories.items()
        }
        next(load_shardline(compressed))  # Builds the indexes.
        timers["shardline, compressed, first epoch"] = partial(
            _time_first_epoch, partial(load_shardline, compressed), step_count
        )
        results = time_interleaved(timers, repeats)
    for result in results.values():
        result["images_per_second"] = round(step_count * batch_size / result["median_seconds"])
    return results


def _load_uncached(load: Callable[[str], Iterable[Any]], data: str) -> Iterable[Any]:
    with patch.dict(os.environ, {LIMIT_VARIABLE: "0"}):
        return load(data)


def _time_first_epoch(create_batches: Callable[[], Iterable[Any]], step_count: int) -> float:
    """Includes opening the shards and filling the decode cache."""
    return time_call(lambda: deque(islice(create_batches(), step_count), maxlen=0))


def _time_later_epochs(create_batches: Callable[[], Iterable[Any]], step_count: int) -> float:
    """Returns the mean seconds of the epochs after the first, which fills caches and buffers.

    They are timed for several seconds, so that batches prefetched beforehand have little effect.
    """
    iterator = iter(create_batches())
    for _ in range(step_count + 1):
        next(iterator)
    start, epoch_count = time.perf_counter(), 0
    while time.perf_counter() - start < MIN_TIMED_SECONDS:
        for _ in range(step_count):
            next(iterator)
        epoch_count += 1
    return (time.perf_counter() - start) / epoch_count


if __name__ == "__main__":
    run_command(benchmark_input)
