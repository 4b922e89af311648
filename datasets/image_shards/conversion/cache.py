"""The cache of converted datasets, and of the results of each conversion request.

A cached dataset's directory is named after its source's location and its fingerprint, so a change
to the source that does not affect the content adds no directory. Each process holds a shared lock
on the datasets that it has used, which prevents other processes from removing them.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from image_shards import storage
from image_shards.conversion.stratification import Groups
from image_shards.dataset import ImageSpec

MAX_UNUSED_SECONDS = 30 * 24 * 3600
_lock_descriptors: dict[Path, int] = {}


class CachedRequest:
    """The cached results of one request, which are valid while its files' metadata is unchanged.

    Modification times must not affect a dataset, so they are compared here instead.

    Args:
        request: JSON values that identify the source, the options and the output.
        listing_digest: A hash of the source files' names, sizes and modification times.
    """

    def __init__(self, request: Any, listing_digest: str) -> None:
        self._listing_digest = listing_digest
        self._record_path = storage.get_cache_directory() / "conversions" / _hash_json(request)
        self._duplicates_path = storage.get_cache_directory() / "duplicates" / _hash_json(request)

    def read_fingerprint(self) -> str | None:
        """Returns the fingerprint of the last committed conversion of these files."""
        listing_digest, fingerprint, _ = _read_record(self._record_path)
        return fingerprint if listing_digest == self._listing_digest else None

    def write_fingerprint(self, fingerprint: str, cached_name: str | None) -> None:
        """Records a commit, and removes the cached datasets that are superseded or expired.

        Args:
            fingerprint: The committed dataset's fingerprint.
            cached_name: The name of its directory if that is in the cache, and otherwise None.
        """
        *_, previous_name = _read_record(self._record_path)
        with suppress(OSError):  # With a read-only cache, a rerun only takes longer.
            record = [self._listing_digest, fingerprint, cached_name]
            storage.write_bytes(str(self._record_path), json.dumps(record).encode())
            self._duplicates_path.unlink(missing_ok=True)
            if previous_name:
                remove_if_unreferenced(previous_name)
            if cached_name:
                _remove_expired()

    def read_duplicates(self, spec: ImageSpec) -> Groups | None:
        """Returns the groups that an uncommitted conversion stored, to resume without a scan."""
        with suppress(OSError, ValueError, TypeError):
            listing_digest, stored_spec, groups = json.loads(self._duplicates_path.read_bytes())
            if (listing_digest, stored_spec) == (self._listing_digest, spec.to_json()):
                return list(groups)
        return None

    def write_duplicates(self, spec: ImageSpec, groups: Groups) -> None:
        content = json.dumps([self._listing_digest, spec.to_json(), groups])
        with (
            suppress(OSError),
            storage.write_atomically(str(self._duplicates_path), sync=False) as path,
        ):
            Path(path).write_text(content)


def acquire_directory(location: str, fingerprint: str) -> str:
    """Returns a cached dataset's directory, and locks it against removal until exit."""
    directory = _get_root() / f"{_hash_json(location)[:8]}-{fingerprint}"
    with suppress(OSError):  # A read-only cache needs no lock.
        descriptor = _open_lock(directory)
        fcntl.lockf(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)
    return str(directory)


def remove_if_unreferenced(cached_name: str) -> None:
    """Removes a cached dataset, unless a request's record names it or a process has locked it."""
    records = map(_read_record, (storage.get_cache_directory() / "conversions").glob("[!.]*"))
    if all(name != cached_name for *_, name in records):
        _remove_unless_locked(_get_root() / cached_name)


def _read_record(path: Path) -> tuple[str | None, str | None, str | None]:
    """Returns the listing digest, fingerprint and cached name; each None if the file is invalid."""
    try:
        listing_digest, fingerprint, cached_name = json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError):
        return None, None, None
    return listing_digest, fingerprint, cached_name


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _get_root() -> Path:
    return storage.get_cache_directory() / "converted"


def _get_lock_path(directory: Path) -> Path:
    return directory.parent.with_name("converted-locks") / directory.name


def _open_lock(directory: Path) -> int:
    """Reuses one descriptor for each file, since closing any descriptor releases its POSIX lock."""
    path = _get_lock_path(directory)
    if path not in _lock_descriptors or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _lock_descriptors[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    return _lock_descriptors[path]


def _remove_expired() -> None:
    for directory in _get_root().iterdir():
        paths = filter(Path.exists, (directory, _get_lock_path(directory)))
        last_use = max((path.stat().st_mtime for path in paths), default=0)
        if time.time() - last_use > MAX_UNUSED_SECONDS:
            _remove_unless_locked(directory)


def _remove_unless_locked(directory: Path) -> None:
    descriptor = _open_lock(directory)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return
    shutil.rmtree(directory, ignore_errors=True)
    os.close(_lock_descriptors.pop(_get_lock_path(directory)))
