"""Reads labels from one small file for each image, as WebDataset stores them."""

import json
from typing import Any

from image_shards.errors import UserError
from image_shards.formats.table import convert_records
from image_shards.options import ConvertOptions, normalize_to_list
from image_shards.sources.base import Source
from image_shards.sources.file_listing import FileListing
from image_shards.sources.tables.join import Table
from image_shards.sources.tables.label_columns import is_label_column
from image_shards.sources.tables.reader import create_table_source
from image_shards.storage.byte_ranges import read_ranges
from image_shards.utils.paths import (
    get_extension,
    get_file_name,
    get_parent_directory,
    group_paths,
    remove_image_extension,
)
from image_shards.utils.split_names import SPLITS, infer_split

_LABEL_EXTENSIONS = ("cls", "class", "label")


def read_sidecar_labels(listing: FileListing, options: ConvertOptions) -> Source | None:
    """Reads `KEY.cls` or `KEY.json` next to each `KEY.jpg`, or the extension of --label_column.

    Returns:
        The source, or None if there are no such files or their JSON has no label.

    Raises:
        UserError: A file is unreadable, or the label is ambiguous.
    """
    present_extensions = set(map(get_extension, listing.non_image_files))
    requested_columns = normalize_to_list(options.get("label_column"))
    extensions = [*requested_columns, "json"] if requested_columns else [*_LABEL_EXTENSIONS, "json"]
    for extension in filter(present_extensions.__contains__, extensions):
        sidecars = _match_sidecars(listing, extension)
        column = extension if requested_columns else "label"
        first_records = _read_records(listing, list(sidecars.values())[:1], column)
        if not first_records or not (
            requested_columns or any(map(is_label_column, first_records[0]))
        ):
            continue
        images = group_paths(sidecars, lambda n: infer_split(get_parent_directory(n)) or "train")
        tables = []
        for split in sorted(images, key=SPLITS.index):
            names = images[split]
            records = _read_records(listing, [sidecars[name] for name in names], column)
            table_name = f"the .{extension} files of {split}"
            splits = [split] * len(names)
            tables.append(Table(table_name, names, names, splits, convert_records(records), []))
        source = create_table_source(tables, listing, options)
        # WebDataset's samples may have more members, such as a caption or the original's metadata.
        keys = {name.rpartition(".")[0] for name in sidecars.values()}
        source.used_files = {n for n in listing.non_image_files if n.rpartition(".")[0] in keys}
        return source
    return None


def _match_sidecars(listing: FileListing, extension: str) -> dict[str, str]:
    """Returns the sidecar of each image. WebDataset's key ends at the file name's first dot."""
    files, sidecars = listing.non_image_files, {}
    for name in listing.images:
        if (sidecar := f"{remove_image_extension(name)}.{extension}") not in files:
            file_name = get_file_name(name)
            sidecar = f"{name.removesuffix(file_name)}{file_name.partition('.')[0]}.{extension}"
        if sidecar in files:
            sidecars[name] = sidecar
    return sidecars


def _read_records(listing: FileListing, names: list[str], column: str) -> list[dict[str, Any]]:
    records = []
    contents = read_ranges([listing.non_image_files[name] for name in names])
    for name, data in zip(names, contents, strict=True):
        try:
            if isinstance(data, OSError):
                raise data
            value = json.loads(data) if name.endswith(".json") else data.decode("utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"The label file {name} cannot be read ({error}).") from None
        if isinstance(value, dict) and isinstance(flags := value.get("flags"), dict) and flags:
            value = {"labels": [flag for flag in flags if flags[flag]]}  # LabelMe's image labels.
        records.append(value if isinstance(value, dict) else {column: value})
    return records
