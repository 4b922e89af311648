"""Infers the delimiter and the header of a CSV file from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from image_shards.errors import UserError

# Returns a true value for a cell, such as an image's name, that cannot be in a header.
DataPredicate = Callable[[str], object]
COMMON_COLUMN_NAME = re.compile(
    r"(?i)(image|img|file|path|id|name|label|class|target|category|tag|r|red)s?"
    r"([\W_]?(id|name|path|file)s?)?|.+[\W_]id|pixel\d+"
)
_INSPECTED_CELL_COUNT = 32


class CsvLayout(NamedTuple):
    """How to parse a CSV file."""

    delimiter: str
    column_names: list[str]  # "1", "2" and so on if there is no header.
    skipped_line_count: int  # The lines before the first data row.


class _Row(NamedTuple):
    cells: list[str]
    line_number: int


def infer_csv_layout(lines: list[str], name: str, is_data: DataPredicate) -> CsvLayout:
    """Infers the layout, skipping any title rows above the header.

    Args:
        lines: The first lines of the file.
        name: Names the file in errors.
        is_data: Recognizes cells of data rows.

    Raises:
        UserError: All rows are empty, or two columns have the same name.
    """
    # Run-length masks exceed the csv module's field size limit, and only their start matters.
    lines = [re.sub(r"[\d ]{1000,}", "1 1", line.removeprefix("\ufeff")) for line in lines]

    def has_data(row: _Row) -> bool:
        return any(map(is_data, row.cells[:_INSPECTED_CELL_COUNT]))

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        rows = _parse_rows(lines, delimiter)
        width, row_count = _find_modal_width(rows)
        return any(map(has_data, rows)), row_count if width > 1 else 0, width

    delimiter = max(",;\t|", key=score_delimiter)
    if not score_delimiter(delimiter)[0] and score_delimiter(" ")[0]:  # Caffe's `path label`.
        delimiter = " "
    if not (rows := _parse_rows(lines, delimiter)):
        raise UserError(f"{name} has only empty rows.")
    width = _find_modal_width(rows)[0]
    rows = [row for row in rows if len(row.cells) == width]
    # A spreadsheet pads a title row with empty cells to the table's width.
    min_filled_count = min(2, max(sum(map(bool, row.cells)) for row in rows))
    rows = [row for row in rows if sum(map(bool, row.cells)) >= min_filled_count or has_data(row)]
    first_data_index = next((index for index, row in enumerate(rows) if has_data(row)), None)
    if not (header := _find_header(rows, first_data_index)):
        return CsvLayout(delimiter, [str(n + 1) for n in range(width)], rows[0].line_number - 1)
    names = [" ".join(cell.split()) or f"Unnamed {n + 1}" for n, cell in enumerate(header.cells)]
    if duplicates := [column for column, count in Counter(names).items() if count > 1]:
        raise UserError(f"{name} has two columns named {duplicates[0]!r}. Rename one.")
    return CsvLayout(delimiter, names, header.line_number)


def _parse_rows(lines: list[str], delimiter: str) -> list[_Row]:
    if delimiter == " ":
        lines = [line.rstrip() for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [_Row([cell.strip() for cell in cells], reader.line_num) for cells in reader]
    return [row for row in rows if any(row.cells)]


def _find_modal_width(rows: list[_Row]) -> tuple[int, int]:
    """Returns the most frequent cell count and its frequency. Later rows win ties over titles."""
    widths = Counter(len(row.cells) for row in reversed(rows))
    return widths.most_common(1)[0] if rows else (0, 0)


def _find_header(rows: list[_Row], first_data_index: int | None) -> _Row | None:
    candidates = rows[:first_data_index]
    header = max(candidates, key=_count_common_names, default=None)
    if not header or _count_common_names(header):
        return header
    # With no common column name, a row is the header only if its cells never recur below.
    data_cells = {cell for row in rows[first_data_index or 1 :] for cell in row.cells if cell}
    unique_rows = [r for r in candidates[: first_data_index or 1] if data_cells.isdisjoint(r.cells)]
    return unique_rows[-1] if unique_rows else None


def _count_common_names(row: _Row) -> int:
    return sum(bool(COMMON_COLUMN_NAME.fullmatch(c)) for c in row.cells[:_INSPECTED_CELL_COUNT])
