"""Reads IDX files, the format of the MNIST family."""

import gzip
import math
import re
import struct
from collections.abc import Iterator
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from image_shards.errors import UserError
from image_shards.sources.archives import check_expansion, translate_corruption_error
from image_shards.sources.base import Source
from image_shards.sources.containers.arrays import (
    append_labeled_examples,
    finalize_classes,
    read_array_batches,
    spool_pixels,
)
from image_shards.sources.file_listing import FileListing, Workspace
from image_shards.storage.byte_ranges import ByteRange, open_range
from image_shards.utils.paths import get_file_name, get_parent_directory

_IMAGES_FILE = re.compile(r"images([-._])idx3(?=[-._]ubyte(\.gz)?$)")
# IDX stores no class names. Fashion-MNIST is identified by the first labels of its two splits.
_FASHION_LABEL_PREFIXES = (
    [9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9],
    [9, 2, 1, 1, 6, 1, 4, 6, 5, 7, 4, 5],
)
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def read_idx_files(listing: FileListing, workspace: Workspace) -> Source | None:
    """Returns the examples of the IDX files in `listing`, or None if it has none.

    Raises:
        UserError: A file is corrupt, or two directories contain files with the same name.
    """
    files = listing.non_image_files
    if not (image_files := list(filter(_IMAGES_FILE.search, files))):
        return None
    source = Source("IDX files", [], used_files={name for name in files if "ubyte" in name})
    # Downloads often contain a file both compressed and not, or under two spellings.
    canonical_files = {_normalize_file_name(name): name for name in files}
    for name in image_files:
        key = _normalize_file_name(name)
        if (canonical_name := canonical_files[key]) != name:
            if _get_dataset_directory(name) != _get_dataset_directory(canonical_name):
                raise UserError(
                    f"{listing.path} contains {name} and {canonical_name}. Set --source to one "
                    "directory."
                )
            continue
        labels = None
        if labels_name := canonical_files.get(key.replace("images-idx3", "labels-idx1")):
            batches = _read_batches(labels_name, files[labels_name])
            labels = [label for batch in batches for label in batch.tolist()]
        images = []
        for batch in _read_batches(name, files[name]):
            # EMNIST stores its images in column-major order.
            images += spool_pixels(batch.mT if "emnist" in name else batch, name, workspace)
        is_fashion = labels is not None and labels[:12] in _FASHION_LABEL_PREFIXES
        class_names = _FASHION_CLASSES.split(",") if is_fashion else []
        append_labeled_examples(source, name, images, labels, class_names)
    finalize_classes(source)
    return source


def _normalize_file_name(path: str) -> str:
    return re.sub(r"[._]", "-", get_file_name(path).removesuffix(".gz"))


def _get_dataset_directory(path: str) -> str:
    """Ignores a directory that an extraction tool named after the file."""
    return get_parent_directory(re.sub(r"[^/]*ubyte/", "", path))


def _read_batches(name: str, file: ByteRange) -> Iterator[NDArray[Any]]:
    with open_range(file) as raw, translate_corruption_error(name):
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if name.endswith(".gz") else raw
        magic = stream.read(4)
        if magic not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError("it is not an IDX file of unsigned bytes")
        rank = magic[3]
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank).ljust(4 * rank))
        check_expansion(name, file.size, math.prod(shape))
        yield from read_array_batches(stream, shape, np.uint8)
        stream.read(1)  # Makes gzip verify its checksum.
