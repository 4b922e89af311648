"""Keeps runs on the persistent storage of Colab and Kaggle."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from image_shards import storage
from image_shards.utils.console import logger
from image_shards.utils.platform import detect_notebook_platform

_PERSISTENT_DIRECTORIES = {"colab": "/content/drive", "kaggle": "/kaggle/working"}


def warn_if_output_is_ephemeral(run: str) -> None:
    """Logs a warning if the directory `run` will be erased when the notebook's session ends."""
    platform = detect_notebook_platform()
    if not platform or storage.is_remote(run):
        return
    persistent_directory = _PERSISTENT_DIRECTORIES[platform]
    # Unmounted, Drive's path is only a directory on the session's disk.
    is_mounted = platform == "kaggle" or Path(persistent_directory).is_mount()
    if not (is_mounted and Path(run).resolve().is_relative_to(persistent_directory)):
        first_step = "" if is_mounted else "mount Drive and "
        logger.warning(
            f"{run} will be erased when this session ends. To keep it, {first_step}set --output "
            f"to a directory below {persistent_directory}, or on gs://."
        )


def remove_permanently(path: str) -> None:
    """Deletes the file at `path`, if it exists, without leaving its content in Drive's Trash.

    Colab's Drive mount moves a deleted file to the Trash, where it counts against the quota. On
    Colab the file is therefore truncated first, unless another name links to the same content.
    """
    if detect_notebook_platform() == "colab" and not storage.is_remote(path):
        with suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) and status.st_nlink <= 1:
                os.truncate(path, 0)
    storage.remove(path)
