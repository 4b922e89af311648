"""The logger and the progress bars, which both write to standard error."""

import logging
import sys
import threading
from typing import Any

from tqdm import tqdm


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    """tqdm's own lock is for several processes, and starts a helper process to track it."""

    _lock = threading.RLock()


class _ProgressAwareHandler(logging.Handler):
    """Writes log records without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _ProgressBar.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("shardline")
if not logger.handlers:  # The caller may have configured the logger before this import.
    logger.addHandler(_ProgressAwareHandler())
    logger.propagate = False  # Notebooks give the root logger a handler, which would repeat lines.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def create_progress_bar(
    label: str,
    total: int | None,
    unit: str = " images",
    initial: int = 0,
    delay: float = 0,
    disable: bool = False,
) -> "tqdm[Any]":
    """Returns a tqdm progress bar, which is displayed only if the logger's level includes INFO.

    Args:
        label: The text before the bar.
        total: The expected number of items, if it is known.
        unit: The name of the items, with a leading space.
        initial: The number of items that are already complete.
        delay: The number of seconds before the bar is first displayed.
        disable: Whether to display nothing.
    """
    interval = 0.2 if sys.stderr.isatty() else 5.0  # Logs and notebook cells keep every redraw.
    return _ProgressBar(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        mininterval=interval,
        delay=delay,
        disable=disable or not logger.isEnabledFor(logging.INFO),
        file=sys.stderr,
    )
