"""Reads every record once, since only a full pass gives exact counts and classes."""

import hashlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, cast

from image_shards import storage
from image_shards.dataset import RecordOptions
from image_shards.errors import ImageDecodeError, UserError
from image_shards.formats.example_proto import Features, parse_example
from image_shards.formats.tfrecord import read_records
from image_shards.imaging.decode import read_header
from image_shards.imaging.masks import MAX_VALUE_COUNT, find_distinct_values
from image_shards.imaging.pillow_io import get_orientation, open_image
from image_shards.readers.external import raw_pixels
from image_shards.readers.external.feature_keys import (
    IMAGENET_LABEL_KEY,
    IMAGENET_TEXT_KEY,
    infer_feature_keys,
)
from image_shards.readers.external.local_copies import decompress_file, is_compressed
from image_shards.readers.external.summary import FileSummary, read_mask_file
from image_shards.sources.file_listing import looks_like_image
from image_shards.utils.console import create_progress_bar

_CACHE_VERSION = 3
_THREAD_COUNT = 8
_SAMPLE_SIZE = 16  # The records from which a file's raw pixel format is inferred.


def scan_files(
    directory: str, files: list[storage.FileInfo], options: RecordOptions, is_regression: bool
) -> list[FileSummary]:
    """Returns the summary of each file. The result is cached until a file changes."""
    keys = [options.get(key) for key in ("image_key", "label_key", "id_key")]
    cache_key = repr((_CACHE_VERSION, directory, files, keys, is_regression)).encode()
    cache_name = hashlib.sha256(cache_key).hexdigest()[:24]
    cache_path = storage.get_cache_directory() / "records" / cache_name
    with suppress(OSError, ValueError):
        return list(json.loads(cache_path.read_bytes()))
    summaries = []
    with (
        ThreadPoolExecutor(_THREAD_COUNT) as pool,
        create_progress_bar("Reading", len(files), " files", delay=2) as bar,
    ):
        for summary in pool.map(partial(_scan_file, directory, options, is_regression), files):
            summaries.append(summary)
            bar.update()
    with suppress(OSError):
        storage.write_bytes(str(cache_path), json.dumps(summaries).encode())
    return summaries


def _scan_file(
    directory: str, options: RecordOptions, is_regression: bool, file: storage.FileInfo
) -> FileSummary:
    path = storage.join(directory, file.name)
    scanner = _FileScanner(path, is_compressed(path))
    readable_path = decompress_file(directory, file) if scanner.summary["is_compressed"] else path
    with closing(read_records(readable_path, path)) as records:
        try:
            if sample := list(islice(records, _SAMPLE_SIZE)):
                scanner.infer_schema(sample, options, is_regression)
            for record in chain(sample, records):
                scanner.add_record(record)
        except (KeyError, IndexError, TypeError, ValueError, ImageDecodeError) as error:
            reason = f"lacks {error}" if isinstance(error, KeyError) else f"is unusable: {error}"
            record_number = scanner.summary["examples"] + 1
            raise UserError(f"Record {record_number} of {path} {reason}.") from None
    return scanner.finish_summary()


class _FileScanner:
    """Accumulates the summary of one file."""

    def __init__(self, path: str, is_compressed: bool) -> None:
        self.path = path
        self.summary = cast(
            FileSummary, {"examples": 0, "texts": {}, "is_compressed": is_compressed}
        )
        self._digest = hashlib.sha256()
        self._mask_values: set[int] = set()
        self._shapes: set[tuple[int, ...]] = set()
        self._needs_transcoding = False

    def infer_schema(
        self, sample: list[bytes], options: RecordOptions, is_regression: bool
    ) -> None:
        summary, first_record = self.summary, parse_example(sample[0])
        keys = infer_feature_keys(first_record, options, self.path, is_regression)
        summary.update(cast(Any, keys))
        image_key = summary["image_key"]
        value = first_record[image_key][0]
        if not (isinstance(value, bytes) and looks_like_image(value)):
            records = list(map(parse_example, sample))
            summary["raw_dtype"] = dtype = raw_pixels.infer_dtype(records, image_key)
            images = (raw_pixels.parse_raw_pixels(record, image_key, dtype) for record in records)
            summary["is_planar"] = self._needs_transcoding = raw_pixels.is_planar(images)

    def add_record(self, record: bytes) -> None:
        summary, features = self.summary, parse_example(record)
        labels = [value for key in summary["label_keys"] for value in features[key]]
        if features[summary["image_key"]][0] == b"":
            raise ValueError("its image is empty")
        if summary.setdefault("width", len(labels)) != len(labels):
            raise ValueError(f"it has {len(labels)} labels, but record 1 has {summary['width']}")
        for label in labels:
            self._add_label(label, features)
        if "raw_dtype" in summary or "mask_key" in summary:
            self._add_pixels(features)
            self._digest.update(hashlib.sha256(record).digest())  # Raw pixels often end alike.
        else:
            self._digest.update(repr((len(record), labels)).encode() + record[-64:])
        summary["examples"] += 1

    def finish_summary(self) -> FileSummary:
        summary = self.summary
        summary["digest"] = self._digest.hexdigest()
        summary["mask_values"] = sorted(self._mask_values)
        summary["shapes"] = sorted(map(list, self._shapes))[:2]
        summary["needs_transcoding"] = self._needs_transcoding
        return summary

    def _add_label(self, label: float, features: Features) -> None:
        summary = self.summary
        if isinstance(label, float):
            summary["has_float_labels"] = True
            if math.isinf(label):
                raise ValueError(f"its label is {label}")
            if math.isnan(label) or not label.is_integer():
                summary["has_fractions"] = True
        if not math.isnan(label):
            low, high = summary.get("label_range", (label, label))
            summary["label_range"] = [min(low, label), max(high, label)]
        if not summary.get("has_fractions") and (value := str(int(label))) not in summary["texts"]:
            has_name = summary["label_keys"] == [IMAGENET_LABEL_KEY]
            name = (has_name and features.get(IMAGENET_TEXT_KEY)) or [b""]
            summary["texts"][value] = name[0].decode(errors="replace")

    def _add_pixels(self, features: Features) -> None:
        summary, image_key = self.summary, self.summary["image_key"]
        if "raw_dtype" in summary:
            pixels = raw_pixels.parse_raw_pixels(features, image_key, summary["raw_dtype"])
            self._needs_transcoding |= not raw_pixels.is_packed_uint8(features, image_key, pixels)
            shape = pixels.shape
        else:
            shape = read_header(features[image_key][0]).size
        self._shapes.add(shape)
        if "mask_key" not in summary:
            return
        mask_file = read_mask_file(features, summary["mask_key"], (shape[0], shape[1]))
        if len(self._mask_values) <= MAX_VALUE_COUNT:
            self._mask_values |= find_distinct_values([mask_file], palette_as_color=False)
        # The readers decode a gray PNG as it is, and know nothing of its image's orientation.
        with open_image(mask_file) as mask:
            is_gray_png = (mask.format, mask.mode, mask.size[::-1]) == ("PNG", "L", shape)
        if "raw_dtype" in summary or not is_gray_png:
            self._needs_transcoding = True
        else:
            with open_image(features[image_key][0]) as image:
                self._needs_transcoding |= get_orientation(image) != 1
