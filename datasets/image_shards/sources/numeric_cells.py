"""Recognizes and parses numbers in table cells, as spreadsheets format them."""

import math
import re
from collections import Counter
from collections.abc import Collection

from image_shards.errors import UserError

_NUMBER = re.compile(r"(?i)[-+]?[$€£¥]? ?(\d[\d,]*\.?\d*|[.,]\d+)(e[-+]?\d+)? ?[%$€£¥°]?")
_UNIT = re.compile(r"(?<=\d) ?[^\W\d_]{1,6}$")
_DECORATION = re.compile(r"[\s$€£¥%°'\u2019]")
# With a thousands separator, for each decimal separator.
_NUMBER_FORMATS = {
    decimal: re.compile(
        rf"(?i)[-+]?(([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d+)(\{decimal}\d*)?|\{decimal}\d+)(e[-+]?\d+)?"
    )
    for decimal, group in (".,", ",.")
}
_MAX_FLOAT32 = 3.4e38


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a number, with an optional currency, percent or degree sign."""
    return _NUMBER.fullmatch(cell) is not None


def find_common_unit(cells: Collection[str]) -> str:
    """Returns the most frequent alphabetic suffix after a number, such as " kg", or ""."""
    units = Counter(match[0] for cell in cells if (match := _UNIT.search(cell)))
    return max(units, key=units.__getitem__, default="")


def parse_numbers(
    cells: Collection[str], description: str, decimal_separator: str | None = None
) -> dict[str, float]:
    """Parses the distinct cells of one column, which must share a unit and a decimal separator.

    Args:
        cells: Non-empty cell values. Currency, percent and unit suffixes are dropped.
        description: Names the column in errors.
        decimal_separator: "." or ","; by default the one with which every cell parses.

    Returns:
        The value of each cell.

    Raises:
        UserError: A cell is not a finite number, or a comma could be either kind of separator.
    """
    unit = find_common_unit(cells).strip()
    texts = {c: _DECORATION.sub("", c.removesuffix(unit)).replace("\u2212", "-") for c in cells}
    invalid_cells = {
        separator: sorted(cell for cell, text in texts.items() if not pattern.fullmatch(text))
        for separator, pattern in _NUMBER_FORMATS.items()
        if decimal_separator in (None, separator)
    }
    separator = min(invalid_cells, key=lambda separator: len(invalid_cells[separator]))
    if invalid_cells[separator]:
        raise UserError(
            f"{description} contains {invalid_cells[separator][0]!r}, which is not a number with "
            f"the decimal separator {separator!r}. Correct the cell, declare it with "
            "--missing_label, or set another --label_column."
        )
    with_comma = sorted(cell for cell, text in texts.items() if "," in text)
    if with_comma and invalid_cells == {".": [], ",": []}:
        raise UserError(
            f"{description} contains {with_comma[0]!r}, whose comma could separate decimals or "
            "thousands. Set --decimal_separator=, or --decimal_separator=."
        )
    thousands_separator = "," if separator == "." else "."
    values = {
        cell: float(text.replace(thousands_separator, "").replace(",", "."))
        for cell, text in texts.items()
    }
    for cell, value in values.items():
        if not math.fabs(value) < _MAX_FLOAT32:
            raise UserError(f"{description} contains {cell!r}, which exceeds the float32 range.")
    return values
