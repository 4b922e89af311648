"""The keys that identify an example across datasets, and how they are compared."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from image_shards.dataset import Dataset, Shard
from image_shards.utils.console import create_progress_bar
from pipeline.data.batching import iterate_batches
from pipeline.data.loader import Loader
from pipeline.data.read_pool import ReadPool
from pipeline.data.sources import OpenShard, ShardSource
from pipeline.lineage.thumbnails import THUMBNAIL_BYTES, create_thumbnails, find_copies

# Unrelated datasets may share ids such as row numbers, and then their labels agree only by chance.
MIN_LABEL_AGREEMENT = 0.75
_UNKNOWN = 0
_DECODE_SIDE = 48  # A JPEG of 224 px is decoded at a quarter of its size.
_BATCH_BYTES = 2**23


class ExampleKeys(NamedTuple):
    """The first four fields are int64 hashes, with one for each example."""

    content: np.ndarray  # Of the stored image.
    storage_format: np.ndarray  # Of its size and encoding; _UNKNOWN where these are not fixed.
    id: np.ndarray  # _UNKNOWN for a record that has none.
    label: np.ndarray  # Of the class names, or of the regression targets.
    # uint8 (n, THUMBNAIL_BYTES). A run stores them only for the examples that it has read.
    thumbnails: np.ndarray


NO_THUMBNAILS = np.zeros((0, THUMBNAIL_BYTES), np.uint8)


def concatenate_keys(parts: Sequence[ExampleKeys]) -> ExampleKeys:
    empty = ExampleKeys._make([*np.zeros((4, 0), np.int64), NO_THUMBNAILS])
    return ExampleKeys(*map(np.concatenate, zip(empty, *parts, strict=True)))


def compute_keys(loader: Loader) -> ExampleKeys:
    """Returns the keys of all the loader's examples, in stored order."""
    parts = []
    with (
        create_read_pool(loader) as pool,
        create_progress_bar("Comparing", loader.example_count, delay=2) as bar,
    ):
        for index, shard_slice in enumerate(loader.slices):
            parts.append(compute_shard_keys(loader, loader.open_slice(index), pool))
            bar.update(shard_slice.example_count)
    return concatenate_keys(parts)


def create_read_pool(loader: Loader) -> ReadPool:
    """Returns a pool for `compute_shard_keys`."""
    return ReadPool(not _is_raw(loader), loader.is_long_job(loader.example_count))


def compute_shard_keys(
    loader: Loader, shard: OpenShard, pool: ReadPool, thumbnail_rows: np.ndarray | None = None
) -> ExampleKeys:
    """Returns the keys of one slice, with thumbnails for `thumbnail_rows` or else for all rows."""
    example_count = len(shard.labels)
    rows = np.arange(example_count) if thumbnail_rows is None else thumbnail_rows
    return ExampleKeys(
        shard.index.image_hashes[shard.rows],
        _hash_texts([_describe_format(loader.dataset, shard.shard)]).repeat(example_count),
        _hash_texts(np.array(shard.index.decode_ids(), object)[shard.rows]),
        _hash_labels(shard.labels, loader),
        _compute_thumbnails(loader, shard, pool, rows),
    )


def match_images(keys: ExampleKeys, references: ExampleKeys) -> np.ndarray:
    """Returns whether each image of `keys` is in `references`, exactly or as a copy."""
    is_match: np.ndarray = np.isin(keys.content, references.content)
    is_match[~is_match] = find_copies(keys.thumbnails[~is_match], references.thumbnails)
    return is_match


def match_examples(keys: ExampleKeys, lineage: Iterable[ExampleKeys]) -> np.ndarray:
    """Returns whether each example of `keys` is in `lineage`, by its image or by its id."""
    is_match = np.zeros(len(keys.content), bool)
    for references in lineage:
        if len(references.content):
            is_match |= match_images(keys, references) | _match_ids(keys, references)
    return is_match


def _match_ids(keys: ExampleKeys, references: ExampleKeys) -> np.ndarray:
    """Recognizes images that were stored in another format, which may have cropped them."""
    order = np.argsort(references.id)
    matches = order[np.searchsorted(references.id[order], keys.id).clip(max=len(order) - 1)]
    is_comparable = keys.storage_format == references.storage_format[matches]
    is_comparable &= keys.storage_format != _UNKNOWN
    is_match: np.ndarray = (keys.id == references.id[matches]) & (keys.id != _UNKNOWN)
    is_match &= ~is_comparable
    agreement_count = (keys.label == references.label[matches])[is_match].sum()
    is_match &= agreement_count >= MIN_LABEL_AGREEMENT * is_match.sum()
    return is_match


def _is_raw(loader: Loader) -> bool:
    return all(shard.layout.image_encoding == "raw" for shard in loader.split.shards)


def _compute_thumbnails(
    loader: Loader, shard: OpenShard, pool: ReadPool, rows: np.ndarray
) -> np.ndarray:
    spec = stored = loader.dataset.image
    if needs_decoding := not _is_raw(loader):
        height, width = min(stored.height, _DECODE_SIDE), min(stored.width, _DECODE_SIDE)
        spec = replace(stored, height=height, width=width, resize="stretch")
    shape = spec.height, spec.width, spec.channels
    short_side = min(stored.height, stored.width, *loader.dataset.source_size or ())
    segments = [(ShardSource([shard], stored, spec, needs_decoding), rows)]
    batch_size = max(1, min(len(rows), _BATCH_BYTES // math.prod(shape)))
    batches = iterate_batches(segments, batch_size, {"image": shape}, pool)
    thumbnails = [create_thumbnails(batch["image"], short_side) for batch in batches]
    return np.concatenate([NO_THUMBNAILS, *thumbnails])


def _describe_format(dataset: Dataset, shard: Shard) -> str:
    encoding, image = shard.layout.image_encoding, dataset.image
    if encoding == "any_size":
        return ""
    size = f"{image.height}x{image.width}x{image.channels}"
    return f"{encoding} {size} {image.resize} {image.intensity_range}"


def _hash_labels(labels: np.ndarray, loader: Loader) -> np.ndarray:
    """The hash is independent of the class indices, which shift when a class is added."""
    class_hashes = _hash_texts([*loader.dataset.classes, ""])  # The label -1 selects the last.
    if labels.ndim == 1:
        return np.asarray(class_hashes[labels])
    is_continuous = labels.dtype.kind == "f" and not loader.split.has_soft_labels
    return np.asarray(
        (labels.view(np.int32) if is_continuous else labels > 0.5) @ class_hashes[:-1]
    )


def _hash_texts(texts: Iterable[str]) -> np.ndarray:
    """The empty string gives _UNKNOWN."""
    digests = (
        hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() if text else bytes(8)
        for text in texts
    )
    return np.frombuffer(b"".join(digests), "<i8")
