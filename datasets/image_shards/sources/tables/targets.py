"""Derives classification or regression targets from the columns of joined tables."""

import re
from collections.abc import Callable
from typing import Any

from image_shards.errors import UserError
from image_shards.formats.table import Columns
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.sources.base import MERGED_SPELLINGS, Source
from image_shards.sources.tables.boxes import has_box_columns
from image_shards.sources.tables.join import Table
from image_shards.sources.tables.label_cells import (
    Label,
    parse_binary_columns,
    parse_label_cells,
    parse_numeric_cells,
)
from image_shards.sources.tables.label_columns import (
    choose_label_columns,
    choose_regression_columns,
    find_column,
    get_named_column,
    is_label_column,
    is_metadata_column,
)
from image_shards.sources.tables.split_columns import drop_group_columns
from image_shards.sources.task_inference import (
    requests_multi_label,
    requests_regression,
    requests_single_label,
)
from image_shards.sources.unsupported import SUPPORTED_TARGETS, create_detection_error
from image_shards.utils.text import format_truncated_list, normalize_class_name, sort_naturally

_CAPTION_COLUMN = re.compile(r"(?i)(text|caption|prompt|sentence)s?")
_PROBABILITY_SUM_TOLERANCE = 0.02  # Allows for rounded cells.


def read_targets(
    tables: list[Table],
    source: Source,
    options: ConvertOptions,
    directory_classes: set[str],
    read_submission_columns: Callable[[], list[str]],
) -> list[list[Any]]:
    """Reads the targets, and sets the task and the classes of `source`.

    Args:
        tables: The joined tables. The first decides the target columns for all.
        source: Updated in place.
        options: The conversion options.
        directory_classes: The classes of a train split that comes from class directories.
        read_submission_columns: Returns the column names of any sample submission.

    Returns:
        The target of each row of each table; None for an unlabeled row.

    Raises:
        UserError: The columns are ambiguous or missing, or a cell is invalid.
    """
    if options.get("soft_labels"):
        return _read_soft_labels(tables, source, options)
    names = _choose_columns(tables[0], options, directory_classes, read_submission_columns)
    source.layout += f" ({format_truncated_list(names)})" if names else ""
    selections = [_select_columns(table, names) for table in tables]
    if requests_regression(options):
        source.task, source.classes = "regression", tuple(map(normalize_class_name, names))
        return _parse_numeric_targets(tables, selections, names, options)
    table_name = tables[0].name
    if len(names) > 1:
        labels = [parse_binary_columns(columns, options, table_name) for columns in selections]
    else:
        cell_lists = [next(iter(columns.values()), []) for columns in selections]
        separator = options.get(
            "label_separator", "none" if requests_single_label(options) else None
        )
        cell_labels, source.findings[MERGED_SPELLINGS] = parse_label_cells(
            (cell for cells in cell_lists for cell in cells), separator, options, table_name
        )
        source.label_column = next(iter(names), None)
        labels = [[cell_labels[cell] for cell in cells] for cells in cell_lists]
    labels = [rows or [None] * len(t.ids) for rows, t in zip(labels, tables, strict=True)]
    return _resolve_labels(tables, labels, names, source, directory_classes)


def _read_soft_labels(
    tables: list[Table], source: Source, options: ConvertOptions
) -> list[list[tuple[float, ...] | None]]:
    columns, table_name = drop_group_columns(tables[0].columns, options), tables[0].name
    names = _get_requested_columns(tables[0], options) or [
        name for name in columns if name != "label" and not is_metadata_column(name)
    ]
    selections = [_select_columns(table, names) for table in tables]
    targets = _parse_numeric_targets(tables, selections, names, options)
    is_multi_label = requests_multi_label(options)
    for table, rows in zip(tables, targets, strict=True):
        for image_id, row in zip(table.ids, rows, strict=True):
            if row and not (0 <= min(row) <= max(row) <= 1):
                raise UserError(
                    f"--soft_labels needs probabilities from 0 to 1, but {table.name} gives "
                    f"{image_id!r} {format_truncated_list(row)}. Set --label_column to the "
                    "probability columns."
                )
            if row and not is_multi_label and abs(sum(row) - 1) > _PROBABILITY_SUM_TOLERANCE:
                raise UserError(
                    f"In {table_name}, the probabilities of {image_id!r} sum to {sum(row):g}; "
                    "expected 1. For independent labels, set --task=multi_label."
                )
    source.task = "multi_label" if is_multi_label else "single_label"
    source.classes, source.has_soft_labels = tuple(map(normalize_class_name, names)), True
    return targets


