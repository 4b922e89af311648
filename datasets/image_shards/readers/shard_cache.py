"""Local copies of shards on Cloud Storage, within a limit on the disk space that they take."""

import fcntl
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from image_shards import storage
from image_shards.dataset import Shard
from image_shards.errors import UserError
from image_shards.readers.memory_map import create_memory_file
from image_shards.resolve import resolve_uri
from image_shards.storage.gcs import KAGGLE_MIRROR_PREFIX
from image_shards.storage.gcs.credentials import load_google_credentials
from image_shards.utils.console import create_progress_bar

_RESERVED_DISK_BYTES = 5 * 10**9  # For checkpoints and other files on the same disk.
_lock = threading.Lock()


class ShardFile:
    """A shard that can be opened at `path` for the lifetime of this object.

    Attributes:
        is_temporary: The file has no name, so it is deleted with this object or at process exit.
        disk_bytes: The bytes that it counts toward the cache's limit.
    """

    def __init__(self, path: str, is_temporary: bool = False, disk_bytes: int = 0) -> None:
        self.path = os.path.abspath(path)
        self.is_temporary, self.disk_bytes = is_temporary, disk_bytes
        if disk_bytes:
            _files_in_use.add(self)


_files_in_use: weakref.WeakSet[ShardFile] = weakref.WeakSet()


def fetch_shards(shards: Sequence[Shard]) -> list[ShardFile] | None:
    """Returns a local file for each shard, or None if the remote ones exceed the cache's limit.

    Copies stay in the cache for later runs, until other shards need the space.
    """
    paths = sorted({shard.path for shard in shards if storage.is_remote(shard.path)})
    if not paths:
        return [ShardFile(shard.path) for shard in shards]
    from image_shards.storage.gcs import client as gcs_client
    from image_shards.storage.gcs import objects as gcs

    pool = ThreadPoolExecutor(gcs_client.THREAD_COUNT)
    try:
        metadata = dict(zip(paths, pool.map(gcs.fetch_metadata, paths), strict=True))
        # Named by content, so a replaced shard is fetched again and a moved one is not.
        local_paths = {
            path: _get_cache_directory()
            / f"{gcs.decode_crc(entry.crc32c):08x}-{entry.size}-{path.split('/')[-1]}"
            for path, entry in metadata.items()
        }
        with _lock:
            with suppress(OSError):
                _acquire_shared_lock(_get_cache_directory())
            if not _reserve_space({str(local_paths[path]): metadata[path].size for path in paths}):
                return None
            files = {p: ShardFile(str(local_paths[p]), disk_bytes=metadata[p].size) for p in paths}
        if missing_paths := [path for path in paths if not local_paths[path].exists()]:
            with create_progress_bar(
                "Fetching", len(missing_paths), unit=" shards"
            ) as progress_bar:
                for _ in pool.map(lambda path: storage.copy(path, files[path].path), missing_paths):
                    progress_bar.update()
    except FileNotFoundError as error:
        raise _translate_missing_object(error) from None
    finally:
        pool.shutdown(cancel_futures=True)
    return [files.get(shard.path) or ShardFile(shard.path) for shard in shards]


def fetch_temporary_copy(shard: Shard) -> ShardFile:
    """Downloads a remote shard to the cache's disk or, if that is at its limit, to memory."""
    if not storage.is_remote(shard.path):
        return ShardFile(shard.path)
    from image_shards.storage.gcs import objects as gcs

    with _lock:
        # Only Linux has files in memory, and paths by which worker processes can open them.
        is_linux = sys.platform == "linux"
        is_on_disk = _reserve_space({"": shard.size_bytes}) or not is_linux
        if is_on_disk:
            with tempfile.TemporaryFile(dir=_get_cache_directory()) as unnamed_file:
                descriptor = os.dup(unnamed_file.fileno())
        else:
            descriptor = create_memory_file()
        directory = f"/proc/{os.getpid()}/fd" if is_linux else "/dev/fd"
        file = ShardFile(f"{directory}/{descriptor}", True, shard.size_bytes * is_on_disk)
    weakref.finalize(file, os.close, descriptor).atexit = False
    try:
        gcs.download(shard.path, file.path)
    except FileNotFoundError as error:
        raise _translate_missing_object(error) from None
    os.lseek(descriptor, 0, os.SEEK_SET)  # /dev/fd shares the position.
    return file


def renew_access(data: str) -> None:
    """Makes `data` readable again after a read error, or raises a UserError with the remedy."""
    load_google_credentials.cache_clear()
    if not storage.exists(resolve_uri(data)):
        raise UserError(f"{data} no longer exists. Restore it, or set --data to its new path.")


def _reserve_space(sizes: dict[str, int]) -> bool:
    """Evicts the oldest unused copies until files of these sizes fit. False if they cannot."""
    directory = _get_cache_directory()
    required_sizes = {file.path: file.disk_bytes for file in list(_files_in_use)} | sizes
    stats = {}
    for path in directory.glob("[!.]*"):
        with suppress(FileNotFoundError):  # Another process has evicted it.
            stats[str(path)] = path.stat()
    evictable = sorted(stats.keys() - required_sizes.keys(), key=lambda path: stats[path].st_mtime)
    evictable_bytes = sum(stats[path].st_size for path in evictable)
    new_bytes = sum(size for path, size in sizes.items() if path not in stats)
    if not new_bytes:
        return True
    if not storage.is_writable(directory):
        return False
    free_bytes = shutil.disk_usage(directory).free - _RESERVED_DISK_BYTES
    excess_bytes = max(
        sum(required_sizes.values()) + evictable_bytes - _get_limit_bytes(), new_bytes - free_bytes
    )
    if excess_bytes > evictable_bytes or (
        excess_bytes > 0 and _is_used_by_another_process(directory)
    ):
        return False
    for evicted_path in evictable:
        if excess_bytes > 0:
            Path(evicted_path).unlink(missing_ok=True)
            excess_bytes -= stats[evicted_path].st_size
    return True


@cache
def _acquire_shared_lock(directory: Path) -> int:
    """Prevents eviction by other processes until this one exits. Returns the descriptor."""
    directory.mkdir(parents=True, exist_ok=True)
    fcntl.flock(descriptor := os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    return descriptor


def _is_used_by_another_process(directory: Path) -> bool:
    descriptor = _acquire_shared_lock(directory)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return False


def _get_cache_directory() -> Path:
    return Path(os.path.abspath(storage.get_cache_directory()), "shards")


def _get_limit_bytes() -> float:
    limit = os.environ.get("SHARDLINE_FETCH_GB") or "inf"
    try:
        return float(limit) * 1e9
    except ValueError:
        raise UserError(f"SHARDLINE_FETCH_GB must be a number, not {limit!r}.") from None


def _translate_missing_object(error: FileNotFoundError) -> Exception:
    from image_shards.storage.gcs import client as gcs_client

    is_kaggle_copy = str(error.filename).startswith(KAGGLE_MIRROR_PREFIX)
    return gcs_client.create_expired_error(error.filename) if is_kaggle_copy else error
