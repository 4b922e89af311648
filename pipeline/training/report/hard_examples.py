"""Stores a fold's hard examples at the size of the report, for the report on all folds."""

import io

import numpy as np

from image_shards import storage
from pipeline.reporting.images import shrink_image
from pipeline.runs.files import is_file_intact
from pipeline.types import Batch, HardExample

HARD_EXAMPLES_FILE = "hard_examples.npz"


def save_hard_examples(run: str, examples: list[HardExample], has_masks: bool) -> None:
    columns = {name: [getattr(x, name) for x in examples] for name in HardExample._fields}
    for name in ("image", "label", "prediction") if has_masks else ("image",):
        columns[name] = list(map(shrink_image, columns[name]))
    arrays: Batch = {name: np.array(x) for name, x in columns.items() if x and x[0] is not None}
    with storage.write_atomically(storage.join(run, HARD_EXAMPLES_FILE)) as local_path:
        np.savez(local_path, **arrays)


def read_hard_examples(run: str) -> list[HardExample]:
    """Empty if the file is missing or damaged, since no score depends on it."""
    if not is_file_intact(run, HARD_EXAMPLES_FILE):
        return []
    arrays = dict(np.load(io.BytesIO(storage.read_bytes(storage.join(run, HARD_EXAMPLES_FILE)))))
    rows = zip(*arrays.values(), strict=True)
    return [HardExample(**dict(zip(arrays, row, strict=True))) for row in rows]
