"""Selects the columns of a table that contain the targets."""

import re
import shlex
from collections.abc import Callable, Sequence

from image_shards.errors import UserError
from image_shards.formats.table import Columns, normalize_column_name
from image_shards.sources.numeric_cells import find_common_unit
from image_shards.sources.tables.label_cells import is_binary_column, parse_binary_cell
from image_shards.utils.paths import get_file_name, get_parent_directory
from image_shards.utils.split_names import has_class_directories
from image_shards.utils.text import format_truncated_list

_LABEL_COLUMN = re.compile(
    r"(label|class|target|tag|categor(y|ie)|diagnosis|breed|cls)(e?s)?(name|id)?"
)
_ID_COLUMN = re.compile(r"(?i:(^|[\W_])u?id)$|[a-z](U?ID|Id)$")
_METADATA_COLUMN = re.compile(r"(remark|note|comment|description)s?|k?fold")
_NUMERIC_TEXT = re.compile(r"(?i)[^\w]*\d[\d\W]*(e[-+]?\d+)?")


def get_named_column(columns: Columns, requested_name: str, option: str, table_name: str) -> str:
    """Returns the column that the value `requested_name` of `option` denotes.

    Raises:
        UserError: The table has no such column.
    """
    if name := find_column(columns, requested_name):
        return name
    raise UserError(
        f"--{option} is {requested_name!r}, but {table_name} has "
        f"{format_truncated_list(columns, 30)}."
    )


def find_column(columns: Columns, requested_name: str) -> str | None:
    """Returns the column named `requested_name`, ignoring case and punctuation, or None."""
    if requested_name in columns:
        return requested_name
    key = normalize_column_name(requested_name)
    return next((name for name in columns if normalize_column_name(name) == key), None)


def is_label_column(name: str) -> bool:
    """Returns whether `name` is a usual name of a label column, such as `class_id`."""
    return _LABEL_COLUMN.fullmatch(normalize_column_name(name)) is not None


def is_metadata_column(name: str) -> bool:
    """Returns whether `name` is that of a comment or fold column."""
    return _METADATA_COLUMN.fullmatch(normalize_column_name(name)) is not None


def choose_label_columns(
    columns: Columns,
    files: Sequence[str],
    table_name: str,
    read_submission_columns: Callable[[], list[str]] = list,
) -> list[str]:
    """Infers which columns contain the classification labels.

    Args:
        columns: The candidate columns.
        files: Each row's image path.
        table_name: Names the table in errors.
        read_submission_columns: Returns the column names of any sample submission.

    Returns:
        One column of class names, several binary columns, or none if there is no candidate.

    Raises:
        UserError: The choice is ambiguous.
    """
    columns = {name: cells for name, cells in columns.items() if not _is_row_index(name, cells)}
    label_names = list(filter(is_label_column, columns))
    if len(label_names) > 1:
        label_names = _filter_submitted(label_names, read_submission_columns()) or label_names
    if len(label_names) == 1 or not columns:
        return label_names
    if has_class_directories(files):  # Then a column such as `photographer` is not the label.
        directories = [get_file_name(get_parent_directory(file)) for file in files]
        if matches := [name for name in label_names or columns if columns[name] == directories]:
            return matches[:1]
    elif len(columns) == 1:
        return list(columns)
    names = [name for name in columns if not is_metadata_column(name)]
    binary_names = [name for name in names if is_binary_column(columns[name])]
    other_names = [n for n in names if n not in binary_names and not _ID_COLUMN.search(n)]
    if not label_names and not other_names and len(binary_names) > 1:
        return binary_names
    for name in other_names if binary_names and not label_names else ():
        invalid_cells = [cell for cell in columns[name] if parse_binary_cell(cell) is None]
        if len(invalid_cells) < len(list(filter(None, columns[name]))) / 2:
            raise UserError(
                f"In {table_name}, the binary column {name} contains {invalid_cells[0]!r}. "
                "Replace it with 0 or 1."
            )
    remedy = "Set --label_column."
    if len(binary_names) > 1 and not label_names:
        flags = " ".join(f"--label_column={shlex.quote(name)}" for name in binary_names)
        remedy = f"Set --label_column; for all columns of 0 and 1, set {flags}."
    elif has_class_directories(files):
        remedy = "Set --label_column or, if the directories are the classes, --labels=folders."
    raise UserError(
        f"In {table_name}, the label could be {format_truncated_list(label_names or columns, 30)}. "
        + remedy
    )


def choose_regression_columns(
    columns: Columns, table_name: str, read_submission_columns: Callable[[], list[str]] = list
) -> list[str]:
    """Infers which columns contain the regression targets.

    Args:
        columns: The candidate columns.
        table_name: Names the table in errors.
        read_submission_columns: Returns the column names of any sample submission.

    Returns:
        The numeric columns that the sample submission has; else the only numeric column; else the
        only non-binary one, preferring one named `target` or `label`.

    Raises:
        UserError: The choice is ambiguous.
    """
    names = [n for n, c in columns.items() if not _is_row_index(n, c) and not is_metadata_column(n)]
    numeric_names = [name for name in names if _is_numeric_column(columns[name])]
    numeric_names = [name for name in numeric_names if not _ID_COLUMN.search(name)]
    if submitted_names := _filter_submitted(numeric_names, read_submission_columns()):
        return submitted_names
    continuous_names = [name for name in numeric_names if not is_binary_column(columns[name])]
    for candidates in (
        names,
        numeric_names,
        [name for name in continuous_names if normalize_column_name(name) in ("target", "label")],
        continuous_names,
    ):
        if len(candidates) == 1:
            return candidates
    if not names:
        return []
    if all(re.fullmatch(r"label_\d+", name) for name in names):  # The elements of one vector.
        return names
    raise UserError(
        f"In {table_name}, the regression target could be "
        f"{format_truncated_list(continuous_names or names, 30)}. Set --label_column "
        "(repeat it for several targets)."
    )


def _filter_submitted(names: list[str], submission_columns: list[str]) -> list[str]:
    keys = set(map(normalize_column_name, submission_columns))
    return [name for name in names if normalize_column_name(name) in keys]


def _is_numeric_column(cells: list[str]) -> bool:
    """Tolerates a minority of other cells, such as missing values, which parsing reports."""
    sample = list(filter(None, cells))[:1000]
    unit = find_common_unit(sample)
    count = sum(_NUMERIC_TEXT.fullmatch(cell.removesuffix(unit)) is not None for cell in sample)
    return count > len(sample) / 2


def _is_row_index(name: str, cells: list[str]) -> bool:
    return bool(re.match(r"(?i)unnamed|index$|__index", name)) and len(set(cells)) == len(cells)
