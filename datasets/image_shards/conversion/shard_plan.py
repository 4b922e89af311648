"""Chooses the encoding, assigns examples to shards, and computes the fingerprint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from image_shards.conversion.record_encoder import Encoding, ExampleColumns
from image_shards.conversion.splitting import SplitIndices
from image_shards.dataset import ImageSpec
from image_shards.formats.fingerprint import fingerprint_conversion
from image_shards.imaging.decode import ImageHeader
from image_shards.imaging.spec_inference import read_headers
from image_shards.options import ConvertOptions
from image_shards.sources.base import Source
from image_shards.storage.byte_ranges import ByteRange, read_ranges

SHARD_BYTES = 100e6
_MIN_SHARD_BYTES, _PARALLEL_SHARD_COUNT = 2e6, 16
_MAX_RAW_DATASET_BYTES = 4e9  # Raw pixels of this size fit in the page cache of any host.
_SMALL_IMAGE_BYTES = 64 * 64 * 3  # Compression saves little on an image up to this size.
_HEADER_SAMPLE_COUNT = 32


class PlannedShard(NamedTuple):
    split_name: str
    name: str
    indices: np.ndarray  # Into the source's examples, in stored order.


@dataclass(frozen=True)
class ConversionPlan:
    fingerprint: str
    encoding: Encoding
    split_indices: SplitIndices
    shards: list[PlannedShard]


def sample_headers(source: Source) -> list[ImageHeader]:
    """Reads the headers of a fixed random sample of the images."""
    indices = np.random.default_rng(0).permutation(len(source.examples))[:_HEADER_SAMPLE_COUNT]
    return read_headers(read_ranges([source.examples[index].image for index in indices]))


def choose_encoding(source: Source, spec: ImageSpec, options: ConvertOptions) -> Encoding:
    """Returns the encoding that `options` set; by default raw pixels, unless they are large."""
    image_bytes = spec.height * spec.width * spec.channels
    dataset_bytes = image_bytes * len(source.examples)
    is_small = image_bytes <= _SMALL_IMAGE_BYTES or dataset_bytes <= _MAX_RAW_DATASET_BYTES
    is_raw = options.get("encoding", "raw" if is_small else "compressed") == "raw"
    return Encoding(spec, is_raw, source.create_codec(), source.mask_coding)


def plan_shards(
    source: Source,
    examples: ExampleColumns,
    split_indices: SplitIndices,
    encoding: Encoding,
    checksums: Sequence[int],
    seed: int,
) -> ConversionPlan:
    """Shuffles each fold, and divides it into the same number of shards.

    Args:
        source: Provides the task, classes and findings for the fingerprint.
        examples: The columns of `source.examples`.
        split_indices: The examples of each split and fold.
        encoding: How the examples are stored.
        checksums: The checksum of each image, followed by that of each mask file.
        seed: Determines the order of the examples.
    """
    file_sizes = np.fromiter(map(itemgetter(1), examples.images), np.int64, len(examples.ids))
    generator = np.random.default_rng(seed)
    shard_indices = {}
    for split_name, folds in split_indices.items():
        indices = np.concatenate(folds)
        shard_count = _choose_shard_count(len(indices), int(file_sizes[indices].sum()), encoding)
        shards_per_fold = min(math.ceil(shard_count / len(folds)), *map(len, folds))
        shard_indices[split_name] = [
            part
            for fold in folds
            for part in np.array_split(generator.permutation(fold), shards_per_fold)
        ]
    targets = examples.targets
    if encoding.codec.is_mask:  # A mask file is represented by its checksum, not its path.
        targets = [None if isinstance(target, ByteRange) else target for target in targets]
    fingerprint = fingerprint_conversion(
        spec=encoding.spec,
        is_raw=encoding.is_raw,
        task=source.task,
        classes=source.classes,
        mask_coding=source.mask_coding,
        fold_count=len(split_indices.get("train", ())),
        findings=source.findings,
        ids=examples.ids,
        checksums=checksums,
        targets=targets,
        shard_indices={name: [p.tolist() for p in parts] for name, parts in shard_indices.items()},
    )
    shards = [
        PlannedShard(name, f"{name}-{fingerprint}.tfrecord-{index:05d}-of-{len(parts):05d}", part)
        for name, parts in shard_indices.items()
        for index, part in enumerate(parts)
    ]
    return ConversionPlan(fingerprint, encoding, split_indices, shards)


def _choose_shard_count(example_count: int, source_bytes: int, encoding: Encoding) -> int:
    """Targets SHARD_BYTES each, but at least 16 shards for parallelism if each gets 2 MB."""
    stored_bytes = encoding.estimate_bytes(example_count)
    parallel_count = min(_PARALLEL_SHARD_COUNT, max(stored_bytes, source_bytes) / _MIN_SHARD_BYTES)
    sized_count = max(stored_bytes, source_bytes / 5) / SHARD_BYTES
    count = math.ceil(max(sized_count, parallel_count))
    return count if count < 8 else 8 * math.ceil(count / 8)  # Divisible among 2, 4 or 8 hosts.
