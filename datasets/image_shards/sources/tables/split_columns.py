"""Reads the columns that assign rows to splits, or to groups that must share a split."""

import re
from collections.abc import Hashable, Sequence

from image_shards.errors import UserError
from image_shards.formats.table import Columns, normalize_column_name
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.sources.tables.label_cells import parse_binary_cell
from image_shards.sources.tables.label_columns import find_column, get_named_column, is_label_column
from image_shards.utils.paths import casefold_name
from image_shards.utils.split_names import infer_split, is_split_word
from image_shards.utils.text import format_truncated_list

_SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "datasets", "partition", "usage")
# FER2013 names its held-out splits after a Kaggle leaderboard.
_LEADERBOARD_SPLITS = {"publictest": "validation", "privatetest": "test"}
_SPLIT_FLAG_COLUMN = re.compile(r"(?:is|in)(train|val|test)(?:ing|id|idation)?(?:set|image|img)?")
_UNAMBIGUOUS_GROUP_COLUMN = re.compile(r"patient|(patient|subject|lesion|group)id")
# From the coarsest grouping to the finest, since one patient has several lesions.
_GROUP_COLUMNS = (
    re.compile(r"(patient|subject|participant|person)(u?id|no|number)?"),
    re.compile(r"(group|case|study|video)u?id"),
    re.compile(r"lesionu?id"),
)


def pop_split_column(
    columns: Columns, options: ConvertOptions, table_name: str
) -> list[str] | None:
    """Removes the split column from `columns`, and returns each row's split; None if it has none.

    That is a column named like `split`; else, beside other columns, one that contains only split
    names, or a flag such as `is_test`.

    Raises:
        UserError: The column contains values other than split names.
    """
    for name, cells in columns.items():
        if normalize_column_name(name) in _SPLIT_COLUMNS and any(cells):
            splits = {
                cell: _LEADERBOARD_SPLITS.get(normalize_column_name(cell)) or infer_split(cell)
                for cell in set(cells) - {""}
            }
            invalid_cells = sorted(cell for cell, split in splits.items() if not split)
            if not invalid_cells:
                return [splits.get(cell) or "train" for cell in columns.pop(name)]
            if any(map(is_split_word, splits)):
                raise UserError(
                    f"In {table_name}, the column {name} contains "
                    f"{format_truncated_list(map(repr, invalid_cells))}. Expected train, "
                    "validation or test in each row."
                )
    label_keys = set(map(normalize_column_name, normalize_to_list(options.get("label_column"))))
    for name in columns:
        if normalize_column_name(name) in label_keys or is_label_column(name):
            continue
        key = normalize_column_name(name)
        if len(columns) == 1 and key != "istest":  # It is the label.
            continue
        if row_splits := _parse_split_words(columns[name]) or _parse_split_flags(columns, name):
            del columns[name]
            return row_splits
        values = sorted(set(columns[name]) - {""})
        is_group = (
            "group_column" in options and find_column(columns, options["group_column"]) == name
        )
        if (
            key in ("split", "partition")
            and len(values) > 1
            and not is_group
            and "unused_files" not in options
        ):
            raise UserError(
                f"In {table_name}, the column {name} contains "
                f"{format_truncated_list(map(repr, values))}. Replace them with train, validation "
                "or test. To ignore the column, set --unused_files=ignore."
            )
    return None


def _parse_split_words(cells: list[str]) -> list[str] | None:
    if not all(map(is_split_word, cells)):
        return None
    splits = [infer_split(cell) or "train" for cell in cells]
    return splits if "train" in splits and len(set(splits)) > 1 else None


def _parse_split_flags(columns: Columns, name: str) -> list[str] | None:
    """Reads `is_test`, but not `is_train` beside `is_car`, or an `is_valid` that is mostly true."""
    if not (match := _SPLIT_FLAG_COLUMN.fullmatch(normalize_column_name(name))):
        return None
    flags = list(map(parse_binary_cell, columns[name]))
    if set(flags) != {False, True}:
        return None
    if match[1] == "train":
        if any(other != name and re.match(r"(?i:is)[\W_A-Z]", other) for other in columns):
            return None
        return ["train" if flag else "test" for flag in flags]
    if match[1] == "val" and flags.count(True) > len(flags) / 2:
        return None
    return [str(infer_split(match[1])) if flag else "train" for flag in flags]


def drop_group_columns(columns: Columns, options: ConvertOptions) -> Columns:
    """Returns `columns` without --group_column and columns such as `patient_id`."""
    group_column = "group_column" in options and find_column(columns, options["group_column"])
    return {
        name: cells
        for name, cells in columns.items()
        if name != group_column
        and not _UNAMBIGUOUS_GROUP_COLUMN.fullmatch(normalize_column_name(name))
    }


def find_group_column(
    columns: Columns, labels: Sequence[Hashable], options: ConvertOptions
) -> str | None:
    """Returns the column whose rows must share a split to prevent leakage, or None.

    Args:
        columns: The table's columns.
        labels: Each row's label.
        options: The conversion options; --group_column takes precedence.
    """
    if "group_column" in options:
        return options["group_column"]
    label_keys = set(map(normalize_column_name, normalize_to_list(options.get("label_column"))))
    for pattern in _GROUP_COLUMNS:
        for name, cells in columns.items():
            key = normalize_column_name(name)
            if not pattern.fullmatch(key) or key in label_keys:
                continue
            # A `subject` that is a function of the label describes the image, not a person.
            pair_count = len(set(zip(labels, cells, strict=True)))
            if _UNAMBIGUOUS_GROUP_COLUMN.fullmatch(key) or pair_count > len(set(labels)):
                return name
    return None


def read_groups(
    columns: Columns, group_column: str | None, splits: Sequence[str], table_name: str
) -> list[str]:
    """Returns each row's group, or "" where there is none.

    Raises:
        UserError: A table with train rows lacks `group_column`. Other splits are not subdivided.
    """
    if group_column and ("train" in splits or find_column(columns, group_column)):
        name = get_named_column(columns, group_column, "group_column", table_name)
        return list(map(casefold_name, columns[name]))
    return [""] * len(splits)
