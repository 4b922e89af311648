"""Opens TFRecords that have no usable metadata, such as Kaggle's, ImageNet's and DeepLab's."""

import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

from image_shards import storage
from image_shards.dataset import Dataset, ImageSpec, RecordLayout, RecordOptions, Shard, Split
from image_shards.errors import UserError
from image_shards.formats.fingerprint import combine_fingerprints, fingerprint_records
from image_shards.imaging.masks import GRAY_MULTIPLIER
from image_shards.options import ConvertOptions
from image_shards.readers.external.image_spec import infer_external_spec
from image_shards.readers.external.local_copies import decompress_file, transcode_file
from image_shards.readers.external.scanning import scan_files
from image_shards.readers.external.summary import FileSummary
from image_shards.readers.external.targets import (
    REGRESSION,
    TargetSchema,
    infer_target_schema,
    is_split_labeled,
)
from image_shards.utils.console import create_progress_bar, logger
from image_shards.utils.split_names import SPLITS, infer_split, parse_split_name
from image_shards.utils.text import format_truncated_list

_NUMBERED_SHARD = re.compile(r"(.*?)(\d+)(-of-(\d+).*)")
ScannedFile = tuple[storage.FileInfo, FileSummary]


def open_external_tfrecords(
    directory: str,
    files: list[storage.FileInfo],
    file_names: list[str],
    conversion: ConvertOptions,
    options: RecordOptions,
) -> Dataset:
    """Scans the records, and infers their splits, keys, task and image spec.

    Args:
        directory: The directory that all names are relative to.
        files: The TFRecord files.
        file_names: The names of all files in `directory`, which may include `labels.txt`.
        conversion: The requested task and image options.
        options: Overrides for the inferred keys.

    Raises:
        UserError: The files are empty, damaged or inconsistent, or their schema is ambiguous.
    """
    _check_single_dataset(directory, files)
    _warn_about_missing_shards(directory, files)
    requested_task = conversion.get("task")
    is_regression = requested_task == REGRESSION
    summaries = scan_files(directory, files, options, is_regression)
    files_by_split = _group_by_split(directory, list(zip(files, summaries, strict=True)), options)
    labeled_summaries = {
        name: split_summaries
        for name, scanned_files in files_by_split.items()
        if is_split_labeled(name, split_summaries := [s for _, s in scanned_files], is_regression)
    }
    flat_summaries = [summary for group in labeled_summaries.values() for summary in group]
    schema = infer_target_schema(directory, file_names, flat_summaries, requested_task, options)
    shapes = {tuple(shape) for summary in summaries for shape in summary["shapes"]}
    # A mask is restored to its image's size, which only a transcoded record can store.
    needs_transcoding = len(shapes) > 1 or not _is_identity_coding(schema)
    needs_transcoding |= any(summary["needs_transcoding"] for summary in summaries)
    needs_transcoding |= len({"raw_dtype" in s for s in summaries if s["examples"]}) > 1

    splits = {}
    with (
        ThreadPoolExecutor(8) as pool,
        create_progress_bar("Preparing", len(files), " files", delay=2) as bar,
    ):
        for name in sorted(files_by_split, key=SPLITS.index):
            is_labeled, shards = name in labeled_summaries, []
            create = partial(_create_shard, directory, schema, is_labeled, needs_transcoding)
            for shard in pool.map(create, files_by_split[name]):
                shards.append(shard)
                bar.update()
            splits[name] = Split(tuple(shards), is_labeled)

    fingerprint = fingerprint_records(cast(list[dict[str, Any]], summaries), schema.label_base)
    if schema.mask_coding or schema.task == REGRESSION:  # The same records can have other targets.
        mask_keys = [summary.get("mask_key") for summary in flat_summaries]
        fingerprint = combine_fingerprints(fingerprint, schema.task, mask_keys)
    if next(iter(splits.values())).shards[0].layout.image_encoding == "raw":
        ((height, width, channels),) = shapes
        spec = ImageSpec(height, width, channels, conversion.get("resize", "stretch"))
    else:
        spec = infer_external_spec(splits, fingerprint, conversion, bool(schema.mask_coding))
    dataset = Dataset(schema.task, schema.classes, spec, splits, fingerprint)
    if len(shapes) == 1 and all(summary["shapes"] for summary in summaries if summary["examples"]):
        height, width = shapes.pop()[:2]
        return replace(dataset, source_size=(height, width))
    return dataset


