"""The names of a run's files, and their integrity."""

import io
import json
import zipfile
from typing import Any

from image_shards import storage
from image_shards.errors import UserError
from pipeline.runs.weights_file import is_intact

CONFIG_FILE = "config.json"
ARCHITECTURE_FILE = "model.json"
WEIGHTS_FILE = "model.weights.h5"
METRICS_FILE = "metrics.json"  # Written last: a run that has it is finished.
RECIPE_FILE = "recipe.toml"
REPORT_FILE = "report.html"
FOLD_OUTPUTS_FILE = "validation_outputs.npz"
TRAINED_EXAMPLES_FILE = "trained_examples.npz"
INHERITED_EXAMPLES_FILE = "inherited_examples.npz"  # What the `--init_from` ancestors trained on.
SHARD_KEYS_DIRECTORY = ".shard_keys"  # Parts of TRAINED_EXAMPLES_FILE, while a streamed run lasts.
RESTORE_REMEDY = "Run its training command again, which restores it from the last checkpoint."


def write_json(run: str, name: str, value: Any) -> None:
    storage.write_bytes(storage.join(run, name), json.dumps(value, indent=2).encode() + b"\n")


def read_json(run: str, name: str) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(storage.read_bytes(storage.join(run, name)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise UserError(
            f"{storage.join(run, name)} is not valid JSON: {error}. Restore it from a copy."
        ) from None


def is_file_intact(run: str, name: str) -> bool:
    """Whether one of the run's JSON, NumPy or weights files exists and is undamaged."""
    path = storage.join(run, name)
    try:
        if name == WEIGHTS_FILE:
            with storage.get_local_copy(path) as local:
                return is_intact(local)
        if name.endswith(".npz"):
            return zipfile.ZipFile(io.BytesIO(storage.read_bytes(path))).testzip() is None
        return isinstance(json.loads(storage.read_bytes(path)), dict)
    except (FileNotFoundError, ValueError, zipfile.BadZipFile):
        return False
