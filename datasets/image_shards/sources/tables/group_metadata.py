"""Reads class directories whose tables provide only groups, such as patient ids."""

from collections import Counter
from collections.abc import Hashable, Sequence

from image_shards.options import ConvertOptions
from image_shards.sources.base import FILES_WITHOUT_ROW, ROWS_WITHOUT_FILE, Source
from image_shards.sources.class_directories import read_class_directories
from image_shards.sources.file_listing import FileListing
from image_shards.sources.tables.join import Table
from image_shards.sources.tables.label_columns import is_metadata_column
from image_shards.sources.tables.split_columns import (
    drop_group_columns,
    find_group_column,
    read_groups,
)
from image_shards.utils.split_names import has_class_directories


def read_grouped_directories(
    tables: list[Table], listing: FileListing, options: ConvertOptions
) -> Source | None:
    """Takes the classes from the directories, and the groups and splits from `tables`.

    Returns:
        The source, or None if the tables may contain labels or the directories are not classes.
    """
    first_table = tables[0]
    columns = {n: cells for n, cells in first_table.columns.items() if not is_metadata_column(n)}
    if not columns or drop_group_columns(columns, options) or "label_column" in options:
        return None
    if not has_class_directories(first_table.files):
        return None
    source = read_class_directories(listing)
    file_labels = {example.id: example.target for example in source.examples}
    labels = [file_labels.get(file) for file in first_table.files]
    if any(_has_one_group_per_label(labels, cells) for cells in columns.values()):
        return None  # Each directory is a patient.
    group_column = find_group_column(first_table.columns, labels, options)
    rows: dict[str, tuple[str, str]] = {}
    for table in tables:
        groups = read_groups(table.columns, group_column, table.splits, table.name)
        rows |= zip(table.files, zip(table.splits, groups, strict=True), strict=True)
    examples, unlisted_files = [], []
    for example in source.examples:
        if example.split == "train" and example.id not in rows:
            unlisted_files.append(example.id)  # With no group, it could leak into validation.
            continue
        split, group = rows.get(example.id, (example.split, ""))
        split = split if example.split == "train" else example.split
        examples.append(example._replace(split=split, group=group))
    source.examples, source.has_table = examples, True
    source.layout += f", grouped by {group_column} in {first_table.name}"
    source.findings[FILES_WITHOUT_ROW] = unlisted_files
    source.findings[ROWS_WITHOUT_FILE] = [name for table in tables for name in table.unmatched_ids]
    return source


def _has_one_group_per_label(labels: Sequence[Hashable], groups: list[str]) -> bool:
    """Returns whether most labels occur with exactly one group."""
    pairs = {(label, group) for label, group in zip(labels, groups, strict=True) if group}
    group_counts = Counter(label for label, _ in pairs)
    return list(group_counts.values()).count(1) > len(group_counts) / 2
