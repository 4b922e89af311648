"""Maps the pixel values of a set of masks to classes."""

import re
from collections.abc import Collection, Sequence
from functools import partial

from image_shards.dataset import VOID
from image_shards.errors import UserError
from image_shards.formats.table import decode_text, normalize_column_name, read_columns
from image_shards.imaging.masks import (
    GRAY_MULTIPLIER,
    MAX_VALUE_COUNT,
    MaskCoding,
    find_distinct_values,
)
from image_shards.options import ConvertOptions
from image_shards.sources.base import UNLISTED_MASK_COLORS, Source
from image_shards.sources.file_listing import Files
from image_shards.sources.masks.content import are_edges_smoothed
from image_shards.sources.masks.known_datasets import (
    KnownDataset,
    get_requested_dataset,
    identify_dataset,
)
from image_shards.storage.byte_ranges import (
    ByteRange,
    ByteRangeFields,
    convert_to_tuples,
    read_range,
    read_ranges,
)
from image_shards.utils.paths import get_extension
from image_shards.utils.process_pool import ProcessPool, split_into_chunks
from image_shards.utils.text import normalize_class_name

ColorTable = dict[int, str]  # Class names by 0xRRGGBB.
_COLOR_TABLE_NAME = re.compile(r"(?i)(class|label|colou?r|palette)[^/]*\.(csv|tsv|txt)$")
_VOID_NAMES = ("void", "ignore", "unlabeled", "unlabelled")
# CamVid's `64 128 64 Animal`, and CVAT's `cat:128,0,0::`.
_COLOR_LINE_FORMATS = (
    re.compile(r"(?m)^\s*(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)\s+(?P<name>\S.*)"),
    re.compile(r"(?m)^(?P<name>[^#:\n]+):(?P<r>\d+),(?P<g>\d+),(?P<b>\d+)"),
)


def read_color_table(files: Files) -> tuple[str | None, ColorTable]:
    """Returns the name and the content of the first color table among `files`, if any.

    Raises:
        UserError: A color component is not a number from 0 to 255.
    """
    for name, file in files.items():
        if not _COLOR_TABLE_NAME.search(name) or file.size > 2**20:
            continue
        table = {}
        for class_name, *color in _read_color_rows(read_range(file), name):
            try:
                value = int.from_bytes(bytes(int(float(component)) for component in color))
            except ValueError:
                raise UserError(
                    f"In {name}, the color of {class_name!r} is {color}; expected three numbers "
                    "from 0 to 255."
                ) from None
            table[value] = normalize_class_name(class_name)
        if table:
            return name, table
    return None, {}


def _read_color_rows(data: bytes, name: str) -> list[tuple[str, ...]]:
    """Returns the class name, red, green and blue of each row."""
    if get_extension(name) == "txt":
        text = decode_text(data)
        matches = (match for pattern in _COLOR_LINE_FORMATS for match in pattern.finditer(text))
        return [match.group("name", "r", "g", "b") for match in matches]
    columns = {
        normalize_column_name(column_name): cells
        for column_name, cells in read_columns(data, name, str.isdecimal).items()
    }
    channels = [columns.pop(c, []) or columns.pop(c[0], []) for c in ("red", "green", "blue")]
    text_columns = [cells for cells in columns.values() if not "".join(cells).isdecimal()]
    if not text_columns or not all(channels):
        return []
    return [row for row in zip(text_columns[0], *channels, strict=True) if any(row)]


