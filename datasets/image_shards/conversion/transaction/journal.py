"""The journal of a dataset directory, and a scan of the directory against it.

`.shardline/<fingerprint>.<name>.json` is written before the file `name` appears. A shard's entry
holds its size and its encoder's result. The `manifest` entry holds the size of each file of the
dataset, and the hash of its `dataset_info.json`. The journal therefore shows which files a
conversion may delete, and which shards an interrupted conversion finished.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from image_shards import storage
from image_shards.formats.manifest import INFO_FILE

JOURNAL_DIRECTORY = ".shardline"
LOCK_FILE = f"{JOURNAL_DIRECTORY}/lock"
MANIFEST = "manifest"


def get_entry_name(fingerprint: str, file_name: str) -> str:
    """Returns the name of the journal entry for `file_name`, relative to the dataset directory."""
    return f"{JOURNAL_DIRECTORY}/{fingerprint}.{file_name}.json"


def parse_entry_name(entry_name: str) -> tuple[str, str]:
    """Returns the fingerprint and the file name that `get_entry_name` was given."""
    stem = entry_name.removeprefix(f"{JOURNAL_DIRECTORY}/").removesuffix(".json")
    fingerprint, _, file_name = stem.partition(".")
    return fingerprint, file_name


def is_journal_entry(name: str) -> bool:
    """Returns whether the relative path `name` is in the journal's directory."""
    return name.startswith(f"{JOURNAL_DIRECTORY}/")


def is_manifest_entry(name: str) -> bool:
    """Returns whether the relative path `name` is the manifest of some fingerprint."""
    return is_journal_entry(name) and name.endswith(f".{MANIFEST}.json")


def hash_info_file(content: bytes) -> str:
    """Returns the hash by which a manifest identifies its `dataset_info.json`."""
    return hashlib.sha256(content).hexdigest()


def read_entries(directory: str, entry_names: list[str]) -> list[dict[str, Any]]:
    """Returns the content of each entry; an empty dictionary for a missing or truncated one."""
    entries = []
    for data in storage.read_many([storage.join(directory, name) for name in entry_names]):
        try:
            entries.append({} if isinstance(data, OSError) else json.loads(data))
        except ValueError:  # Truncated by a power failure.
            entries.append({})
    return entries


@dataclass(frozen=True)
class DirectoryScan:
    """A snapshot of a dataset directory. All names are relative to that directory.

    Attributes:
        files: Every file, by name.
        journaled_names: The journal's entries, and the files that they record.
        unreferenced_names: The existing journaled files that are not part of the published dataset.
        published_names: The files of the published dataset, if it is complete.
        published_fingerprints: The fingerprint of the published dataset, if it is complete.
    """

    files: Mapping[str, storage.FileInfo]
    journaled_names: frozenset[str]
    unreferenced_names: frozenset[str]
    published_names: tuple[str, ...]
    published_fingerprints: frozenset[str]

    @property
    def info_version(self) -> int:
        """The version of `dataset_info.json`, or 0 if it does not exist."""
        return self.files[INFO_FILE].version if INFO_FILE in self.files else 0


def scan_directory(directory: str) -> DirectoryScan:
    """Lists `directory`, which need not exist, and classifies its files by the journal."""
    files = {file.name: file for file in storage.list_files(directory)}
    entry_names = list(filter(is_journal_entry, files))
    manifest_names = list(filter(is_manifest_entry, entry_names))
    has_info = bool(manifest_names) and INFO_FILE in files
    info = storage.read_bytes(storage.join(directory, INFO_FILE)) if has_info else b""

    journaled_names = {*entry_names, *(parse_entry_name(name)[1] for name in entry_names)}
    referenced_names = {LOCK_FILE}
    published_names: list[str] = []
    published_fingerprints = set()
    manifests = read_entries(directory, manifest_names)
    for manifest_name, manifest in zip(manifest_names, manifests, strict=True):
        sizes = manifest.get("sizes", {})
        journaled_names |= sizes.keys()
        if manifest.get("info") != hash_info_file(info):
            continue
        fingerprint = parse_entry_name(manifest_name)[0]
        referenced_names |= {manifest_name, *sizes}
        referenced_names |= {get_entry_name(fingerprint, name) for name in sizes}
        if all(name in files and files[name].size == size for name, size in sizes.items()):
            published_names = sorted(sizes)
            published_fingerprints.add(fingerprint)
    return DirectoryScan(
        files=files,
        journaled_names=frozenset(journaled_names),
        unreferenced_names=frozenset((journaled_names - referenced_names) & files.keys()),
        published_names=tuple(published_names),
        published_fingerprints=frozenset(published_fingerprints),
    )
