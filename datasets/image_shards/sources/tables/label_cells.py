"""Parses the cells of label columns into class names, label sets and numbers."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from image_shards.errors import UserError
from image_shards.formats.table import Columns
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.sources.numeric_cells import is_number, parse_numbers
from image_shards.utils.paths import casefold_name
from image_shards.utils.text import normalize_class_name

Label = str | frozenset[str] | None
# What spreadsheets, pandas and databases write for a missing value.
_MISSING_VALUE = re.compile(
    r"(?i:#?n/a( n/a)?|#na|<na>|#(null!|value!|ref!|div/0!|name\?|num!))|-?(NaN|nan)|NULL|null|\\N"
)
_MISSING_NUMBER = re.compile(r"(?i)na|none|nan|null|missing|\?|-+")  # Classes in a text column.
_MINUS_ONE = re.compile(r"-1([.,]0+)?")
_LIST_CELL = re.compile(r"""\[.*\]|[({]['"].*[)}]""")
_LIST_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|("(?:[^"\\]|\\.)*")|([^\s,][^,]*)""")
_BINARY_VALUES = {
    **dict.fromkeys(("0", "", "false", "no"), False),
    **dict.fromkeys(("1", "true", "yes"), True),
}


def parse_binary_cell(cell: str) -> bool | None:
    """Returns the truth value of a cell such as `1.0`, `yes` or a blank; None for other text."""
    text = cell.lower()
    return _BINARY_VALUES.get(
        re.sub(r"([.,]0+)?(e\+?0+)?$", "", text) if text[:1].isdigit() else text
    )


def is_binary_column(cells: list[str]) -> bool:
    """Returns whether every cell is a truth value or -1."""
    return all(parse_binary_cell(c) is not None or _MINUS_ONE.fullmatch(c) for c in set(cells))


def parse_binary_columns(columns: Columns, options: ConvertOptions, table_name: str) -> list[Label]:
    """Returns, for each row, the names of the columns that are true.

    A row with a blank cell and no true cell is unlabeled (None), unless --uncertain_labels is set.
    If all cells are 1 or -1, as in CelebA, -1 is false.

    Raises:
        UserError: A cell is not a truth value, or is -1 and --uncertain_labels is not set.
    """
    flags, uncertain_labels = {}, options.get("uncertain_labels")
    is_signed = all(
        parse_binary_cell(c) is not False for cells in columns.values() for c in set(cells)
    )
    for name, cells in columns.items():
        values = {cell: parse_binary_cell(cell) for cell in set(cells)}
        for cell in filter(_MINUS_ONE.fullmatch, list(values)):
            if not uncertain_labels and not is_signed:
                raise UserError(
                    f"The column {name} of {table_name} contains {cell}, which marks an uncertain "
                    "label. Set --uncertain_labels=positive or --uncertain_labels=negative."
                )
            values[cell] = uncertain_labels == "positive"
        if invalid_cells := sorted(cell for cell, value in values.items() if value is None):
            raise UserError(
                f"Several label columns must contain only 0 and 1, but {name} in {table_name} "
                f"contains {invalid_cells[0]!r}. For numeric targets, set --task=regression."
            )
        flags[normalize_class_name(name)] = [values[cell] for cell in cells]
    rows = list(zip(*flags.values(), strict=True))
    label_sets = {
        row: frozenset(name for name, is_true in zip(flags, row, strict=True) if is_true)
        for row in set(rows)
    }
    blank_flags = ("" in row for row in zip(*columns.values(), strict=True))
    return [
        None if has_blank and not label_sets[row] and not uncertain_labels else label_sets[row]
        for row, has_blank in zip(rows, blank_flags, strict=True)
    ]


def parse_numeric_cells(
    cells: Iterable[str], options: ConvertOptions, description: str
) -> dict[str, float | None]:
    """Returns the value of each distinct cell of a regression column; None if it is missing.

    Raises:
        UserError: A cell is neither a number nor missing. `description` names the column.
    """
    distinct_cells = set(cells)
    missing_cells = {"", *normalize_to_list(options.get("missing_label"))}
    for pattern in (_MISSING_VALUE, _MISSING_NUMBER):
        missing_cells.update(filter(pattern.fullmatch, distinct_cells))
    separator = options.get("decimal_separator")
    values = parse_numbers(distinct_cells - missing_cells, description, separator)
    return {cell: values.get(cell) for cell in distinct_cells}


def parse_label_cells(
    cells: Iterable[str], separator: str | None, options: ConvertOptions, table_name: str
) -> tuple[dict[str, Label], list[str]]:
    """Parses the cells of one classification column.

    Args:
        cells: All cells, with repeats, which decide the preferred spelling of a class.
        separator: The delimiter between labels, "none" for one class in a cell, or None to detect.
        options: The conversion options.
        table_name: Names the table in errors.

    Returns:
        The label of each distinct cell, and a description of each set of merged spellings.

    Raises:
        UserError: The separator is ambiguous.
    """
    counts = Counter(cells)
    texts = {cell: normalize_class_name(cell) for cell in counts}
    missing_texts = _find_missing_cells(set(texts.values()), options)
    texts = {cell: text for cell, text in texts.items() if text not in missing_texts}
    filled_texts = set(filter(None, texts.values()))
    if (
        filled_texts
        and "label_separator" not in options
        and all(map(_LIST_CELL.fullmatch, filled_texts))
    ):
        cell_names = _parse_list_cells({c: text for c, text in texts.items() if text}, table_name)
        separator = ","
    else:
        separator = separator or _detect_separator(filled_texts, table_name)
        cell_names = {cell: _split_labels(text, separator) for cell, text in texts.items()}
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, names in cell_names.items():
        for name in names:
            spellings[_get_spelling_key(name)][name] += counts[cell]
    preferred_spellings = {
        key: min(variants, key=lambda name: (-variants[name], name.swapcase()))
        for key, variants in spellings.items()
    }
    labels: dict[str, Label] = dict.fromkeys(counts)
    for cell, names in cell_names.items():
        classes = [preferred_spellings[_get_spelling_key(name)] for name in names]
        labels[cell] = frozenset(classes) if separator != "none" else next(iter(classes), None)
    merged = [" = ".join(sorted(variants)) for variants in spellings.values() if len(variants) > 1]
    return labels, sorted(merged)


def _find_missing_cells(texts: set[str], options: ConvertOptions) -> set[str]:
    if "missing_label" in options:
        return set(normalize_to_list(options["missing_label"])) - {"none"}
    missing = set(filter(_MISSING_VALUE.fullmatch, texts))
    ambiguous = set(filter(_MISSING_NUMBER.fullmatch, texts))
    others = texts - missing - ambiguous - {""}
    return missing | ambiguous if len(others) > 1 and all(map(is_number, others)) else missing


def _parse_list_cells(texts: dict[str, str], table_name: str) -> dict[str, list[str]]:
    """Parses lists as JSON, Python and NumPy print them. A multi-hot vector gives its indices."""
    lists = {}
    for cell, text in texts.items():
        content = text[1:-1].strip()
        if re.fullmatch(r"[\d\s.,-]*", content):
            items = [_strip_zero_fraction(n.rstrip(".")) for n in content.replace(",", " ").split()]
        else:
            items = [
                _unquote(double_quoted) if double_quoted else single_quoted or bare.strip()
                for single_quoted, double_quoted, bare in _LIST_ITEM.findall(content)
            ]
        if content[:1] in ("[", "{") or any(re.fullmatch(r"-?\d*\.\d+", item) for item in items):
            raise UserError(
                f"In {table_name}, the cell {text[:60]!r} is not a list of labels. Coordinates and "
                "nested objects, such as bounding boxes, are not supported as classes. Set another "
                "--label_column."
            )
        lists[cell] = list(filter(None, map(normalize_class_name, items)))
    lengths = set(map(len, lists.values()))
    is_binary = all(item in ("0", "1") for items in lists.values() for item in items)
    if is_binary and len(lengths) == 1 and max(lengths) > 1:
        return {
            c: [str(n) for n, item in enumerate(items) if item == "1"] for c, items in lists.items()
        }
    return lists


def _unquote(text: str) -> str:
    try:
        return str(json.loads(text))
    except json.JSONDecodeError:  # A backslash that is not an escape.
        return text[1:-1]


def _split_labels(text: str, separator: str) -> list[str]:
    parts = [text] if separator == "none" else text.split(separator)
    return [_strip_zero_fraction(part.strip()) for part in parts if part.strip()]


def _detect_separator(texts: set[str], table_name: str) -> str:
    """Distinguishes `cat dog`, which is two labels, from `golden retriever`, which is one."""
    for separator in "|;, ":
        token_lists = {
            tuple(casefold_name(token.strip()) for token in text.split(separator))
            for text in map(_strip_zero_fraction, texts)
        }
        combinations = [tokens for tokens in token_lists if len(tokens) > 1]
        if not combinations:
            continue
        single_tokens = {tokens[0] for tokens in token_lists if len(tokens) == 1}
        combined_tokens = {token for tokens in combinations for token in tokens}
        token_count = len(single_tokens | combined_tokens)
        if (
            separator == "|"
            or combined_tokens <= single_tokens
            or (separator == " " and all(map(str.isdecimal, combined_tokens)))
            or (len(token_lists) > 2 * token_count and len(set(map(len, token_lists))) > 1)
        ):
            return separator
        if any(map(single_tokens.issuperset, combinations)) or len(token_lists) > token_count:
            raise UserError(
                f"In {table_name}, {separator.join(min(combinations))!r} could be one class or "
                f"several labels. Set --label_separator=none or --label_separator='{separator}'."
            )
    return "none"


def _get_spelling_key(name: str) -> str:
    if len(name) == 1 and not name.isdecimal():  # Character datasets distinguish A from a.
        return name
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".\0") or name


def _strip_zero_fraction(cell: str) -> str:
    """Spreadsheets and pandas write 3 as 3.0 or 3,00."""
    return match[1] if (match := re.fullmatch(r"(-?\d+)(\.0+|,00)", cell)) else cell
