"""Selects the tables that list the images, and joins each row to its file and its split."""

import re
from dataclasses import dataclass

from image_shards.errors import UserError
from image_shards.formats.table import (
    TABLE_EXTENSIONS,
    Columns,
    normalize_column_name,
    read_columns,
)
from image_shards.options import ConvertOptions
from image_shards.sources.file_listing import FileListing, Files
from image_shards.sources.tables.image_index import ImageIndex
from image_shards.sources.tables.label_columns import find_column
from image_shards.sources.tables.rle_masks import split_class_column
from image_shards.sources.tables.split_columns import pop_split_column
from image_shards.storage.byte_ranges import ByteRange, read_range
from image_shards.utils.paths import get_extension, get_file_name, get_parent_directory, get_stem
from image_shards.utils.split_names import SPLITS, infer_split, parse_split_name
from image_shards.utils.text import format_truncated_list

_ID_COLUMN = re.compile(r"(image|img|file)(id|name|path|file|filename)?|id|name|path")
_TEXT_TABLE_NAME = re.compile(
    r"(?i)((train(ing)?|val(id(ation)?)?|test|image|labels?|list|metadata|data)[_-]?)+\.(txt|json)"
)
_TINY_IMAGENET_TABLE = "val_annotations.txt"


@dataclass
class Table:
    """The rows of a table that match an image. The lists and columns are parallel."""

    name: str
    ids: list[str]
    files: list[str]
    splits: list[str]
    columns: Columns  # Without the id and split columns.
    unmatched_ids: list[str]


def is_submission(name: str) -> bool:
    """Returns whether the file `name` is a Kaggle sample submission."""
    return "submission" in get_file_name(name).lower()


def list_tables(listing: FileListing) -> Files:
    """Returns the files of `listing` that have a table format."""
    return {
        name: file
        for name, file in listing.non_image_files.items()
        if get_extension(name) in TABLE_EXTENSIONS or get_file_name(name) == _TINY_IMAGENET_TABLE
    }


def list_text_tables(listing: FileListing) -> Files:
    """Returns the `.txt` and `.json` files of `listing` that are named like label tables."""
    return {
        name: file
        for name, file in listing.non_image_files.items()
        if _TEXT_TABLE_NAME.fullmatch(get_file_name(name))
    }


def read_submission_columns(listing: FileListing) -> list[str]:
    """Returns the column names of the sample submission in `listing`, if there is one."""
    for name, file in list_tables(listing).items():
        if is_submission(name):
            return list(read_columns(read_range(file), name, str.isdecimal, keep_empty=True))
    return []


def choose_tables(
    listing: FileListing, candidates: Files, explicit_tables: Files, options: ConvertOptions
) -> list[Table]:
    """Reads the tables that list images.

    Args:
        listing: The source's files.
        candidates: Its tables, which fill the splits that `explicit_tables` lack.
        explicit_tables: The files of --labels.
        options: The conversion options.

    Returns:
        The joined tables, with that of the train split first.

    Raises:
        UserError: An explicit table matches no image, or two detected tables list one split.
    """
    index = ImageIndex(list(listing.images))
    tables = []
    for name, file in explicit_tables.items():
        if not (table := join_table(name, file, index, options)):
            raise UserError(
                f"No row of {name} names an image in {listing.path}, which has "
                f"{format_truncated_list(listing.images, 3)}. Check --source, --labels and "
                "--id_column."
            )
        tables.append(table)
    explicit_splits = {split for table in tables for split in table.splits}
    by_split: dict[str, Table] = {}
    # A sample submission lists the test images only if no other table does.
    for name, file in sorted(candidates.items(), key=lambda item: is_submission(item[0])):
        split = _get_table_split(name)
        if split in explicit_splits or (is_submission(name) and split in by_split):
            continue
        if name in explicit_tables or (explicit_tables and split == "train"):
            continue
        if table := join_table(name, file, index, options):
            if not table.columns and split in by_split:
                continue  # A further list of ids is left to the split lists.
            first_table = by_split.setdefault(split, table)
            # Each directory may have its own `metadata.jsonl`.
            is_part = get_file_name(first_table.name) == get_file_name(name)
            if first_table is not table and not (
                is_part and set(table.files).isdisjoint(first_table.files)
            ):
                raise UserError(
                    f"Both {by_split[split].name} and {name} list {split} images. Set --labels to "
                    "one of them, or set --labels=folders."
                )
            tables.append(table)
    return sorted(tables, key=lambda table: SPLITS.index(_get_table_split(table.name)))


def _infer_table_split(name: str) -> str | None:
    if is_submission(name):
        return "test"
    return infer_split(get_file_name(name)) or parse_split_name(get_parent_directory(name))


def _get_table_split(name: str) -> str:
    return _infer_table_split(name) or "train"


def join_table(
    name: str, file: ByteRange, index: ImageIndex, options: ConvertOptions
) -> Table | None:
    """Reads the table `name` and joins it to the images of `index`; None if no row matches.

    Raises:
        UserError: The table is malformed, or its id column or an id is ambiguous.
    """
    columns = read_columns(read_range(file), name, lambda cell: bool(index.find_candidates(cell)))
    columns = split_class_column(columns)
    if not (id_column := _choose_id_column(columns, index, options.get("id_column"), name)):
        return None
    ids = columns.pop(id_column)
    column_splits = pop_split_column(columns, options, name)
    splits = column_splits or [_get_table_split(name)] * len(ids)
    files = [
        index.find_file(image_id, split, name) if image_id else None
        for image_id, split in zip(ids, splits, strict=True)
    ]
    if not column_splits and not _infer_table_split(name) and index.directory_splits:
        # The table covers all split directories, unless their file names collide; then only train.
        if None in files and all(len(index.find_candidates(image_id)) < 2 for image_id in ids):
            files = [next(iter(index.find_candidates(image_id)), None) for image_id in ids]
        splits = [index.directory_splits.get(get_parent_directory(f or ""), "train") for f in files]
    rows = [row for row, path in enumerate(files) if path]
    if not rows:
        return None
    return Table(
        name,
        [ids[row] for row in rows],
        list(filter(None, files)),
        [splits[row] for row in rows],
        {} if is_submission(name) else {n: [c[row] for row in rows] for n, c in columns.items()},
        [image_id for image_id, path in zip(ids, files, strict=True) if image_id and not path],
    )


def _choose_id_column(
    columns: Columns, index: ImageIndex, requested_name: str | None, table_name: str
) -> str | None:
    """Returns the column that names the images, and removes equivalent ones from `columns`."""
    if requested_name and not is_submission(table_name):
        return find_column(columns, requested_name)
    match_counts = {}
    for name, cells in columns.items():
        sample = cells if len(cells) * len(columns) < 50_000 else cells[:: len(cells) // 2000 + 1]
        files = {matches[0] for cell in set(sample) if (matches := index.find_candidates(cell))}
        match_counts[name] = len(files)
    # Labels 0 to 9 also match the files 0.png to 9.png, but far fewer files than the ids do.
    min_count = max(1, max(match_counts.values(), default=0) / 2)
    names = [name for name in columns if match_counts[name] >= min_count]
    names = [name for name in names if _ID_COLUMN.fullmatch(normalize_column_name(name))] or names
    names = [name for name in names if any(map(get_extension, columns[name][:50]))] or names
    if len(names) > 1 and len({tuple(map(get_stem, columns[name])) for name in names}) > 1:
        raise UserError(
            f"In {table_name}, the id could be {format_truncated_list(names)}. Set --id_column."
        )
    for name in names[1:]:
        del columns[name]
    return names[0] if names else None
