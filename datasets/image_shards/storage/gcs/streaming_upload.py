"""Uploads a file while it is being written."""

import io
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from image_shards.storage.base import WriteFunction
from image_shards.storage.gcs import objects
from image_shards.storage.local import translate_disk_full_error


@contextmanager
def open_upload(path: str) -> Iterator[WriteFunction]:
    """Starts an upload to `path`. The object is created only if the block raises no exception.

    The data is spooled to an unnamed temporary file, so writes never block on the network, a
    failed upload can restart, and a killed process leaves no file.

    Yields:
        A function that appends bytes. It raises the upload's error, if that has failed.
    """
    with (
        translate_disk_full_error(tempfile.gettempdir()),
        tempfile.TemporaryFile() as spool_file,
        ThreadPoolExecutor(1) as executor,
    ):
        reader = _SpoolReader(spool_file.fileno())
        upload = executor.submit(objects.upload, path, reader, None)

        def write(data: bytes) -> None:
            if upload.done():
                upload.result()  # An upload that ends before its input has failed.
            spool_file.write(data)
            if spool_file.tell() - reader.available_bytes >= objects.CHUNK_BYTES:
                spool_file.flush()
                reader.set_available_bytes(spool_file.tell())

        try:
            yield write
            spool_file.flush()
            reader.set_available_bytes(spool_file.tell(), is_complete=True)
            upload.result()
        finally:
            reader.cancel()


class _SpoolReader(io.RawIOBase):
    """Blocks until a read can be satisfied in full, because a short read ends the upload."""

    def __init__(self, descriptor: int) -> None:
        self.available_bytes = 0
        self._descriptor = descriptor
        self._position = 0
        self._is_complete = self._is_canceled = False
        self._condition = threading.Condition()

    def set_available_bytes(self, byte_count: int, is_complete: bool = False) -> None:
        with self._condition:
            self.available_bytes, self._is_complete = byte_count, is_complete
            self._condition.notify()

    def cancel(self) -> None:
        with self._condition:
            self._is_canceled = True
            self._condition.notify()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position)[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._position + size
        with self._condition:
            self._condition.wait_for(
                lambda: self._is_canceled or self._is_complete or self.available_bytes >= end
            )
            if self._is_canceled:
                raise InterruptedError("the upload was canceled")
        data = os.pread(self._descriptor, size, self._position)
        self._position += len(data)
        return data
