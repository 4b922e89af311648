"""Concurrency control for the writers of one dataset directory, on a disk and on Cloud Storage."""

import fcntl
import os
from collections.abc import Set
from contextlib import ExitStack
from typing import Protocol

from image_shards import storage
from image_shards.conversion.transaction.journal import (
    JOURNAL_DIRECTORY,
    LOCK_FILE,
    MANIFEST,
    DirectoryScan,
    get_entry_name,
    is_journal_entry,
    parse_entry_name,
    scan_directory,
)
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE
from image_shards.storage.local import remove_temporary_directories
from image_shards.utils.console import logger


class Committer(Protocol):
    """The steps of a transaction that depend on the storage backend."""

    def begin(self, scan: DirectoryScan, is_current: bool) -> DirectoryScan:
        """Starts the transaction, and returns the scan that it is based on.

        Args:
            scan: A scan from just before this call.
            is_current: Whether `scan` shows the transaction's dataset as published.
        """

    def close(self) -> None:
        """Releases what `begin` acquired."""

    def get_stale_names(self, scan: DirectoryScan) -> Set[str]:
        """Returns the journaled files that no writer can publish any more."""

    def get_reusable_names(self, scan: DirectoryScan) -> Set[str]:
        """Returns the files that no other writer may delete."""

    def get_retained_entries(self, scan: DirectoryScan) -> Set[str]:
        """Returns the stale journal entries that must stay, because of a concurrent writer."""

    def write_metadata(self, name: str, data: bytes) -> bool:
        """Writes a metadata file. Returns False if a concurrent writer's file conflicts with it."""

    def remove_file(self, file: storage.FileInfo) -> None:
        """Deletes a scanned file, unless a concurrent writer has replaced it."""


def create_committer(directory: str) -> Committer:
    """Returns the committer for the backend of `directory`."""
    return GcsCommitter(directory) if storage.is_remote(directory) else LocalCommitter(directory)


def is_feature_file(name: str) -> bool:
    """Returns whether TFDS fixes `name`, so that the old and the new dataset share the file."""
    return name == "features.json" or name.endswith(".labels.txt")


class LocalCommitter:
    """Serializes writers with a file lock, which the kernel releases when its holder dies."""

    def __init__(self, directory: str) -> None:
        if os.path.isfile(directory):
            raise UserError(f"The output {directory} is a file. Name a new or empty directory.")
        if "://" in directory:
            raise UserError(f"The output {directory} must be a local directory or a gs:// path.")
        self._directory = directory
        self._exit_stack = ExitStack()

    def begin(self, scan: DirectoryScan, is_current: bool) -> DirectoryScan:
        if is_current and not scan.unreferenced_names:
            return scan  # Nothing will be written, so the directory may be read-only.
        self._acquire_lock()
        remove_temporary_directories(self._directory)
        remove_temporary_directories(storage.join(self._directory, JOURNAL_DIRECTORY))
        return scan_directory(self._directory)

    def close(self) -> None:
        self._exit_stack.close()

    def get_stale_names(self, scan: DirectoryScan) -> Set[str]:
        return scan.unreferenced_names

    def get_reusable_names(self, scan: DirectoryScan) -> Set[str]:
        return scan.files.keys()

    def get_retained_entries(self, scan: DirectoryScan) -> Set[str]:
        return frozenset()

    def write_metadata(self, name: str, data: bytes) -> bool:
        storage.write_bytes(storage.join(self._directory, name), data)
        return True

    def remove_file(self, file: storage.FileInfo) -> None:
        storage.remove(storage.join(self._directory, file.name))

    def _acquire_lock(self) -> None:
        lock_path = storage.join(self._directory, LOCK_FILE)
        os.makedirs(os.path.dirname(lock_path), exist_ok=True)
        lock_file = self._exit_stack.enter_context(open(lock_path, "w"))  # noqa: SIM115
        # Unlike flock, lockf is not inherited by workers, which may outlive a killed parent.
        try:
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            logger.info(f"Waiting for another conversion to {self._directory} to end.")
            fcntl.lockf(lock_file, fcntl.LOCK_EX)


class GcsCommitter:
    """Uses optimistic concurrency, since Cloud Storage has no lock that a kill releases.

    A writer may replace only the generation of `dataset_info.json` that it scanned at its start.
    An unreferenced file that is older than the current `dataset_info.json` can therefore never be
    published: any writer may delete it, and none reuses it.
    """

    def __init__(self, directory: str) -> None:
        from image_shards.storage.gcs import objects

        self._objects = objects
        self._directory = directory
        self._base_generation = 0

    def begin(self, scan: DirectoryScan, is_current: bool) -> DirectoryScan:
        self._base_generation = scan.info_version
        return scan

    def close(self) -> None:
        """There is no lock to release."""

    def get_stale_names(self, scan: DirectoryScan) -> Set[str]:
        names = scan.unreferenced_names
        return {name for name in names if scan.files[name].version < scan.info_version}

    def get_reusable_names(self, scan: DirectoryScan) -> Set[str]:
        return scan.files.keys() - self.get_stale_names(scan)

    def get_retained_entries(self, scan: DirectoryScan) -> Set[str]:
        stale_names = self.get_stale_names(scan)

        def may_have_late_upload(entry_name: str) -> bool:
            """Whether the entry's shard was uploaded after the commit, or still may be."""
            fingerprint, name = parse_entry_name(entry_name)
            has_manifest = get_entry_name(fingerprint, MANIFEST) in scan.files
            return name not in stale_names and (name in scan.files or not has_manifest)

        return set(filter(may_have_late_upload, filter(is_journal_entry, stale_names)))

    def write_metadata(self, name: str, data: bytes) -> bool:
        path = storage.join(self._directory, name)
        if name == INFO_FILE:
            return self._objects.compare_and_swap(path, data, self._base_generation)
        if is_feature_file(name):
            return self._objects.compare_and_swap(path, data, generation=0)
        storage.write_bytes(path, data)
        return True

    def remove_file(self, file: storage.FileInfo) -> None:
        self._objects.remove(storage.join(self._directory, file.name), file.version)
