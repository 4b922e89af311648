"""Reads a sample submission, and finds which image and class each of its rows is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from image_shards import storage
from image_shards.errors import UserError
from image_shards.formats.table import Columns, normalize_column_name, read_columns
from image_shards.resolve import resolve_uri
from image_shards.utils.paths import IMAGE_EXTENSIONS, get_extension
from image_shards.utils.text import normalize_class_name
from pipeline.tasks.base import Task

FRACTION = re.compile(r"-?\d*[.,]\d+")
_ID_COLUMN = re.compile(r"(image|img|file)?(id|name|code|path)?")
_CLASS_COLUMN = re.compile(r"(class|label|category|celltype|organ)(id|name)?")


@dataclass(frozen=True)
class SampleTable:
    """The rows that a submission must have.

    Attributes:
        columns: Every column's cells, in the file's order.
        id_name: The column that names the images.
        value_names: The columns to fill with predictions.
        image_ids: Each row's image.
        row_classes: Each row's class, in a table of masks with a row for each image and class.
    """

    path: str
    columns: Columns
    id_name: str
    value_names: list[str]
    image_ids: list[str]
    row_classes: list[str] | None = None


def read_sample(path: str, task: Task) -> SampleTable:
    """Raises UserError unless `path` is a table with a header, ids and another column."""
    if not storage.exists(resolved_path := resolve_uri(path)):
        raise UserError(f"--sample_submission={path} does not exist.")
    columns = read_columns(storage.read_bytes(resolved_path), path, _is_file_name, keep_empty=True)
    if len(columns) < 2 or next(iter(columns)) == "1" or not any(map(any, columns.values())):
        raise UserError(f"{path} needs a header, and rows with an id and a prediction.")
    class_name = _find_class_column(columns) if task.is_per_pixel else None
    names = [name for name in columns if name != class_name]
    id_name = _find_id_column({name: columns[name] for name in names}, task.classes)
    names.remove(id_name)
    table = SampleTable(path, columns, id_name, names, columns[id_name])
    if class_name:
        return _read_class_column(table, class_name, task)
    return _split_combined_ids(table, task) if task.is_per_pixel and len(names) == 1 else table


def _find_id_column(columns: Columns, classes: Sequence[str]) -> str:
    """Predictions are placeholders, so the ids are the most varied. A tie goes to the first."""
    class_names = set(map(normalize_column_name, classes))

    def compute_rank(name: str) -> tuple[int, ...]:
        cells, normalized_name = set(columns[name]) - {""}, normalize_column_name(name)
        has_id_name = bool(_ID_COLUMN.fullmatch(normalized_name))
        return (
            any(map(_is_file_name, cells)),
            has_id_name or normalized_name not in class_names,
            has_id_name or not any(map(FRACTION.fullmatch, cells)),
            len(cells),
            has_id_name,
        )

    return max(columns, key=compute_rank)


def _find_class_column(columns: Columns) -> str | None:
    names = [name for name in columns if _CLASS_COLUMN.fullmatch(normalize_column_name(name))]
    return names[0] if names and len(columns) == 3 else None


def _read_class_column(table: SampleTable, class_name: str, task: Task) -> SampleTable:
    """If each image has one row, all with the same class, that is a placeholder for every class."""
    row_classes = list(map(normalize_class_name, table.columns[class_name]))
    if len(set(row_classes)) > 1 or len(set(table.image_ids)) < len(table.image_ids):
        return replace(table, row_classes=row_classes)
    classes = [name for index, name in enumerate(task.classes) if index != task.background_index]
    columns = {name: [x for x in cells for _ in classes] for name, cells in table.columns.items()}
    columns[class_name] = classes * len(table.image_ids)
    return replace(
        table, columns=columns, image_ids=columns[table.id_name], row_classes=columns[class_name]
    )


def _split_combined_ids(table: SampleTable, task: Task) -> SampleTable:
    """Splits ids such as `0002cc93b.jpg_1`. An id such as `scan_1` may name only an image."""
    image_ids, _, suffixes = zip(*(x.rpartition("_") for x in table.image_ids), strict=True)
    row_classes = list(map(normalize_class_name, suffixes))
    is_combined = (
        re.search(r".(class(id)?|label)$", normalize_column_name(table.id_name))
        or all(map(_is_file_name, image_ids))
        or (len(task.classes) > 2 and set(row_classes) <= set(task.classes))
    )
    if is_combined and all(image_ids):
        return replace(table, image_ids=list(image_ids), row_classes=row_classes)
    return table


def _is_file_name(cell: str) -> bool:
    return get_extension(cell) in IMAGE_EXTENSIONS
