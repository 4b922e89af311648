"""Exclusive write access to a run directory, on a disk or on Cloud Storage."""

import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.engines.base import Engine

LOCK_FILE = ".lock"
RENEWAL_SECONDS = 10.0
LEASE_SECONDS = 60.0
POLL_SECONDS = 1.0


@contextmanager
def lock_directories(engine: Engine, directories: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Locks `directories` for the chief, which is the only host that writes.

    Yields:
        A function to call before each write. It raises a UserError if a lock has been lost.

    Raises:
        UserError: On every host, if a live process holds one of the locks.
    """
    locks: list[_FileLock | _Lease] = []

    def verify_locks() -> None:
        for lock in locks:
            lock.verify()

    try:
        engine.barrier()  # The first collective has a timeout, so it must not wait for a lease.
        failure = None
        try:
            for directory in directories if engine.is_chief else ():
                locks.append((_Lease if storage.is_remote(directory) else _FileLock)(directory))
        except (UserError, OSError) as error:
            failure = error
        if failure := engine.all_gather_object(failure)[0]:
            raise failure
        yield verify_locks
    finally:
        for lock in reversed(locks):
            lock.release()


def _create_conflict_error(directory: str) -> UserError:
    return UserError(
        f"Another training is writing to {directory}. Wait for it to end, or set another --output."
    )


class _FileLock:
    """The kernel releases it when the process dies."""

    def __init__(self, directory: str) -> None:
        self._path = Path(directory, LOCK_FILE).absolute()
        self._created_directories = [path for path in self._path.parents if not path.exists()]
        while not self._try_lock(directory):
            pass

    def _try_lock(self, directory: str) -> bool:
        """False if the previous holder removed the file between opening and locking."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        is_locked = False
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = self._is_linked()
        except BlockingIOError:
            raise _create_conflict_error(directory) from None
        finally:
            if not is_locked:
                os.close(self._descriptor)
        return is_locked

    def _is_linked(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except FileNotFoundError:
            return False

    def verify(self) -> None:
        if not self._is_linked():
            raise UserError(
                f"{self._path} was removed or replaced during training, so another training may "
                "be writing there. This one has stopped. Run it again, or set another --output."
            )

    def release(self) -> None:
        with suppress(OSError):
            if self._is_linked():
                self._path.unlink()
                for directory in self._created_directories:
                    directory.rmdir()  # Fails unless the run wrote nothing.
        os.close(self._descriptor)


class _Lease:
    """An object that its holder keeps rewriting, since Cloud Storage cannot detect a dead client.

    A contender watches the object's generation, so the machines' clocks need not agree.
    """

    def __init__(self, directory: str) -> None:
        from image_shards.storage.gcs import objects as gcs

        self._directory, self._path = directory, storage.join(directory, LOCK_FILE)
        self._content = json.dumps(
            {"machine": _identify_machine(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        ).encode()
        if not gcs.compare_and_swap(self._path, self._content, self._wait_until_free()):
            raise _create_conflict_error(directory)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_periodically, daemon=True)
        self._renewer.start()

    def _read_state(self) -> tuple[int, bytes]:
        """The object's generation and content; generation 0 if it does not exist."""
        try:
            return storage.get_file_info(self._path).version, storage.read_bytes(self._path)
        except FileNotFoundError:
            return 0, b""

    def _wait_until_free(self) -> int:
        """Returns the generation that may be replaced."""
        generation, content = self._read_state()
        if not generation or _is_holder_dead(content):
            return generation
        logger.info(
            f"{self._directory} is locked. Waiting up to {LEASE_SECONDS:g} s for that to expire."
        )
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            if not (current_generation := self._read_state()[0]):
                return 0
            if current_generation != generation:
                raise _create_conflict_error(self._directory)
        return generation

    def _renew_periodically(self) -> None:
        from image_shards.storage.gcs import objects as gcs

        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(UserError, OSError):  # An outage. `verify` detects any takeover.
                generation, content = self._read_state()
                if content == self._content:
                    gcs.compare_and_swap(self._path, content, generation)

    def verify(self) -> None:
        if self._read_state()[1] != self._content:
            raise UserError(
                f"Another training took over {self._directory} after this one did not renew "
                f"{LOCK_FILE} for {LEASE_SECONDS:g} s, or that file was removed. This one has "
                "stopped. Run it again, or set another --output."
            )

    def release(self) -> None:
        from image_shards.storage.gcs import objects as gcs

        self._released.set()
        self._renewer.join()
        with suppress(UserError, OSError):  # It then expires.
            generation, content = self._read_state()
            if content == self._content:
                gcs.remove(self._path, generation)


def _identify_machine() -> list[Any]:
    """Equal for two processes only if they see the same process ids."""
    identity: list[Any] = [socket.gethostname(), psutil.boot_time()]
    with suppress(OSError):
        identity.append(os.readlink("/proc/self/ns/pid"))
    return identity


def _is_holder_dead(content: bytes) -> bool:
    """Known only for a holder on this machine, whose lease then need not expire."""
    try:
        holder = json.loads(content)
        return holder["machine"] == _identify_machine() and not psutil.pid_exists(holder["pid"])
    except (ValueError, KeyError, TypeError):
        return False
