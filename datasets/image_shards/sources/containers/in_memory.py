"""Reads Python objects: arrays, a DataFrame, a Hugging Face dataset or any iterable of examples."""

import gc
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from PIL import Image

from image_shards import storage
from image_shards.errors import UserError
from image_shards.formats.table import Columns, format_cell
from image_shards.options import ConvertOptions
from image_shards.resolve import resolve_uri
from image_shards.sources.base import Source
from image_shards.sources.containers.arrays import infer_image_shape, spool_pixels
from image_shards.sources.containers.rows import RowCollector, choose_image_columns
from image_shards.sources.file_listing import Workspace, get_absolute_path, looks_like_image
from image_shards.sources.masks.encoding import encode_mask
from image_shards.sources.task_inference import requests_regression
from image_shards.storage.byte_ranges import ByteRange
from image_shards.utils.console import create_progress_bar
from image_shards.utils.paths import IMAGE_EXTENSIONS, get_extension
from image_shards.utils.split_names import parse_split_name
from image_shards.utils.text import format_truncated_list

Record = Mapping[str, Any]
_IMAGE_KEY = re.compile(
    r"(?i)images?|imgs?|x|pixels|pixel_values|(image_?|file_?)?(path|name)|file"
)
_COLLECTION_INTERVAL = 256


def read_objects(data: Any, options: ConvertOptions, workspace: Workspace) -> Source:
    """Iterates once over `data`, and stores each image in `workspace` as it arrives.

    Args:
        data: One of the following, or a mapping from split names to them: an array of images; an
            `(images, targets)` tuple; a DataFrame or a mapping of columns; an iterable of
            `(image, target)` pairs or of dictionaries. An image is an array, a PIL image, encoded
            bytes or a path. A target is a class, a list of classes, numbers or a mask.
        options: The conversion options. The column options refer to keys and columns.
        workspace: Must stay open while the examples' byte ranges are in use.

    Returns:
        The source, whose masks, if any, have no classes yet.

    Raises:
        UserError: `data` is empty or has another structure, or its targets are ambiguous.
    """
    has_splits = isinstance(data, Mapping) and any(parse_split_name(str(key)) for key in data)
    collector = RowCollector(options)
    for name, part in data.items() if has_splits else [("data", data)]:
        if has_splits and not parse_split_name(str(name)):
            raise UserError(f"source has the split {name!r}. Expected train, validation or test.")
        features = getattr(part, "features", None)
        for column, feature in features.items() if isinstance(features, Mapping) else ():
            if names := getattr(getattr(feature, "feature", feature), "names", None):
                collector.class_names[column] = list(names)
        _read_records(name, _iterate_records(part), collector, options, workspace)
    return collector.create_source("Python objects")


