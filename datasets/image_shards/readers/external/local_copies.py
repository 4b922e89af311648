"""Cached copies of the TFRecord files that the loader cannot read by offset.

A compressed file is decompressed. A file with raw pixels of varying shapes or wide dtypes, or with
masks that are not PNG class indices, is transcoded.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

import numpy as np

from image_shards import storage
from image_shards.dataset import SOURCE_SIZE_KEY, ImageSpec
from image_shards.errors import DamagedShardError, ImageDecodeError, UserError
from image_shards.formats import example_proto
from image_shards.formats.example_proto import Features
from image_shards.formats.tfrecord import frame_record, read_records
from image_shards.imaging.decode import load_image, read_header
from image_shards.imaging.encode import encode_png
from image_shards.imaging.masks import MaskCoding, load_mask
from image_shards.readers.external.summary import FileSummary, read_image_file, read_mask_file

_GZIP_OR_ZLIB_HEADER = re.compile(rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]")
_AUTODETECT_WINDOW_BITS = zlib.MAX_WBITS + 32
_CHUNK_BYTES = 2**16


def is_compressed(path: str) -> bool:
    """Whether the file was written with GZIP or ZLIB compression, whatever its name."""
    with storage.open_read(path) as stream:
        if not _GZIP_OR_ZLIB_HEADER.match(stream.read(2)):
            return False
    with suppress(UserError), closing(read_records(path)) as records:
        next(records)  # A record's length can begin with the same bytes.
        return False
    return True


def decompress_file(directory: str, file: storage.FileInfo) -> str:
    """Returns the path of a decompressed copy."""
    path = storage.join(directory, file.name)
    return _get_or_write_copy(path, file, "decompressed", partial(_iterate_decompressed, path))


def transcode_file(
    directory: str, file: storage.FileInfo, summary: FileSummary, mask_coding: MaskCoding | None
) -> str:
    """Returns the path of a copy with encoded images and, with `mask_coding`, PNG index masks."""
    path = storage.join(directory, file.name)

    def iterate_records() -> Iterator[bytes]:
        readable_path = decompress_file(directory, file) if summary["is_compressed"] else path
        for number, record in enumerate(read_records(readable_path, path), 1):
            features = example_proto.parse_example(record)
            try:
                yield frame_record(_transcode_record(features, summary, mask_coding))
            except (ImageDecodeError, ValueError) as error:
                raise UserError(f"Record {number} of {path} is unusable: {error}.") from None

    return _get_or_write_copy(path, file, (summary, mask_coding), iterate_records)


def _get_or_write_copy(
    path: str, file: storage.FileInfo, recipe: object, iterate_chunks: Callable[[], Iterator[bytes]]
) -> str:
    """`recipe` holds everything other than the file's content that the copy depends on."""
    location = path if storage.is_remote(path) else os.path.abspath(path)
    # Directories in `converted` are removed once they have been unused for 30 days.
    directory = storage.get_cache_directory() / "converted" / f"records-{_hash_repr(location)}"
    version = _hash_repr(file[1:])
    copy_path = directory / f"{version}-{_hash_repr(recipe)}"
    if not copy_path.exists():
        for stale_path in directory.glob("[!.]*"):
            if not stale_path.name.startswith(version):
                stale_path.unlink(missing_ok=True)
        with storage.write_atomically(str(copy_path)) as temporary, open(temporary, "wb") as output:
            output.writelines(iterate_chunks())
    with suppress(OSError):
        os.utime(directory)
    return str(copy_path)


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _iterate_decompressed(path: str) -> Iterator[bytes]:
    decompressor = zlib.decompressobj(_AUTODETECT_WINDOW_BITS)
    with storage.open_read(path) as stream:
        while chunk := decompressor.unused_data or stream.read(_CHUNK_BYTES):
            if decompressor.eof:  # A gzip file may have several members.
                decompressor = zlib.decompressobj(_AUTODETECT_WINDOW_BITS)
            try:
                yield decompressor.decompress(chunk)
            except zlib.error as error:
                raise DamagedShardError(path, f"decompression failed ({error})") from None
    if not decompressor.eof:
        raise DamagedShardError(path, "its compressed stream is truncated")


def _transcode_record(
    features: Features, summary: FileSummary, mask_coding: MaskCoding | None
) -> bytes:
    keys = [*summary["label_keys"], *filter(None, [summary["id_key"]])]
    output = {key: features[key] for key in keys}
    image_file = read_image_file(features, summary)
    output[summary["image_key"]] = [image_file]
    if mask_coding:
        size = read_header(image_file).size
        mask_file = read_mask_file(features, summary["mask_key"], size)
        # The image only orients the mask, so its intensity range does not matter.
        spec = ImageSpec(*size, 3, "stretch", intensity_range=(0, 65535))
        mask = load_mask(mask_file, mask_coding, load_image(image_file, spec), spec)
        output |= {summary["mask_key"]: [encode_png(mask)], SOURCE_SIZE_KEY: list(size)}
    return example_proto.join_example(*map(_encode_feature, output, output.values()))


def _encode_feature(key: str, values: list[bytes] | list[int] | list[float]) -> bytes:
    if isinstance(values[0], bytes):
        return example_proto.encode_bytes_feature(key, values[0])
    if isinstance(values[0], float):
        return example_proto.encode_floats_feature(key, np.array(values, "<f4").tobytes())
    return example_proto.encode_integers_feature(key, tuple(values))
