"""Publishes a dataset directory atomically, and resumes an interrupted conversion.

Shard names contain the fingerprint, so new shards are written beside the old ones, and readers
ignore them until `dataset_info.json` is replaced. That replacement is the commit point.
"""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from image_shards import storage
from image_shards.conversion.transaction.committers import create_committer, is_feature_file
from image_shards.conversion.transaction.journal import (
    MANIFEST,
    get_entry_name,
    hash_info_file,
    is_journal_entry,
    is_manifest_entry,
    read_entries,
    scan_directory,
)
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE
from image_shards.storage.base import WriteFunction

_IGNORED_FILES = {".DS_Store", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"}
_DELETE_THREAD_COUNT = 16


@dataclass
class ShardWriter:
    """Appends bytes to one shard.

    Attributes:
        size: The number of bytes written.
        result: JSON data that the caller sets, and that `list_finished_shards` returns.
    """

    _write: WriteFunction
    size: int = 0
    result: dict[str, Any] = field(default_factory=dict)

    def write(self, data: bytes) -> None:
        self._write(data)
        self.size += len(data)


@contextmanager
def open_shard_writer(output: str, fingerprint: str, name: str) -> Iterator[ShardWriter]:
    """Writes one shard and its journal entry, from any process. An exception discards both.

    Args:
        output: The dataset directory.
        fingerprint: The fingerprint of the dataset that the shard belongs to.
        name: The shard's file name.
    """
    # No fsync: a shard that a power failure truncates does not match the size in its entry.
    with storage.open_write_stream(storage.join(output, name)) as write:
        writer = ShardWriter(write)
        yield writer
        entry_path = storage.join(output, get_entry_name(fingerprint, name))
        with storage.write_atomically(entry_path, sync=False) as temporary_path:
            entry = {"size": writer.size, "receipt": writer.result}
            Path(temporary_path).write_text(json.dumps(entry))


def remove_stale_files(output: str, fingerprint: str) -> None:
    """Completes the cleanup of a conversion that was killed after it committed `fingerprint`."""
    scan = scan_directory(output)
    if fingerprint in scan.published_fingerprints and scan.unreferenced_names:
        with DatasetTransaction(output, fingerprint):
            pass


def list_published_files(output: str) -> list[str]:
    """Returns the file names of the dataset in `output`; none unless it is complete."""
    return list(scan_directory(output).published_names)


class DatasetTransaction:
    """A context manager in which one conversion writes shards and commits them.

    Entering it waits for another local conversion to the same directory, and deletes stale files
    if the dataset is already published.

    Args:
        output: The dataset directory, local or on Cloud Storage.
        fingerprint: The fingerprint of the dataset to publish.

    Raises:
        UserError: `output` is not a directory, or contains a file that no conversion wrote.
    """

    def __init__(self, output: str, fingerprint: str) -> None:
        self.output = output
        self.fingerprint = fingerprint
        self._committer = create_committer(output)
        self._scan = scan_directory(output)

    def __enter__(self) -> Self:
        if not self.is_current:
            self._reject_unknown_files()
        self._scan = self._committer.begin(self._scan, self.is_current)
        self._remove_stale_files()
        return self

    def __exit__(self, *_: object) -> None:
        self._committer.close()

    @property
    def is_current(self) -> bool:
        """Whether the latest scan shows this fingerprint's dataset as published and complete."""
        return self.fingerprint in self._scan.published_fingerprints

    def list_finished_shards(self) -> dict[str, dict[str, Any]]:
        """Returns the `ShardWriter.result` of each complete shard of this fingerprint, by name."""
        self._scan = scan_directory(self.output)
        reusable_names = self._committer.get_reusable_names(self._scan)
        entry_names = {
            name: entry_name
            for name in sorted(reusable_names)
            if (entry_name := get_entry_name(self.fingerprint, name)) in reusable_names
        }
        entries = read_entries(self.output, list(entry_names.values()))
        return {
            name: entry["receipt"]
            for name, entry in zip(entry_names, entries, strict=True)
            if entry.get("size") == self._scan.files[name].size
        }

    def check_features(self, files: dict[str, bytes]) -> None:
        """Checks metadata against the old dataset's. `commit` repeats this, after all encoding.

        Args:
            files: The content of the new metadata files, by name.

        Raises:
            UserError: The old dataset has other features or classes.
        """
        for name, data in files.items():
            is_shared = is_feature_file(name) and name in self._scan.files
            if is_shared and storage.read_bytes(storage.join(self.output, name)) != data:
                raise UserError(
                    f"{self.output} contains a dataset with other classes or another image format "
                    f"({name} differs), which cannot be replaced atomically. It is unchanged. "
                    "Name a new output directory, or delete this one first."
                )

    def commit(self, shard_names: Sequence[str], files: dict[str, bytes]) -> None:
        """Publishes the dataset, and then deletes the previous one.

        Args:
            shard_names: The dataset's shards, which `open_shard_writer` has written.
            files: The content of the metadata files by name, including `dataset_info.json`.

        Raises:
            UserError: A shard is missing, another conversion committed first, or
                `check_features` fails. The published dataset is unchanged.
        """
        finished_shards = self.list_finished_shards()
        if missing_names := [name for name in shard_names if name not in finished_shards]:
            raise self._create_conflict_error(missing_names[0])
        self.check_features(files)
        sizes = {name: self._scan.files[name].size for name in shard_names}
        sizes |= {name: len(data) for name, data in files.items()}
        manifest = {"info": hash_info_file(files[INFO_FILE]), "sizes": sizes}
        storage.write_bytes(
            storage.join(self.output, get_entry_name(self.fingerprint, MANIFEST)),
            json.dumps(manifest, sort_keys=True).encode(),
        )
        for name in sorted(files, key=lambda name: name == INFO_FILE):
            if not self._committer.write_metadata(name, files[name]):
                raise self._create_conflict_error(name)
        self._scan = scan_directory(self.output)
        self._remove_stale_files()

    def _create_conflict_error(self, name: str) -> UserError:
        return UserError(
            f"{storage.join(self.output, name)} was modified concurrently, probably by another "
            "conversion. This conversion was not published. Run it again, or name another output."
        )

    def _reject_unknown_files(self) -> None:
        for name in self._scan.files:
            is_ignored = not _IGNORED_FILES.isdisjoint(name.split("/"))
            if name not in self._scan.journaled_names and not is_ignored:
                raise UserError(
                    f"The output {self.output} contains {name}, which no conversion wrote. "
                    "Nothing was changed. Name a new or empty directory, or move that file."
                )

    def _remove_stale_files(self) -> None:
        if not self.is_current:
            return
        stale_names = set(self._committer.get_stale_names(self._scan))
        entries = set(filter(is_journal_entry, stale_names))
        manifests = set(filter(is_manifest_entry, entries))
        shard_entries = entries - manifests - self._committer.get_retained_entries(self._scan)
        # Each file is deleted before the entry that records it, so a kill leaves none unjournaled.
        with ThreadPoolExecutor(_DELETE_THREAD_COUNT) as executor:
            for names in (stale_names - entries, shard_entries, manifests):
                files = [self._scan.files[name] for name in names]
                list(executor.map(self._committer.remove_file, files))
