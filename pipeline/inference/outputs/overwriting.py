"""Decides whether `predict` may replace what is at its output path.

A table of predictions looks like a table of labels, and becomes one when somebody corrects it. So
a hidden file beside each output holds its checksum, and only an unchanged output is replaced.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from image_shards import storage
from image_shards.errors import UserError
from image_shards.utils.paths import get_file_name, is_ignored_file
from image_shards.utils.text import format_truncated_list

# Not any name that holds the word: a sample submission is an input, and so may be a label table.
_SUBMISSION_NAME = re.compile(r"(?i)submission[-_ ]?\d*\.csv")


def check_table_output(path: str, overwrite: bool) -> None:
    """Raises UserError unless a file may be written at `path`."""
    if storage.is_directory(path):
        raise UserError(f"--output={path} is a directory. Name a file.")
    if overwrite or not storage.exists(path) or not storage.get_file_info(path).size:
        return
    is_submission = _SUBMISSION_NAME.fullmatch(get_file_name(path))
    if not is_submission and _read_checksum(path) != _compute_checksum([path]):
        raise _create_refusal(path, "already exists")


def check_mask_output(directory: str, overwrite: bool) -> list[str]:
    """Returns the files of an earlier prediction, if they are all that `directory` holds.

    Raises:
        UserError: It is a file, or without `overwrite` it holds other files.
    """
    if storage.exists(directory) and not storage.is_directory(directory):
        raise UserError(f"--output={directory} is a file. Name a directory for the masks.")
    file_names = [f.name for f in storage.list_files(directory) if not is_ignored_file(f.name)]
    paths, checksum = [storage.join(directory, n) for n in file_names], _read_checksum(directory)
    if not paths or (checksum and checksum == _compute_checksum(paths)):
        return paths
    if overwrite:
        return []
    raise _create_refusal(directory, f"already holds {format_truncated_list(file_names, 3)}")


def record_output(output: str, paths: Iterable[str]) -> None:
    """Marks `paths`, the files just written, as the whole content of `output`."""
    if checksum_path := _get_checksum_path(output):
        with suppress(OSError):  # The parent of a mask directory may be read-only.
            storage.write_bytes(checksum_path, _compute_checksum(paths))


def _get_checksum_path(output: str) -> str | None:
    """None for a bucket, which has no parent."""
    path = output.rstrip("/") if storage.is_remote(output) else os.path.abspath(output)
    parent, _, name = path.rpartition("/")
    return None if parent == "gs:/" else f"{parent}/.{name}.sha256"


def _read_checksum(output: str) -> bytes | None:
    path = _get_checksum_path(output)
    return storage.read_bytes(path) if path and storage.exists(path) else None


def _compute_checksum(paths: Iterable[str]) -> bytes:
    checksum = hashlib.sha256()
    for path in sorted(paths):
        with storage.open_read(path) as stream:
            while block := stream.read(2**20):
                checksum.update(block)
    return checksum.hexdigest().encode()


def _create_refusal(output: str, state: str) -> UserError:
    return UserError(
        f"--output={output} {state}, and is not an unchanged output of predict. Choose another "
        "--output, or set --overwrite to replace it."
    )
