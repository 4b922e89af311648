"""Recognizes bounding boxes in tables, so that coordinates never become classes."""

import re

from image_shards.formats.table import Columns, normalize_column_name
from image_shards.options import ConvertOptions
from image_shards.sources.tables.join import Table
from image_shards.sources.task_inference import requests_multi_label
from image_shards.sources.unsupported import create_detection_error
from image_shards.utils.paths import get_file_name, get_parent_directory

IMAGE_LABELS_REMEDY = "To label each image with the classes of its boxes, set --task=multi_label."
_BOX_COLUMN_SETS = (
    {"xmin", "ymin"},
    {"x1", "y1", "x2", "y2"},
    {"x", "y", "w", "h"},
    {"x", "y", "width", "height"},
    {"xcenter", "ycenter"},
)
_BOX_COLUMN = re.compile(r"b?box(es)?|boundingbox(es)?|objects")
# Kaggle's `n01440764 0 12 180 250`, with an optional confidence, repeated for each object.
_LABELED_BOX = re.compile(r"(\S*[^\d\s.-]\S*)(?: +-?[\d.]+){4,5}(?: +|$)")
_LABELED_BOXES = re.compile(f"(?:{_LABELED_BOX.pattern})+")


def has_box_columns(columns: Columns) -> bool:
    """Returns whether the column names are those of box coordinates."""
    keys = set(map(normalize_column_name, columns))
    return any(map(keys.issuperset, _BOX_COLUMN_SETS)) or any(map(_BOX_COLUMN.fullmatch, keys))


def reduce_boxes_to_labels(table: Table, options: ConvertOptions) -> bool:
    """Replaces cells of labeled boxes, as in Kaggle's ImageNet, by their class.

    Returns:
        Whether such a column only repeats the names of the images' directories.

    Raises:
        UserError: The table's only column has unlabeled boxes, or an image has several classes.
    """
    for name, cells in table.columns.items():
        sample = [cell for cell in cells[:200] if 0 < len(cell) < 2000]
        is_only_column = len(table.columns) == 1 and "label_separator" not in options
        if sample and all(map(_LABELED_BOXES.fullmatch, sample)):
            class_sets = [sorted(set(_LABELED_BOX.findall(cell))) for cell in cells]
            if max(map(len, class_sets)) > 1 and not requests_multi_label(options):
                raise create_detection_error(table.name, remedy=IMAGE_LABELS_REMEDY)
            table.columns[name] = list(map("|".join, class_sets))
            directories = [get_file_name(get_parent_directory(file)) for file in table.files]
            return table.columns[name] == directories
        if (
            is_only_column
            and sample
            and (has_box_columns(table.columns) or all(map(_is_numeric_box_cell, sample)))
        ):
            raise create_detection_error(table.name)
    return False


def _is_numeric_box_cell(cell: str) -> bool:
    """Darknet's `x1,y1,x2,y2,class`, or `confidence x y width height`, for each object."""
    return all(re.fullmatch(r"\d+(,\d+){4}", box) for box in cell.split()) or (
        "." in cell and len(cell.split()) >= 5 and not cell.strip("0123456789. ")
    )
