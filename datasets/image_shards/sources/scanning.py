"""Parallel passes over the files of a source."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from image_shards.dataset import IntensityRange
from image_shards.errors import ImageDecodeError
from image_shards.imaging.decode import load_deep_image
from image_shards.imaging.intensity import (
    IntensityStatistics,
    choose_intensity_range,
    measure_intensity,
)
from image_shards.storage.byte_ranges import (
    ByteRange,
    ByteRangeFields,
    convert_to_tuples,
    read_ranges,
)
from image_shards.utils.console import create_progress_bar
from image_shards.utils.process_pool import ProcessPool, split_into_chunks

Result = TypeVar("Result")


def measure_intensity_range(
    images: Sequence[ByteRange], pool: ProcessPool
) -> IntensityRange | None:
    """Returns one range for all 16-bit and float `images`, or None for their dtype's full range."""
    statistics = map_ranges(_measure_chunk, images, pool, "Measuring")
    return choose_intensity_range(list(filter(None, statistics)))


def measure_file(data: bytes | OSError) -> IntensityStatistics | None:
    """Returns the statistics of an encoded image, or None if it is 8-bit or cannot be decoded."""
    try:
        image = load_deep_image(data) if isinstance(data, bytes) else None
    except ImageDecodeError:
        return None
    return measure_intensity(image) if image else None


def _measure_chunk(images: Sequence[ByteRangeFields]) -> list[IntensityStatistics | None]:
    return list(map(measure_file, read_ranges(images)))


def map_ranges(
    function: Callable[[Sequence[ByteRangeFields]], list[Result]],
    byte_ranges: Sequence[ByteRange],
    pool: ProcessPool,
    label: str,
) -> list[Result]:
    """Applies `function` to chunks of `byte_ranges` in `pool`.

    Args:
        function: Returns one result for each range of its chunk. It must be picklable.
        byte_ranges: The files to process.
        pool: The worker processes.
        label: The progress bar's label.

    Returns:
        The results, in the order of `byte_ranges`.
    """
    results: list[Result] = []
    pending = pool.map(function, split_into_chunks(convert_to_tuples(byte_ranges), 4096))
    with create_progress_bar(label, len(byte_ranges), delay=2) as progress_bar:
        for chunk_results in pending:
            results += chunk_results
            progress_bar.update(len(chunk_results))
    return results
