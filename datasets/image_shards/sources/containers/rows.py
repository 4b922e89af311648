"""Builds a source from rows that each embed an image, with the rules of label tables."""

import re
from collections.abc import Sequence

from image_shards.errors import UserError
from image_shards.formats.table import Columns
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.sources.base import ROWS_WITHOUT_LABEL, Example, Source
from image_shards.sources.class_names import rename_classes
from image_shards.sources.file_listing import FileListing, Files
from image_shards.sources.tables.join import Table
from image_shards.sources.tables.label_columns import find_column, get_named_column
from image_shards.sources.tables.reader import create_table_source
from image_shards.sources.tables.split_columns import (
    find_group_column,
    pop_split_column,
    read_groups,
)
from image_shards.sources.task_inference import allows_masks, has_classes
from image_shards.storage.byte_ranges import ByteRange
from image_shards.utils.split_names import SPLITS, infer_split
from image_shards.utils.text import format_truncated_list, normalize_class_name

_MASK_COLUMN = re.compile(r"(?i)mask|label|annot|seg|target|truth|^gt$|^y$")


def choose_image_columns(
    names: list[str], options: ConvertOptions, table_name: str
) -> tuple[str, str | None]:
    """Returns the image column and any mask column among the columns of images `names`.

    Raises:
        UserError: A further column may contain masks, or all columns are masks.
    """
    requested_names = normalize_to_list(options.get("label_column"))
    mask_names = [name for name in names if name in requested_names]
    mask_names = mask_names or list(filter(_MASK_COLUMN.search, names))
    image_names = sorted((n for n in names if n not in mask_names), key=lambda n: n != "image")
    if requested_names or not allows_masks(options):
        mask_names = [name for name in mask_names if name in requested_names]
    elif len(image_names) > 1 and not mask_names:
        image_names = []
    if len(names) == 1:
        return names[0], None
    if not image_names or len(mask_names) > 1:
        raise UserError(
            f"{table_name} has several columns of images: {format_truncated_list(names)}. Set "
            "--label_column to the one with masks, or to the column of labels."
        )
    return image_names[0], next(iter(mask_names), None)


class RowCollector:
    """Collects the tables of a container, which `options` then interpret.

    Attributes:
        tables: The tables that were added.
        class_names: The declared classes of columns whose cells are class indices.
    """

    def __init__(self, options: ConvertOptions) -> None:
        self.tables: list[Table] = []
        self.class_names: dict[str, list[str]] = {}
        self._options = options
        self._images: Files = {}
        self._masks: dict[str, ByteRange | None] = {}
        self._preferred_ids: list[Sequence[str | None]] = []

    def add_table(
        self,
        name: str,
        images: list[ByteRange],
        columns: Columns,
        masks: Sequence[ByteRange | None] = (),
        preferred_ids: Sequence[str | None] = (),
    ) -> None:
        """Adds one table.

        Args:
            name: The table's name, which gives the split unless there is a split column.
            images: Each row's image.
            columns: The other cells of each row.
            masks: Each row's mask, or nothing.
            preferred_ids: Ids to use if there is no id column and they are unique within each
                split. Otherwise an id is `name/ROW`, counted from 1.

        Raises:
            UserError: A train table lacks --id_column.
        """
        columns = {column: cells for column, cells in columns.items() if any(cells)}
        named_split, id_column = infer_split(name), None
        if requested_name := self._options.get("id_column"):
            id_column = find_column(columns, requested_name)
            if named_split in (None, "train"):
                id_column = get_named_column(columns, requested_name, "id_column", name)
        id_column = id_column or find_column(columns, "id")
        ids = (
            columns.pop(id_column) if id_column else [f"{name}/{n + 1}" for n in range(len(images))]
        )
        self._preferred_ids.append(ids if id_column else preferred_ids)
        splits = pop_split_column(columns, self._options, name)
        if self._options.get("labels") in ("folders", ["folders"]):
            columns, masks = {}, ()
        splits = splits or [named_split or ("train" if columns or masks else "test")] * len(ids)
        # Row keys have no directory, which the table rules could mistake for a class.
        keys = list(map(str, range(len(self._images), len(self._images) + len(images))))
        self._images.update(zip(keys, images, strict=True))
        self._masks.update(zip(keys, masks, strict=False))
        self.tables.append(Table(name, ids, keys, splits, columns, []))

    def create_source(self, layout: str, default_separator: str | None = None) -> Source:
        """Returns the examples. If they have masks, the classes are still to be assigned.

        Args:
            layout: Describes the container in the log.
            default_separator: The default of --label_separator; None to detect it.

        Raises:
            UserError: The target columns are ambiguous, or a cell is invalid.
        """
        self._apply_preferred_ids()
        self.tables.sort(key=lambda table: min(map(SPLITS.index, set(table.splits))))
        if self._masks:
            source = self._create_mask_source(layout)
        elif any(table.columns for table in self.tables):
            source = self._create_label_source(default_separator)
            source.layout = f"{layout}, with {source.layout}"
        else:
            source = Source(f"{layout}, without labels", [], has_table=True)
            source.examples = [
                Example(image_id, "test", self._images[key], None)
                for table in self.tables
                for image_id, key in zip(table.ids, table.files, strict=True)
            ]
        source.used_files.update(table.name for table in self.tables)
        return source

    def _apply_preferred_ids(self) -> None:
        keys = {
            (split, image_id)
            for table, ids in zip(self.tables, self._preferred_ids, strict=True)
            for split, image_id in zip(table.splits, ids, strict=False)
            if image_id
        }
        if len(keys) == len(self._images):
            for table, ids in zip(self.tables, self._preferred_ids, strict=True):
                table.ids = list(map(str, ids))

    def _create_label_source(self, default_separator: str | None) -> Source:
        options = self._options.copy()
        if default_separator:
            options.setdefault("label_separator", default_separator)
        if len(self.class_names) == 1:
            options.setdefault("label_column", list(self.class_names))
        for table in self.tables:
            for column in self.class_names.keys() & table.columns.keys():  # -1 means unknown.
                table.columns[column] = ["" if c == "-1" else c for c in table.columns[column]]
        source = create_table_source(self.tables, FileListing("", self._images, {}), options)
        declared_names = self.class_names.get(source.label_column or "", [])
        names = {str(index): normalize_class_name(n) for index, n in enumerate(declared_names)}
        if has_classes(source) and names and names.keys() >= set(source.classes):
            is_unique = len(set(names.values())) == len(names)  # ImageNet has two named "crane".
            rename_classes(
                source, names if is_unique else {c: f"{c} {n}" for c, n in names.items()}
            )
        return source

    def _create_mask_source(self, layout: str) -> Source:
        source = Source(f"{layout}, with masks", [], "segmentation", has_table=True)
        unlabeled_ids = source.findings[ROWS_WITHOUT_LABEL] = []
        labels = [None] * len(self.tables[0].ids)
        group_column = find_group_column(self.tables[0].columns, labels, self._options)
        for table in self.tables:
            groups = read_groups(table.columns, group_column, table.splits, table.name)
            for row in zip(table.ids, table.files, table.splits, groups, strict=True):
                image_id, key, split, group = row
                if (mask := self._masks.get(key)) or split == "test":
                    source.examples.append(Example(image_id, split, self._images[key], mask, group))
                else:
                    unlabeled_ids.append(image_id)
        return source
