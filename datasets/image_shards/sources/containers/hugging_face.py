"""Reads Parquet and Arrow files with embedded images, as Hugging Face publishes datasets."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from image_shards.errors import UserError
from image_shards.formats.table import Columns, append_batch
from image_shards.options import ConvertOptions
from image_shards.sources.base import Source
from image_shards.sources.containers.rows import RowCollector, choose_image_columns
from image_shards.sources.file_listing import Files, Workspace, looks_like_image
from image_shards.storage.byte_ranges import ByteRange, open_range
from image_shards.utils.paths import get_extension, get_parent_directory
from image_shards.utils.split_names import infer_split
from image_shards.utils.text import format_truncated_list

_BATCH_SIZE = 128


def read_embedded_images(
    files: Files, explicit_files: Files, options: ConvertOptions, workspace: Workspace
) -> Source | None:
    """Reads the tables that have a column of encoded images.

    Args:
        files: The source's non-image files.
        explicit_files: The files of --labels, which replace `files`.
        options: The conversion options.
        workspace: Receives the images and masks.

    Returns:
        The source, whose masks, if any, have no classes yet; None if there is no such table.

    Raises:
        UserError: A file is corrupt, its columns are ambiguous, or there are several datasets.
    """
    files = explicit_files or files
    names = [name for name in files if get_extension(name) in ("parquet", "arrow")]
    if not names:
        return None
    import pyarrow as pa

    collector = RowCollector(options)
    for name in names:
        try:
            with open_range(files[name]) as stream:
                _read_file(name, stream, collector, options, workspace)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{name} is corrupt or truncated ({error}). Download it again."
            ) from None
    subsets = {_get_subset_directory(table.name) for table in collector.tables}
    if len(subsets) > 1 and not explicit_files:
        raise UserError(
            f"The source contains more than one dataset: {format_truncated_list(sorted(subsets))}. "
            "Set --source to one, or name each directory to merge with --labels."
        )
    return collector.create_source("images embedded in tables") if collector.tables else None


def _find_class_names(features: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the names of each ClassLabel column, from serialized Hugging Face features."""
    class_names = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature
        element = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(element, dict) and isinstance(element.get("names"), list):
            class_names[column] = element["names"]
    return class_names


def _get_subset_directory(name: str) -> str:
    parts = get_parent_directory(name).split("/")
    return "/".join(part for part in parts if not infer_split(part) and "=" not in part) or "."


def _read_file(
    name: str,
    stream: IO[bytes],
    collector: RowCollector,
    options: ConvertOptions,
    workspace: Workspace,
) -> None:
    images: list[ByteRange] = []
    masks: list[ByteRange | None] = []
    paths: list[str] = []
    columns: Columns = {}
    image_column = mask_column = None
    schema, batches = _open_batches(name, stream)
    for batch in filter(len, batches):
        if not image_column:
            image_columns = [column for column in schema.names if _is_image_column(batch[column])]
            if not image_columns:
                return
            image_column, mask_column = choose_image_columns(image_columns, options, name)
        images += [workspace.spool(data or b"") for data in _get_bytes(batch[image_column])]
        if mask_column:
            masks += [workspace.spool(d) if d else None for d in _get_bytes(batch[mask_column])]
        paths += _get_field(batch[image_column], "path")
        append_batch(columns, batch.drop_columns(image_columns))
    if images:
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        collector.class_names |= _find_class_names(metadata.get("info", {}).get("features", {}))
        collector.add_table(name, images, columns, masks=masks, preferred_ids=paths)


def _open_batches(name: str, stream: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    from pyarrow import ipc, parquet

    if get_extension(name) == "parquet":
        # With a buffer size, Arrow reads a page at a time instead of a whole row group.
        file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        return file.schema_arrow, file.iter_batches(_BATCH_SIZE, use_threads=False)
    if stream.read(6) == b"ARROW1":
        reader = ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream.seek(0)
    reader = ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _get_field(array: Any, field: str) -> list[Any]:
    import pyarrow as pa

    if not pa.types.is_struct(array.type) or array.type.get_field_index(field) < 0:
        return [None] * len(array)
    return list(array.flatten()[array.type.get_field_index(field)].to_pylist())


def _get_bytes(array: Any) -> list[bytes | None]:
    is_binary = re.fullmatch(r"(large_)?binary(_view)?", str(array.type))
    return array.to_pylist() if is_binary else _get_field(array, "bytes")


def _is_image_column(array: Any) -> bool:
    return any(isinstance(data, bytes) and looks_like_image(data) for data in _get_bytes(array))
