"""Reads the binary versions of CIFAR-10 and CIFAR-100."""

import re

import numpy as np

from image_shards.formats.table import decode_text
from image_shards.sources.archives import translate_corruption_error
from image_shards.sources.base import Source
from image_shards.sources.containers.arrays import (
    append_labeled_examples,
    finalize_classes,
    read_array_batches,
    spool_pixels,
)
from image_shards.sources.file_listing import FileListing, Workspace
from image_shards.storage.byte_ranges import open_range, read_range
from image_shards.utils.paths import get_file_name
from image_shards.utils.text import normalize_class_name

_BATCH_FILE = re.compile(r"(?:^|/)(?:(data_batch_\d+|test_batch)|train|test)\.bin$")
_IMAGE_BYTES = 3 * 32 * 32


def read_cifar_batches(listing: FileListing, workspace: Workspace) -> Source | None:
    """Returns the examples of the CIFAR batches in `listing`, or None if it has none.

    Raises:
        UserError: A batch is truncated.
    """
    files = listing.non_image_files
    if not (batch_names := list(filter(_BATCH_FILE.search, files))):
        return None
    source = Source("CIFAR batches", [])
    for name in batch_names:
        is_cifar10 = "_batch" in get_file_name(name)
        row_bytes = _IMAGE_BYTES + (1 if is_cifar10 else 2)  # CIFAR-100: coarse and fine labels.
        images, labels = [], []
        with open_range(files[name]) as stream, translate_corruption_error(name):
            row_count, remainder = divmod(files[name].size, row_bytes)
            if remainder:
                raise ValueError(f"its size is not a multiple of {row_bytes} bytes")
            for batch in read_array_batches(stream, (row_count, row_bytes), np.uint8):
                labels += batch[:, -_IMAGE_BYTES - 1].tolist()
                pixels = batch[:, -_IMAGE_BYTES:].reshape(-1, 3, 32, 32)
                images += spool_pixels(pixels, name, workspace)
        prefix = name.removesuffix(get_file_name(name))
        names_path = prefix + ("batches.meta.txt" if is_cifar10 else "fine_label_names.txt")
        text = decode_text(read_range(files[names_path])) if names_path in files else ""
        class_names = list(filter(None, map(normalize_class_name, text.splitlines())))
        append_labeled_examples(source, name, images, labels, class_names)
        source.used_files |= {name, names_path, prefix + "coarse_label_names.txt"}
    finalize_classes(source)
    return source
