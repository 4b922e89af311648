"""Verifies the checksums and record counts of a dataset's shards."""

from concurrent.futures import ThreadPoolExecutor

from image_shards import storage
from image_shards.dataset import Dataset, Shard
from image_shards.errors import UserError
from image_shards.formats.tfrecord import read_records
from image_shards.utils.console import create_progress_bar


def verify_dataset(dataset: Dataset) -> int:
    """Reads every record, and returns their number.

    Raises:
        UserError: Lists each shard with a wrong checksum or record count.
    """
    shards = [shard for split in dataset.splits.values() for shard in split.shards]
    record_count, errors = sum(shard.example_count for shard in shards), []
    # Threads hide network latency. On a local disk they only contend for the GIL.
    thread_count = 8 if storage.is_remote(shards[0].path) else 1
    with (
        ThreadPoolExecutor(thread_count) as pool,
        create_progress_bar("Verifying", record_count, delay=2) as progress_bar,
    ):
        for shard, error in zip(shards, pool.map(_find_shard_error, shards), strict=True):
            if error:
                errors.append(error)
            progress_bar.update(shard.example_count)
    if errors:
        raise UserError("\n".join([*errors, "Copy the data again, or delete and convert it."]))
    return record_count


def _find_shard_error(shard: Shard) -> str | None:
    try:
        record_count = sum(1 for _ in read_records(shard.path))
    except UserError as error:
        return str(error)
    if record_count == shard.example_count:
        return None
    return (
        f"{shard.path} has {record_count:,} records, but the metadata specifies "
        f"{shard.example_count:,}."
    )