def _check_single_dataset(directory: str, files: list[storage.FileInfo]) -> None:
    """Competitions publish the same images at several sizes, in sibling directories."""
    subdirectories = {
        "/".join(part for part in file.name.split("/")[:-1] if not infer_split(part))
        for file in files
    }
    if len(subdirectories) > 1:
        names = format_truncated_list(sorted(name or "." for name in subdirectories))
        raise UserError(f"{directory} has TFRecords in {names}. Pass each one as its own --data.")


@cache
def _warn_once(message: str) -> None:
    """A command opens its data several times."""
    logger.warning(message)


def _warn_about_missing_shards(directory: str, files: list[storage.FileInfo]) -> None:
    """A subset is usable, but it is more often the result of an interrupted download."""
    indices_by_pattern = defaultdict(set)
    for file in files:
        if match := _NUMBERED_SHARD.fullmatch(file.name):
            indices_by_pattern[match[1], match[3], int(match[4])].add(match[2])
    for (prefix, suffix, count), digits in indices_by_pattern.items():
        indices, width = set(map(int, digits)), min(map(len, digits))
        if len(indices) < count:
            start = int(count in indices)  # Some writers number their shards from 1.
            first_missing = next(i for i in range(start, start + count) if i not in indices)
            _warn_once(
                f"{count - len(indices):,} of the {count:,} shards {prefix}*{suffix} are missing "
                f"from --data in {directory}, such as {prefix}{first_missing:0{width}}{suffix}. "
                f"Only the other {len(indices):,} are used."
            )


def _group_by_split(
    directory: str, scanned_files: list[ScannedFile], options: RecordOptions
) -> dict[str, list[ScannedFile]]:
    """Omits empty files. A file whose path names no split is train if it has targets."""
    files_by_split, has_any_target = defaultdict(list), False
    for file, summary in scanned_files:
        if summary["examples"]:
            has_target = bool(summary["label_keys"]) or "mask_key" in summary
            has_any_target |= has_target
            name = infer_split(file.name) or parse_split_name(directory)
            files_by_split[name or ("train" if has_target else "test")].append((file, summary))
        if key := summary.get("unused_mask_key"):
            _warn_once(f"The masks in {directory} are not used. To use them: --label_key={key}")
    if not files_by_split:
        raise UserError(f"The TFRecords in {directory} are empty.")
    if options.get("label_key") and not has_any_target:
        keys = format_truncated_list(options["label_key"])
        raise UserError(f"No record in {directory} has the feature {keys} of --label_key.")
    return files_by_split


def _is_identity_coding(schema: TargetSchema) -> bool:
    """Whether each stored mask value is already its class index."""
    classes = schema.mask_coding.classes if schema.mask_coding else {}
    return all(value == index * GRAY_MULTIPLIER for value, index in classes.items())


def _create_shard(
    directory: str,
    schema: TargetSchema,
    is_labeled: bool,
    needs_transcoding: bool,
    scanned_file: ScannedFile,
) -> Shard:
    file, summary = scanned_file
    is_raw, mask_coding = "raw_dtype" in summary, schema.mask_coding if is_labeled else None
    layout = RecordLayout(
        image_key=summary["image_key"],
        image_encoding="raw" if is_raw and not needs_transcoding else "any_size",
        id_key=summary["id_key"],
        id_is_integer=summary["id_is_integer"],
        label_keys=tuple(summary["label_keys"]) if is_labeled else (),
        label_base=schema.label_base,
        mask_key=summary["mask_key"] if mask_coding else None,
        label_dtype="float32" if is_labeled and "has_float_labels" in summary else "int64",
    )
    if needs_transcoding and (is_raw or mask_coding):
        path = transcode_file(directory, file, summary, mask_coding)
    elif summary["is_compressed"]:
        path = decompress_file(directory, file)
    else:
        return Shard(storage.join(directory, file.name), summary["examples"], file.size, layout)
    return Shard(path, summary["examples"], os.path.getsize(path), layout)