def _iterate_records(data: Any) -> Iterator[Record]:
    if hasattr(data, "iter_rows"):  # Polars.
        return map(dict, data.iter_rows(named=True))
    if hasattr(data, "itertuples"):  # pandas.
        names = list(map(str, data.columns))
        return (dict(zip(names, row, strict=True)) for row in data.itertuples(False, None))
    if hasattr(data, "to_batches"):  # Arrow.
        return (row for batch in data.to_batches(128) for row in batch.to_pylist())
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Mapping | tuple):
        data = {"image": data[0], "label": data[1]}
    if isinstance(data, Mapping):
        lengths = {key: len(values) for key, values in data.items() if hasattr(values, "__len__")}
        if len(set(lengths.values())) > 1 or not all(map(np.iterable, data.values())):
            raise UserError(
                f"The columns of source must be sequences of one length, not {lengths}."
            )
        return (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
    if not isinstance(data, Iterable) and hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return (_convert_to_record(data[index]) for index in range(len(data)))  # PyTorch.
    if not isinstance(data, Iterable):
        raise UserError(
            "source must be a path, arrays, a DataFrame or an iterable of examples, not "
            f"{type(data).__name__}."
        )
    return map(_convert_to_record, data)


def _convert_to_record(example: Any) -> Record:
    if isinstance(example, Mapping):
        return example
    if isinstance(example, tuple | list) and len(example) == 2:
        return {"image": example[0], "label": example[1]}
    return {"image": example}


def _read_records(
    name: str,
    records: Iterator[Record],
    collector: RowCollector,
    options: ConvertOptions,
    workspace: Workspace,
) -> None:
    if (first_record := next(records, None)) is None:
        raise UserError(f"source has no examples in {name!r}.")
    image_keys = [key for key, value in first_record.items() if _is_image(value)]
    # A file name next to the pixels is not a second image.
    image_keys = [k for k in image_keys if not _is_path(first_record[k])] or image_keys
    image_keys = image_keys or list(filter(_IMAGE_KEY.fullmatch, first_record))[:1]
    if not image_keys:
        raise UserError(
            f"No column of source ({format_truncated_list(first_record)}) contains an image: an "
            "array, a PIL image, encoded bytes or the path of an image file."
        )
    if "image" in first_record and "image" not in image_keys:
        image_keys.insert(0, "image")
    image_key, mask_key = choose_image_columns(image_keys, options, "source")
    images, masks, paths = [], [], []
    columns: Columns = {key: [] for key in first_record if key not in image_keys}
    with create_progress_bar("Reading", None, delay=2) as progress_bar:
        for index, record in enumerate(chain([first_record], records)):
            location, image = f"Example {index} of {name}", record.get(image_key)
            images.append(_store_image(image, location, workspace))
            paths.append(str(image) if _is_path(image) else None)
            if mask_key:
                masks.append(_store_mask(record.get(mask_key), location, workspace))
            for key, cells in columns.items():
                cells.append(_format_value(record.get(key)))
            if index % _COLLECTION_INTERVAL == 0:
                gc.collect(0)  # Conversion disables the collector, but the iterator may need it.
            progress_bar.update()
    if requests_regression(options):
        columns = _expand_vectors(columns)
    collector.add_table(name, images, columns, masks, paths)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_image(value: Any) -> bool:
    if _is_path(value):
        return get_extension(os.fspath(value)) in IMAGE_EXTENSIONS
    if isinstance(value, Mapping):
        return _is_image(value.get("bytes") or value.get("path"))
    if isinstance(value, bytes):
        return looks_like_image(value)
    return isinstance(value, Image.Image) or len(getattr(value, "shape", ())) >= 2


def _format_value(value: Any) -> str:
    if hasattr(value, "__array__") and not isinstance(value, Image.Image):
        value = np.asarray(value).tolist()
    if isinstance(value, set | frozenset | tuple):
        value = sorted(value) if not isinstance(value, tuple) else list(value)
    return format_cell(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _expand_vectors(columns: Columns) -> Columns:
    """Splits a column of vectors, such as `[1.5, 2]`, into `label_0`, `label_1` and so on."""
    expanded = {}
    for name, cells in columns.items():
        if not cells[0].startswith("["):
            expanded[name] = cells
            continue
        rows = [cell.strip("[]").split(", ") for cell in cells]
        for index in range(max(map(len, rows))):
            expanded[f"{name}_{index}"] = [row[index] if index < len(row) else "" for row in rows]
    return expanded


def _store_file(value: Any, location: str, workspace: Workspace) -> ByteRange | None:
    """Stores bytes or a PIL image, or refers to a path. Returns None for anything else."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if _is_path(value):
        path = get_absolute_path(resolve_uri(os.fspath(value)))
        if not storage.exists(path):
            raise UserError(f"{location} has the path {value}, which does not exist.")
        return ByteRange(path, storage.get_file_info(path).size)
    if isinstance(value, Image.Image):
        # PNG keeps the palette, transparency, color profile and orientation; TIFF, other modes.
        buffer, has_png_mode = io.BytesIO(), value.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        metadata = {key: value.info[key] for key in ("exif", "icc_profile") if value.info.get(key)}
        value.save(buffer, "PNG" if has_png_mode else "TIFF", compress_level=0, **metadata)
        value = buffer.getvalue()
    return workspace.spool(value) if isinstance(value, bytes) else None


def _store_image(value: Any, location: str, workspace: Workspace) -> ByteRange:
    is_pil_image = isinstance(value, Image.Image)
    if is_pil_image and value.mode in ("L", "RGB"):
        value.load()
        if not value.info.keys() & {"exif", "icc_profile", "transparency"}:
            value = np.asarray(value)
    if stored := _store_file(value, location, workspace):
        return stored
    pixels = np.asarray(value)
    if pixels.dtype.kind not in "buif" or not pixels.ndim or not pixels.size:
        raise UserError(
            f"{location} has an image of type {type(value).__name__}. Expected an array, a PIL "
            "image, encoded bytes or a path."
        )
    if pixels.ndim == 1:
        pixels = pixels.reshape(infer_image_shape(pixels[None]))
    if pixels.dtype == np.uint8 and pixels.shape[2:] == (4,) and pixels.shape[0] > 4:
        return _store_image(Image.fromarray(pixels), location, workspace)
    # Arrays of NumPy's default integer type usually contain 8-bit pixels.
    if pixels.dtype == np.int64 and 0 <= pixels.min() <= pixels.max() <= 255:
        pixels = pixels.astype(np.uint8)
    white_level = 1 if pixels.dtype.kind in "bf" else 65535
    return spool_pixels(pixels[None], location, workspace, white_level)[0]


def _store_mask(value: Any, location: str, workspace: Workspace) -> ByteRange | None:
    if value is None:
        return None
    if stored := _store_file(value, location, workspace):
        return stored
    mask = np.asarray(value)
    return workspace.spool(encode_mask(mask[0] if mask.shape[:-2] == (1,) else mask, location))
