"""Writes files off the training thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class AsyncWriter:
    """Runs one write at a time on a background thread, after `verify_lock` has passed."""

    def __init__(self, verify_lock: Callable[[], None]) -> None:
        self._verify_lock = verify_lock
        self._executor = ThreadPoolExecutor(1, "shardline-write")
        self._pending: Future[None] | None = None

    def is_idle(self) -> bool:
        return not self._pending or self._pending.done()

    def wait(self) -> None:
        """Raises the last write's error, if it has failed."""
        if self._pending:
            self._pending.result()

    def submit(self, write: Callable[[], None]) -> None:
        """Waits for the previous write, so that pending data never accumulates."""

        def write_if_locked() -> None:
            self._verify_lock()
            write()

        self.wait()
        self._pending = self._executor.submit(write_if_locked)

    def close(self) -> None:
        """Waits for the pending write, and ignores its error."""
        self._executor.shutdown()
