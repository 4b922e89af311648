"""The options of a conversion. This module has no slow imports, so that `--help` is fast."""

import math
import re
from typing import Annotated, Literal, TypedDict, cast

from image_shards.dataset import ImageSpec, IntensityRange, ResizeMode, TaskName
from image_shards.errors import UserError
from image_shards.utils.validation import check_range, normalize_options, validate_options

MAX_SIDE = 8192
_RANGES = {
    "validation_fraction": (0, 0.9),
    "folds": (2, 100),
    "seed": (0, 2**63 - 1),
    "mask_void": (0, 255),
    "class_level": (1, 32),
}


class ConvertOptions(TypedDict, total=False):
    """The options that determine a dataset's content. Omitted ones are inferred and reported."""

    task: Annotated[TaskName, "The kind of target. Default: inferred from the source."]
    labels: Annotated[
        list[str] | str,
        "Label table (CSV, TSV, JSON Lines, Parquet or a spreadsheet), one for each split. "
        "'folders' ignores tables, and 'tables' prefers those in the source to its class "
        "directories.",
    ]
    id_column: Annotated[str, "Column of the table that names the image."]
    label_column: Annotated[
        list[str] | str, "Column with the label; repeat for 0/1 columns or regression targets."
    ]
    decimal_separator: Annotated[
        Literal[".", ","], "Of regression targets. Default: the one with which every cell parses."
    ]
    soft_labels: Annotated[
        bool, "Read a column of probabilities for each class, as predict --probabilities writes."
    ]
    label_separator: Annotated[str, "Separator of several labels in a cell, or 'none'."]
    missing_label: Annotated[
        list[str] | str,
        "Cell value for no label, or 'none'. Default: #N/A, NaN and similar.",
    ]
    group_column: Annotated[str, "Column, such as a patient id, whose rows stay in one split."]
    masks: Annotated[str, "Directory, archive or path pattern of segmentation masks."]
    mask_void: Annotated[int, "Mask value that belongs to no class."]
    run_order: Annotated[
        Literal["columns", "rows"], "Pixel order of run lengths. Default: inferred."
    ]
    uncertain_labels: Annotated[
        Literal["positive", "negative"], "What -1 means in columns of 0 and 1; blanks are then 0."
    ]
    class_level: Annotated[int, "Level of nested directories that names the class. Default: 1."]
    class_names: Annotated[
        str,
        "File that names the class codes; pascal_voc, cityscapes, oxford_pet or camvid; or 'none' "
        "to keep the codes. Default: such a file in the source, if the classes are integers.",
    ]
    split_lists: Annotated[
        list[str] | str,
        "File in the source that lists a split's images, or 'none'. Default: "
        "files such as train.txt and test.txt.",
    ]
    exclude: Annotated[list[str] | str, "Name or glob pattern of files or directories to omit."]
    unused_files: Annotated[
        Literal["ignore"],
        "Convert although unused files may contain labels, splits, class names or masks.",
    ]
    image_size: Annotated[
        str | int, "Stored size: N for a square, or HxW. Default: a common aspect ratio is kept."
    ]
    resize: Annotated[ResizeMode, "How other aspect ratios are resized. Default: stretch."]
    intensity_range: Annotated[
        str,
        "LOW,HIGH: the values of 16-bit and float images that become black and white; or 'full' "
        "for 0 to 65535, and 0 to 1. Default: measured over all images.",
    ]
    pages: Annotated[
        Literal["first"],
        "Keep only the first page of each TIFF stack. Default: stacks are rejected.",
    ]
    encoding: Annotated[
        Literal["raw", "compressed"], "How pixels are stored. Default: raw, unless that is large."
    ]
    validation_fraction: Annotated[
        float, "Fraction of train used for validation. Default: 0.1 if only train has labels."
    ]
    folds: Annotated[int, "Divide train into this many folds, for training with --fold."]
    duplicates: Annotated[
        Literal["similar", "exact"],
        "Which duplicates stay in one split or fold. Default: similar, which includes recompressed "
        "and resized copies. exact means equal file bytes.",
    ]
    seed: Annotated[int, "Random seed of the splits and the order. Default: 0."]


# With a run's stored image spec and task, these convert a source as 0.1.0 did by default.
RELEASED_DEFAULTS: ConvertOptions = {
    "labels": "tables",
    "missing_label": "none",
    "class_names": "none",
    "unused_files": "ignore",
    "intensity_range": "full",
    "duplicates": "exact",
}


def parse_options(options: ConvertOptions) -> ConvertOptions:
    """Returns normalized options. Raises UserError for an unknown or invalid one."""
    options = cast(ConvertOptions, normalize_options(options))
    validate_options(options, ConvertOptions, _RANGES)
    if options.get("label_separator") == "":
        raise UserError("--label_separator is empty. Quote a space as ' ', or use none.")
    get_image_size(options)
    get_intensity_range(options)
    return options


def get_image_size(options: ConvertOptions) -> tuple[int, int] | None:
    """Returns the height and width that `image_size` sets. Raises UserError if it is invalid."""
    if (text := options.get("image_size")) is None:
        return None
    if not (match := re.fullmatch(r"(-?\d+)(?:x(\d+))?", str(text))):
        raise UserError(f"--image_size must be N or HxW, such as 224 or 128x512, not {text!r}.")
    height, width = int(match[1]), int(match[2] or match[1])
    for side in (height, width):
        check_range("image_size", side, 1, MAX_SIDE)
    return height, width


def get_intensity_range(options: ConvertOptions) -> IntensityRange | None:
    """Returns the range that `intensity_range` sets; None if it is 'full' or omitted."""
    if (text := options.get("intensity_range", "full")) == "full":
        return None
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise UserError(
            f"--intensity_range must be LOW,HIGH with LOW below HIGH, such as 0,4095, or full, not "
            f"{text!r}."
        )
    return low, high


def format_intensity_range(intensity_range: IntensityRange | None) -> str:
    """Returns the value of --intensity_range that parses to exactly this range."""
    if not intensity_range:
        return "full"
    return ",".join(repr(value).removesuffix(".0") for value in intensity_range)


def get_image_options(spec: ImageSpec) -> ConvertOptions:
    """Returns the options that convert a source's images to `spec`."""
    return {
        "image_size": f"{spec.height}x{spec.width}",
        "resize": spec.resize,
        "intensity_range": format_intensity_range(spec.intensity_range),
        "pages": "first",  # Prediction also reads only the first page.
    }


def normalize_to_list(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or [])
