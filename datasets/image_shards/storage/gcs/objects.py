"""Requests on Cloud Storage objects: listing, checksummed transfers and conditional writes.

Every `path` is `gs://BUCKET/NAME`. Every function may raise the errors of `call_with_retries`.
"""

import base64
import io
import os
import shutil
from contextlib import suppress
from typing import IO, Any, BinaryIO

import google_crc32c

from image_shards.storage.base import FileInfo
from image_shards.storage.gcs.client import (
    RETRY,
    VersionConflictError,
    call_with_retries,
    create_checksum_error,
    create_missing_bucket_error,
    get_blob,
    get_client,
    split_path,
)

CHUNK_BYTES = 8 << 20
_MIN_READ_BYTES = 256 << 10


def fetch_metadata(path: str) -> Any:
    """Returns the client's Blob with its size and checksum, pinned to the current generation."""

    def reload_blob() -> Any:
        blob = get_blob(path)
        blob.reload(retry=RETRY)
        return blob

    return call_with_retries(path, reload_blob)


def create_file_info(name: str, blob: Any) -> FileInfo:
    """Converts the client's Blob to a FileInfo called `name`."""
    # A listing omits the checksum of an object that is encrypted with a customer's key.
    checksum = decode_crc(blob.crc32c) if blob.crc32c else None
    return FileInfo(name, blob.size, blob.generation, checksum)


def decode_crc(text: str) -> int:
    """Returns the value of a base64-encoded CRC32C."""
    return int.from_bytes(base64.b64decode(text))


def list_objects(directory: str, max_results: int | None = None) -> list[FileInfo]:
    """Returns up to `max_results` objects below `directory`, with names relative to it.

    Raises:
        UserError: The bucket does not exist.
    """
    bucket, key = split_path(directory)
    prefix = key.rstrip("/") + "/" if key.strip("/") else ""

    def list_blobs() -> list[FileInfo]:
        # The full metadata takes several kilobytes for each object.
        fields = "items(name,size,generation,crc32c),nextPageToken"
        blobs = get_client().list_blobs(
            bucket, prefix=prefix, max_results=max_results, fields=fields, retry=RETRY
        )
        return [create_file_info(blob.name[len(prefix) :], blob) for blob in blobs]

    try:
        return call_with_retries(directory, list_blobs)
    except FileNotFoundError:
        raise create_missing_bucket_error(directory) from None


def read_bytes(path: str) -> bytes:
    """Returns the object's content, verified against its checksum."""
    # Each retry starts from the first byte, since the client does not verify a resumed download.
    fetch_content = RETRY(lambda: get_blob(path).download_as_bytes(checksum="crc32c", retry=None))
    return bytes(call_with_retries(path, fetch_content))


def open_read(path: str) -> BinaryIO:
    """Returns a seekable stream, which reads a large object by range requests."""
    blob = fetch_metadata(path)
    if blob.size <= CHUNK_BYTES or blob.content_encoding == "gzip":
        return io.BytesIO(read_bytes(path))
    return io.BufferedReader(_RangeReader(path, blob))


def download(path: str, local_path: str) -> None:
    """Writes the object's content to `local_path`, and verifies it against its checksum."""

    # The client's own download stops retrying two minutes after it starts, whatever the size.
    def copy_ranges() -> None:
        with open_read(path) as stream, open(local_path, "wb") as file:
            shutil.copyfileobj(stream, file, CHUNK_BYTES)

    call_with_retries(path, copy_ranges)


def upload(
    path: str, stream: IO[bytes] | io.RawIOBase, size: int | None, generation: int | None = None
) -> None:
    """Atomically creates or replaces an object.

    Args:
        path: The destination.
        stream: The content. It is rewound for each attempt.
        size: The content's length in bytes, or None to upload until the end of `stream`.
        generation: If set, the generation that the object must have; 0 means that it is absent.

    Raises:
        VersionConflictError: The object's generation is not `generation`.
        UserError: The bucket does not exist.
    """

    def upload_stream() -> None:
        blob = get_blob(path)
        blob.chunk_size = CHUNK_BYTES
        blob.upload_from_file(
            stream,
            rewind=True,
            size=size,
            checksum="crc32c",
            if_generation_match=generation,
            retry=RETRY,
        )

    try:
        call_with_retries(path, upload_stream)
    except FileNotFoundError:
        raise create_missing_bucket_error(path) from None


def compare_and_swap(path: str, data: bytes, generation: int) -> bool:
    """Writes `data` if the object has `generation`, where 0 means that it is absent.

    Returns:
        Whether the object now contains `data`.
    """
    try:
        upload(path, io.BytesIO(data), len(data), generation)
    except VersionConflictError:  # A retry conflicts with a first attempt whose response was lost.
        return read_bytes(path) == data
    return True


def remove(path: str, generation: int | None = None) -> None:
    """Deletes the object, unless it is absent or, if `generation` is set, has another one."""
    with suppress(FileNotFoundError, VersionConflictError):
        call_with_retries(
            path, lambda: get_blob(path).delete(if_generation_match=generation, retry=RETRY)
        )


class _RangeReader(io.RawIOBase):
    """Grows its read-ahead during sequential reads, and verifies the checksum of a full pass."""

    def __init__(self, path: str, blob: Any) -> None:
        self._path = path
        self._blob = blob
        self._size: int = blob.size
        self._expected_crc = decode_crc(blob.crc32c)
        self._position = self._block_start = self._checksummed_bytes = self._crc = 0
        self._block = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = (0, self._position, self._size)[whence] + offset
        if position < 0:
            raise OSError(f"Cannot seek to the negative position {position} in {self._path}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch_block(len(buffer))
        offset = self._position - self._block_start
        data = memoryview(self._block)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch_block(self, requested_bytes: int) -> None:
        start = self._position
        is_sequential = start == self._block_start + len(self._block)
        read_ahead_bytes = 4 * len(self._block) if is_sequential else 0
        length = min(max(requested_bytes, read_ahead_bytes, _MIN_READ_BYTES), 4 * CHUNK_BYTES)
        end = min(start + length, self._size) - 1  # Inclusive.
        self._block = b""  # Otherwise each download thread holds two blocks in memory.
        self._block = call_with_retries(
            self._path,
            lambda: self._blob.download_as_bytes(start=start, end=end, checksum=None, retry=RETRY),
        )
        self._block_start = start
        if start == self._checksummed_bytes:
            self._crc = google_crc32c.extend(self._crc, self._block)
            self._checksummed_bytes += len(self._block)
            if self._checksummed_bytes == self._size and self._crc != self._expected_crc:
                raise create_checksum_error(self._path)
