"""The stored form of a lineage: `trained_examples.npz` and `inherited_examples.npz`."""

import io
import zipfile
from dataclasses import dataclass, field
from itertools import count, takewhile

import numpy as np

from image_shards import storage
from image_shards.errors import UserError
from pipeline.lineage.keys import NO_THUMBNAILS, ExampleKeys
from pipeline.runs.files import RESTORE_REMEDY, TRAINED_EXAMPLES_FILE


@dataclass(frozen=True)
class Lineage:
    """Each of the two files uses `trained` and some of the other fields.

    Attributes:
        trained: The training examples of each run: a run's own, or those of its ancestors.
        held_out: The run's validation examples.
        moved_indices: For "train" and "validation", the examples that moved to the other split.
        duplicate_indices: For each evaluated split, after that move, the examples with a copy in
            the run's own train split. They are searched for only among several `--data`.
    """

    trained: list[ExampleKeys] = field(default_factory=list)
    held_out: list[ExampleKeys] = field(default_factory=list)
    moved_indices: dict[str, np.ndarray] = field(default_factory=dict)
    duplicate_indices: dict[str, np.ndarray] = field(default_factory=dict)


# The array names of each list of keys. `arr_N` is NumPy's default, which the first files have.
_TRAINED, _HELD_OUT = "arr_{}", "held_out_{}"
_MOVED, _DUPLICATES, _THUMBNAILS = "moved/", "duplicates/", "thumbnails/"


def write_lineage(directory: str, name: str, lineage: Lineage) -> None:
    arrays = {_MOVED + split: indices for split, indices in lineage.moved_indices.items()}
    arrays |= {_DUPLICATES + split: x for split, x in lineage.duplicate_indices.items()}
    for template, key_list in ((_TRAINED, lineage.trained), (_HELD_OUT, lineage.held_out)):
        for index, (*hashes, thumbnails) in enumerate(key_list):
            key = template.format(index)
            arrays |= {key: np.stack(hashes), _THUMBNAILS + key: thumbnails}
    with storage.write_atomically(storage.join(directory, name)) as local_path:
        np.savez(local_path, allow_pickle=False, **arrays)


def read_lineage(directory: str, name: str) -> Lineage:
    """Returns an empty lineage if there is no such file. Raises UserError if it is damaged."""
    path = storage.join(directory, name)
    try:
        with np.load(io.BytesIO(storage.read_bytes(path))) as archive:
            arrays = dict(archive)
        return Lineage(
            _get_keys(arrays, _TRAINED),
            _get_keys(arrays, _HELD_OUT),
            _get_indices(arrays, _MOVED),
            _get_indices(arrays, _DUPLICATES),
        )
    except FileNotFoundError:
        return Lineage()
    except (zipfile.BadZipFile, ValueError, EOFError, TypeError) as error:
        remedy = RESTORE_REMEDY if name == TRAINED_EXAMPLES_FILE else "Restore it from a copy."
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None


def _get_keys(arrays: dict[str, np.ndarray], template: str) -> list[ExampleKeys]:
    return [
        ExampleKeys._make([*arrays[key], arrays.get(_THUMBNAILS + key, NO_THUMBNAILS)])
        for key in takewhile(arrays.__contains__, map(template.format, count()))
    ]


def _get_indices(arrays: dict[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