def assign_classes(
    source: Source,
    table: ColorTable,
    options: ConvertOptions,
    pool: ProcessPool,
    mask_root: str = "",
    mask_names: Collection[str] = (),
) -> KnownDataset | None:
    """Sets the classes and the mask coding of `source` from a pass over all its masks.

    Args:
        source: A source whose targets are mask files.
        table: The source's color table, which may be empty.
        options: The conversion options.
        pool: Worker processes for the pass.
        mask_root: The directory that contains the masks.
        mask_names: Their paths below it, which may identify a public dataset.

    Returns:
        The public dataset whose classes were applied, if any.

    Raises:
        UserError: The masks have too many distinct values to be class indices.
    """
    masks = [example.target for example in source.examples if isinstance(example.target, ByteRange)]

    def scan_values(palette_as_color: bool) -> set[int]:
        chunks = split_into_chunks(convert_to_tuples(masks), 1024)
        return set().union(*pool.map(partial(_scan_chunk, palette_as_color), chunks))

    palette_as_color = bool(table)
    values = scan_values(palette_as_color)
    if table and len(values - table.keys()) > len(values) / 2:
        # The masks contain row indices of the table, not its colors.
        values, palette_as_color = scan_values(False), False
        if _convert_to_indices(values) is not None:
            table = _convert_to_colors(dict(enumerate(table.values())))
    indices = _convert_to_indices(values)
    void_value = options.get("mask_void")
    if known_dataset := get_requested_dataset(options.get("class_names")):
        table = {}
    elif indices is not None and not table:
        known_dataset = identify_dataset(mask_root, mask_names, indices)
    void_colors = set() if void_value is None else {void_value * GRAY_MULTIPLIER}
    if table:
        unlisted = sorted(values - table.keys() - void_colors - {VOID * GRAY_MULTIPLIER})
        source.findings[UNLISTED_MASK_COLORS] = [f"#{value:06x}" for value in unlisted]
        table = {value: name for value, name in table.items() if name.lower() not in _VOID_NAMES}
    elif (
        known_dataset
        and indices is not None
        and indices <= {*known_dataset.classes, *known_dataset.void_values}
    ):
        source.layout += f", with the classes of {known_dataset.name}"
        table = _convert_to_colors(known_dataset.classes)
    elif known_dataset:
        raise UserError(
            f"--class_names={known_dataset.option_value}, but the masks have values that "
            f"{known_dataset.name} does not use."
        )
    elif indices and _is_smoothed_binary(indices, masks):
        source.layout += ", thresholded because their edges are smoothed"
        threshold = max(indices) / 2
        table = _convert_to_colors(
            {n: ("background", "foreground")[n > threshold] for n in sorted(indices)}
        )
    else:
        table = name_mask_values(values - void_colors)
    table = {value: name for value, name in table.items() if value not in void_colors}
    source.classes = tuple(dict.fromkeys(table.values()))
    if len(source.classes) > VOID or len(values) > MAX_VALUE_COUNT:
        raise _create_value_count_error(len(values))
    class_indices = {value: source.classes.index(name) for value, name in table.items()}
    source.mask_coding = MaskCoding(class_indices, palette_as_color)
    return known_dataset


def name_mask_values(values: set[int]) -> ColorTable:
    """Returns a class name for each of the 0xRRGGBB `values` of masks that is not void.

    Raises:
        UserError: The gray levels are too many to be class indices.
    """
    if (indices := _convert_to_indices(values)) is None:
        return {value: f"#{value:06x}" for value in sorted(values)}
    return _convert_to_colors(_name_indices(indices))


def _is_smoothed_binary(levels: set[int], masks: list[ByteRange]) -> bool:
    """Returns whether the masks are black and white, with other gray levels only on the edges."""
    white = max(levels)
    grays = levels - {0, white}
    if white < 250 or len(grays) < 3 or not min(grays) < white / 2 < max(grays):
        return False
    return are_edges_smoothed(masks, {0, 1, 2, 3, *range(white - 3, white + 1)})


def _scan_chunk(palette_as_color: bool, masks: Sequence[ByteRangeFields]) -> set[int]:
    return find_distinct_values(read_ranges(masks), palette_as_color)


def _convert_to_indices(colors: set[int]) -> set[int] | None:
    """Returns the gray levels of `colors`, or None unless all are gray."""
    if any(color % GRAY_MULTIPLIER for color in colors):
        return None
    return {color // GRAY_MULTIPLIER for color in colors}


def _convert_to_colors(names: dict[int, str]) -> ColorTable:
    return {index * GRAY_MULTIPLIER: name for index, name in names.items()}


def _name_indices(values: set[int]) -> dict[int, str]:
    """Keeps dense indices, with 255 as void. Sparse gray levels become one class each."""
    if values <= {0, VOID}:
        return {0: "background", VOID: "foreground"}
    indices = sorted(values - {VOID})
    if indices[-1] >= 40 and indices[-1] >= 16 * len(indices):
        return {value: str(value) for value in sorted(values)}
    if VOID in values and indices[-1] > 230:
        raise _create_value_count_error(len(values))
    return {value: str(value) for value in range(indices[-1] + 1)}


def _create_value_count_error(value_count: int) -> UserError:
    return UserError(
        f"The masks have at least {value_count} distinct pixel values, which are not class "
        f"indices; the maximum class count is {VOID}. If they were smoothed, export them without "
        "interpolation. If these files are not masks, set --masks or --labels=folders."
    )
