"""Properties of the machine that the process runs on."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

# These run threads, so a forked child could inherit a held lock and deadlock.
_FORK_UNSAFE_MODULES = ("tensorflow", "jax", "torch", "grpc", "aiohttp", "ipykernel")
# For cgroup v2 and v1: the file with the limit, and the key in `memory.stat` of anonymous memory.
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)


def can_fork() -> bool:
    """Returns whether this process can safely fork worker processes."""
    return sys.platform == "linux" and not any(name in sys.modules for name in _FORK_UNSAFE_MODULES)


def get_core_count() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def get_available_bytes() -> int:
    """Returns the memory that this process can still use, within its container's limit."""
    import psutil

    available_bytes = int(psutil.virtual_memory().available)
    for limit_path, key in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # Absent, or "max".
            usage = dict(
                map(str.split, limit_path.with_name("memory.stat").read_text().splitlines())
            )
            available_bytes = min(available_bytes, int(limit_path.read_text()) - int(usage[key]))
    return available_bytes


def detect_notebook_platform() -> Literal["colab", "kaggle"] | None:
    """Returns the hosted notebook service that runs this process, if any."""
    # Kaggle's image is built on Colab's and inherits its variables, so Kaggle is checked first.
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else None