def _get_requested_columns(table: Table, options: ConvertOptions) -> list[str]:
    return [
        get_named_column(table.columns, name, "label_column", table.name)
        for name in normalize_to_list(options.get("label_column"))
    ]


def _choose_columns(
    table: Table,
    options: ConvertOptions,
    directory_classes: set[str],
    read_submission_columns: Callable[[], list[str]],
) -> list[str]:
    if requested_names := _get_requested_columns(table, options):
        return requested_names
    candidates = drop_group_columns(table.columns, options)
    if requests_regression(options):
        return choose_regression_columns(candidates, table.name, read_submission_columns)
    matching = {n: cells for n, cells in candidates.items() if directory_classes.issuperset(cells)}
    if has_box_columns(candidates) and not any(map(is_label_column, candidates)):
        remedy = "If another column has one label for each image, set --label_column to it."
        raise create_detection_error(table.name, remedy=remedy)
    names = choose_label_columns(
        matching or candidates, table.files, table.name, read_submission_columns
    )
    for name in filter(_CAPTION_COLUMN.fullmatch, names):
        if len(set(candidates[name])) > len(table.ids) / 2:
            raise UserError(
                f"The column {name} of {table.name} contains captions, which are not supported. "
                f"{SUPPORTED_TARGETS}. If they are classes, set --label_column={name}."
            )
    return names


def _select_columns(table: Table, names: list[str]) -> Columns:
    own_names = {name: find_column(table.columns, name) for name in names}
    columns = {name: table.columns[own] for name, own in own_names.items() if own}
    if not columns and set(table.splits) != {"test"}:
        raise UserError(
            f"{table.name} has no column {format_truncated_list(names) or 'of labels'}."
        )
    return columns


def _parse_numeric_targets(
    tables: list[Table], selections: list[Columns], names: list[str], options: ConvertOptions
) -> list[list[tuple[float, ...] | None]]:
    """A row that lacks any of the values is unlabeled."""
    values = {
        name: parse_numeric_cells(
            (cell for columns in selections for cell in columns.get(name, ())),
            options,
            f"The column {name} of {tables[0].name}",
        )
        for name in names
    }
    targets: list[list[Any]] = []
    for table, columns in zip(tables, selections, strict=True):
        blank_cells = [""] * len(table.ids)
        numbers = [map(values[name].get, columns.get(name, blank_cells)) for name in names]
        rows = [None if None in row else row for row in zip(*numbers, strict=True)]
        targets.append(rows or [None] * len(table.ids))
    test_targets = [
        target
        for table, rows in zip(tables, targets, strict=True)
        for split, target in zip(table.splits, rows, strict=True)
        if split == "test"
    ]
    if len(set(test_targets)) != 1:
        return targets
    return [  # A constant test target is a placeholder.
        [None if split == "test" else row for split, row in zip(table.splits, rows, strict=True)]
        for table, rows in zip(tables, targets, strict=True)
    ]


def _resolve_labels(
    tables: list[Table],
    labels: list[list[Label]],
    column_names: list[str],
    source: Source,
    directory_classes: set[str],
) -> list[list[Label]]:
    """Drops placeholder test labels, and reduces sets to class names if all have one element."""
    rows = [list(zip(t.splits, row, strict=True)) for t, row in zip(tables, labels, strict=True)]
    distinct_rows = set().union(*rows)
    if sum(split == "test" for split, _ in distinct_rows) == 1:
        distinct_rows = {(split, label) for split, label in distinct_rows if split != "test"}
    label_sets = {label for _, label in distinct_rows if isinstance(label, frozenset)}
    is_multi_label = any(len(label_set) != 1 for label_set in label_sets)
    targets = {
        (split, label): min(label) if isinstance(label, frozenset) and not is_multi_label else label
        for split, label in distinct_rows
    }
    if len(column_names) > 1:
        classes = set(map(normalize_class_name, column_names))
    else:
        classes = {name for label_set in label_sets for name in label_set}
        classes |= {label for _, label in distinct_rows if isinstance(label, str)}
    if directory_classes and (is_multi_label or not classes <= directory_classes):
        raise UserError(
            f"The labels in {tables[0].name} are {format_truncated_list(sorted(classes))}, but the "
            f"class directories are {format_truncated_list(sorted(directory_classes))}. Each row "
            "needs one of those names."
        )
    source.task = "multi_label" if is_multi_label else "single_label"
    source.classes = sort_naturally(classes | directory_classes)
    return [[targets.get(row) for row in table_rows] for table_rows in rows]
