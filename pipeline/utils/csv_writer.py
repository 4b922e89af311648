"""Writes CSV files atomically, and escapes cells that a spreadsheet would run as formulas."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from image_shards import storage

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@contextmanager
def open_csv_writer(path: str, verbatim: bool = False) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Yields a function that writes one row. `verbatim` is for files that a scorer reads."""
    with (
        storage.write_atomically(path) as local_path,
        open(local_path, "w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        yield lambda row: writer.writerow(row if verbatim else map(_escape_formula, row))


def extend_header(header: Sequence[str], names: Sequence[str], prefix: str) -> list[str]:
    """Appends a column for each of `names`. One that is already in `header` gets `prefix`."""
    columns = list(header)
    for name in names:
        column = name
        while column in header or (column != name and column in names):
            column = prefix + column
        columns.append(column)
    return columns


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
