"""Adds pseudo-labeled or external examples to a dataset's train split."""

from collections.abc import Sequence
from dataclasses import replace

from image_shards import storage
from image_shards.conversion.converter import convert_source
from image_shards.conversion.schema_alignment import Schema
from image_shards.dataset import Dataset
from image_shards.errors import UserError
from image_shards.formats.fingerprint import combine_fingerprints
from image_shards.formats.table import TABLE_EXTENSIONS, Columns, read_columns
from image_shards.formats.targets import create_target_codec
from image_shards.loading import check_image_spec, is_tfrecord_data, merge_splits, open_dataset
from image_shards.options import ConvertOptions, get_image_options
from image_shards.resolve import resolve_uri
from image_shards.utils.paths import get_extension, get_parent_directory, remove_image_extension
from image_shards.utils.text import format_truncated_list

# `predict` adds one of these to a class name that equals the name of another column.
_COLUMN_PREFIXES = ("probability_", "predicted_")
_ID_SAMPLE_COUNT = 20


def add_training_data(dataset: Dataset, paths: Sequence[str]) -> Dataset:
    """Appends the labeled examples at `paths` to the train split. Other splits are unchanged.

    Args:
        dataset: Determines the task, the classes and the image spec. Select any fold beforehand.
        paths: Each is a source or TFRecords, or a table whose ids are relative to its directory or
            to one subdirectory, as `predict` writes it. Columns of probabilities become soft
            labels. A source or a table may have any subset of the classes.

    Returns:
        A dataset whose fingerprint also depends on the added data.

    Raises:
        UserError: The data has no labels, or does not match `dataset`.
    """
    if not paths or "train" not in dataset.splits:
        return dataset
    train, fingerprints = dataset.splits["train"], [dataset.fingerprint]
    for path in map(resolve_uri, paths):
        extra = _open_records(path, dataset) if is_tfrecord_data(path) else _convert(path, dataset)
        if extra.fingerprint in fingerprints:
            raise UserError(f"The data in {path} is listed twice. Remove one occurrence.")
        fingerprints.append(extra.fingerprint)
        for split in extra.splits.values():
            train = merge_splits(train, split) if split.is_labeled else train
    splits = dataset.splits | {"train": train}
    return replace(dataset, splits=splits, fingerprint=combine_fingerprints(*fingerprints))


def _open_records(path: str, dataset: Dataset) -> Dataset:
    extra = open_dataset(path, conversion=get_image_options(dataset.image))
    if not any(split.is_labeled for split in extra.splits.values()):
        raise UserError(f"No split of {path} has labels, so it cannot be used for training.")
    if (extra.task, extra.classes) != (dataset.task, dataset.classes):
        raise UserError(
            f"{path} has the classes {format_truncated_list(extra.classes, 12)} ({extra.task}), "
            f"but the main data has {format_truncated_list(dataset.classes, 12)} ({dataset.task}). "
            "Records must have the same classes; pass their source instead."
        )
    check_image_spec(extra, dataset.image, path)
    return extra


def _convert(path: str, dataset: Dataset) -> Dataset:
    options = get_image_options(dataset.image) | {"task": dataset.task, "validation_fraction": 0}
    aliases: dict[str, str] = {}
    if get_extension(path) in TABLE_EXTENSIONS and not storage.is_directory(path):
        columns = read_columns(storage.read_bytes(path), path, lambda cell: False)
        if directory := _find_image_directory(path, columns):
            aliases = _find_class_columns(columns, dataset.classes)
            options |= _choose_table_options(columns, list(aliases), dataset) | {"labels": path}
            path = directory
    schema = Schema(dataset.image, dataset.classes, aliases)
    return open_dataset(convert_source(options, {"source": path, "on_bad_image": "fail"}, schema))


def _find_class_columns(columns: Columns, classes: tuple[str, ...]) -> dict[str, str]:
    """Maps the name of each column that has one class's values to that class."""
    class_columns = {}
    for name in classes:
        candidates = [prefix + name for prefix in _COLUMN_PREFIXES] + [name]
        if column := next((c for c in candidates if c in columns and c != "id"), None):
            class_columns[column] = name
    return class_columns


def _choose_table_options(
    columns: Columns, class_columns: list[str], dataset: Dataset
) -> ConvertOptions:
    codec = create_target_codec(dataset.task, dataset.classes)
    options: ConvertOptions = {"id_column": "id"} if "id" in columns else {}
    if codec.is_mask:
        options["run_order"] = "rows" if dataset.rle_row_major else "columns"
    elif codec.stored_dtype == "float32":
        options["label_column"] = class_columns
    elif probability_columns := [name for name in class_columns if name != "label"]:
        options |= {"soft_labels": True, "label_column": probability_columns}
    elif "label" in columns:
        options["label_column"] = "label"
        if codec.label_width > 1:
            class_text, cell_text = "".join(dataset.classes), "".join(columns["label"])
            separators = (s for s in "|;, " if s in cell_text and s not in class_text)
            options["label_separator"] = next(separators, "|")
    return options


def _find_image_directory(table_path: str, columns: Columns) -> str | None:
    """Returns the directory that a table's ids are relative to; None for a table of pixels."""
    root = get_parent_directory(table_path) or "."
    ids = set(map(remove_image_extension, columns.get("id") or next(iter(columns.values()), [])))
    names = {remove_image_extension(file.name) for file in storage.list_files(root)}
    suffixes = tuple(f"/{image_id}" for image_id in sorted(ids)[:_ID_SAMPLE_COUNT])
    prefixes = {""} | {
        name.removesuffix(suffix) + "/"
        for name in names
        if name.endswith(suffixes)
        for suffix in suffixes
        if name.endswith(suffix)
    }
    match_counts = {p: sum(p + image_id in names for image_id in ids) for p in prefixes}
    best_count = max(match_counts.values())
    if not best_count:
        return root if "id" in columns else None  # The table reader reports unmatched ids.
    best_prefixes = sorted(prefix for prefix, count in match_counts.items() if count == best_count)
    if len(best_prefixes) > 1 and best_prefixes[0]:
        raise UserError(
            f"The ids of {table_path} match the images in each of "
            f"{format_truncated_list(best_prefixes)}. Move the table into the right directory."
        )
    return storage.join(root, best_prefixes[0]).rstrip("/")
