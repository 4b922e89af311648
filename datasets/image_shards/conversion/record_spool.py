"""Scratch files of encoded records, written before the splits and shards are known.

Splitting needs each image's thumbnail, and a shard's name needs the fingerprint of all files.
Spooling the records during that pass avoids reading and decoding each image a second time.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from image_shards.conversion.record_encoder import (
    Encoding,
    EncodingReport,
    ExampleColumns,
    concatenate_reports,
    encode_records,
)
from image_shards.utils.console import create_progress_bar
from image_shards.utils.platform import get_available_bytes
from image_shards.utils.process_pool import ProcessPool, split_into_chunks

_MAX_CHUNK_EXAMPLES, _MAX_CHUNK_BYTES = 4096, 4e6
_BLOCK_BYTES, _BUFFER_BYTES = 2**17, 2**20
# A smaller spool is deleted before the kernel writes it to the disk.
_MIN_MEMORY_SPOOL_BYTES, _MAX_MEMORY_FRACTION = 1e9, 1 / 3
_MEMORY_DIRECTORY = "/dev/shm"
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SpooledRecords(NamedTuple):
    """The locations of records in a spool.

    Attributes:
        directory: Has one file for each worker process, named by its process id. It may
            be a link to a file in that process's memory.
        spans: int64, shape (examples, 3): process id, offset and length. A bad example's is empty.
    """

    directory: str
    spans: np.ndarray

    def read_blocks(self) -> Iterator[bytes]:
        """Yields the records in order, joined into blocks that fit in the CPU's cache."""
        process_ids, offsets, lengths = self.spans.T.tolist()
        block_size = _BLOCK_BYTES // (max(lengths, default=0) + 1) + 1
        with ExitStack() as stack:
            descriptors = {
                pid: stack.enter_context(open(f"{self.directory}/{pid}", "rb", 0)).fileno()
                for pid in set(process_ids)
            }
            records = map(os.pread, map(descriptors.__getitem__, process_ids), lengths, offsets)
            for _ in range(0, len(lengths), block_size):
                yield b"".join(islice(records, block_size))

    def remove_files(self, pool: ProcessPool) -> None:
        """Deletes the files in parallel, since freeing their pages takes 0.2 s for each GB."""
        list(pool.map(_remove_file, [entry.path for entry in os.scandir(self.directory)]))


def spool_examples(
    examples: ExampleColumns, encoding: Encoding, directory: str | None, pool: ProcessPool
) -> tuple[EncodingReport, SpooledRecords | None]:
    """Encodes all examples into `directory`, and returns a report with their thumbnails.

    The second result is None if `directory` is None or its disk became full.
    """
    example_count = len(examples.ids)
    sample = examples.images[:: example_count // 100 + 1]
    mean_bytes = sum(image[1] for image in sample) / len(sample) + 1
    chunk_size = max(1, min(_MAX_CHUNK_EXAMPLES, int(_MAX_CHUNK_BYTES / mean_bytes)))
    chunks = [
        examples.slice_rows(indices[0], indices[-1] + 1)
        for indices in split_into_chunks(range(example_count), chunk_size)
    ]
    # Only a worker's exit is sure to release its memory file.
    in_memory = (
        pool.worker_count > 1 and len(chunks) > 1 and _prefers_memory(encoding, example_count)
    )
    results = pool.map(partial(_spool_chunk, encoding, directory, in_memory), chunks)
    reports, spans = [], []
    with create_progress_bar("Converting", example_count) as progress_bar:
        for report, chunk_spans in results:
            reports.append(report)
            if chunk_spans is not None:
                spans.append(chunk_spans)
            progress_bar.update(len(report.rows))
    report = concatenate_reports(reports)
    if directory and len(spans) == len(chunks):
        return report, SpooledRecords(directory, np.concatenate(spans))
    return report, None


def _prefers_memory(encoding: Encoding, example_count: int) -> bool:
    """A disk is slower than raw records are produced. Only their size is known in advance."""
    mask_factor = 1 + encoding.codec.is_mask / encoding.spec.channels
    byte_count = encoding.estimate_bytes(example_count) * mask_factor
    return (
        encoding.is_raw
        and byte_count > _MIN_MEMORY_SPOOL_BYTES
        and os.access(_MEMORY_DIRECTORY, os.W_OK)
        and byte_count < shutil.disk_usage(_MEMORY_DIRECTORY).free / 2
        and byte_count < _MAX_MEMORY_FRACTION * get_available_bytes()
    )


def _link_memory_file(path: str) -> None:
    """The file has no name, so its memory is released when this process ends, also by a kill."""
    with tempfile.TemporaryFile(dir=_MEMORY_DIRECTORY) as file:
        os.symlink(f"/proc/{os.getpid()}/fd/{os.dup(file.fileno())}", path)


def _remove_file(path: str) -> None:
    os.truncate(path, 0)  # A memory file outlives its link.
    os.remove(path)


def _spool_chunk(
    encoding: Encoding, directory: str | None, in_memory: bool, examples: ExampleColumns
) -> tuple[EncodingReport, np.ndarray | None]:
    if directory:
        path = f"{directory}/{os.getpid()}"
        try:
            if in_memory and not os.path.exists(path):
                _link_memory_file(path)
            with open(path, "ab", _BUFFER_BYTES) as file:
                start = file.tell()
                report = encode_records(examples, encoding, file.write, needs_thumbnails=True)
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRORS:
                raise
        else:
            lengths = report.rows["record_bytes"]
            offsets = start + lengths.cumsum() - lengths
            return report, np.column_stack([np.full_like(lengths, os.getpid()), offsets, lengths])
    return encode_records(examples, encoding, lambda record: None, needs_thumbnails=True), None
