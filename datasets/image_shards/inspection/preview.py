"""Draws a grid of a dataset's images."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw

from image_shards import storage
from image_shards.dataset import Dataset, ImageSpec, RecordLayout
from image_shards.errors import DamagedShardError
from image_shards.formats.example_proto import Features, parse_example
from image_shards.formats.targets import get_target_codec
from image_shards.formats.tfrecord import read_records
from image_shards.imaging.overlay import overlay_mask
from image_shards.readers.decoding import decode_image_payload, decode_mask_payload

_CELL_SIDE, _CAPTION_HEIGHT, _COLUMN_COUNT, _ROWS_PER_SPLIT = 128, 16, 8, 2
_ROW_HEIGHT = _CELL_SIDE + _CAPTION_HEIGHT


def write_preview(dataset: Dataset, path: str) -> None:
    """Writes a PNG grid of each split's first images, with labels as captions or mask overlays."""
    rows = []
    for split_name in dataset.splits:
        cells = list(islice(_draw_cells(dataset, split_name), _COLUMN_COUNT * _ROWS_PER_SPLIT))
        rows += [cells[i : i + _COLUMN_COUNT] for i in range(0, len(cells), _COLUMN_COUNT)]
    grid = Image.new("RGB", (_COLUMN_COUNT * _CELL_SIDE, len(rows) * _ROW_HEIGHT), "white")
    for row_index, cells in enumerate(rows):
        for column_index, cell in enumerate(cells):
            grid.paste(cell, (column_index * _CELL_SIDE, row_index * _ROW_HEIGHT))
    with storage.write_atomically(path) as temporary_path:
        grid.save(temporary_path, "PNG")


def _draw_cells(dataset: Dataset, split_name: str) -> Iterator[Image.Image]:
    split, codec = dataset.splits[split_name], get_target_codec(dataset, split_name)
    for shard in split.shards:
        with closing(read_records(shard.path)) as records:
            for features in map(parse_example, records):
                values = [v for key in shard.layout.label_keys for v in features.get(key, ())]
                try:
                    (label,) = codec.decode_labels([values], shard.layout)
                except ValueError as error:
                    raise DamagedShardError(shard.path, str(error)) from None
                text = codec.format_label(label) if split.is_labeled else ""
                image = _decode_image(features, shard.layout, dataset.image)
                yield _draw_cell(image, f"{split_name}: {text}" if text else split_name)


def _draw_cell(image: Image.Image, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_CELL_SIDE - 2, _ROW_HEIGHT), "white")
    scale = cell.width / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    cell.paste(image.resize((width, height)), (0, _CELL_SIDE - height))
    ImageDraw.Draw(cell).text((1, _CELL_SIDE + 1), caption, fill="black")
    return cell


def _decode_image(features: Features, layout: RecordLayout, spec: ImageSpec) -> Image.Image:
    pixels = np.empty((spec.height, spec.width, 3), np.uint8)
    decode_image_payload(
        features[layout.image_key][0], layout, spec, replace(spec, channels=3), pixels
    )
    if layout.mask_key:
        mask = np.empty(pixels.shape[:2], np.uint8)
        decode_mask_payload(features[layout.mask_key][0], layout, spec, spec, mask)
        pixels = overlay_mask(pixels, mask)
    return Image.fromarray(pixels)
