"""A checksum inside a Keras weights file, since HDF5 itself does not detect altered values."""

import google_crc32c
import h5py

_ATTRIBUTE = "shardline_crc32c"


def add_checksum(path: str) -> None:
    with h5py.File(path, "r+") as file:
        file.attrs[_ATTRIBUTE] = _compute_checksum(file)


def is_intact(path: str) -> bool:
    """A file with no checksum, as Keras itself writes it, need only be readable."""
    try:
        with h5py.File(path, "r") as file:
            checksum = _compute_checksum(file)
            return bool(file.attrs.get(_ATTRIBUTE, checksum) == checksum)
    except (OSError, RuntimeError, KeyError, ValueError, TypeError):
        return False


def _compute_checksum(file: h5py.File) -> int:
    checksum = 0

    def add_item(name: str, item: h5py.HLObject) -> None:
        nonlocal checksum
        if isinstance(item, h5py.Dataset):
            checksum = google_crc32c.extend(checksum, name.encode() + item[...].tobytes())

    file.visititems(add_item)
    return checksum
