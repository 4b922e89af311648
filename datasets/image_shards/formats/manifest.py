"""The names of a dataset's metadata files, and its manifest."""

import json
import re
from typing import Any

from image_shards import storage
from image_shards.dataset import FORMAT_VERSION
from image_shards.errors import UserError

DATASET_NAME, DATASET_VERSION, INFO_FILE = "image_shards", "1.0.0", "dataset_info.json"


def get_manifest_name(fingerprint: str) -> str:
    return f"shardline-{fingerprint}.json"


def read_manifest(directory: str) -> dict[str, Any] | None:
    """Returns the manifest of the TFDS dataset in `directory`, or None for an external dataset.

    Raises:
        UserError: A metadata file is missing or invalid, or has a newer format version.
    """
    info = read_json(directory, INFO_FILE)
    template = (info.get("splits") or [{}])[0].get("filepathTemplate", "")
    if info.get("name") != DATASET_NAME or not (match := re.search(r"-([0-9a-f]+)\.", template)):
        return None
    manifest = read_json(directory, get_manifest_name(match[1]))
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{directory} has format version {manifest['format_version']}, and this Shardline "
            f"reads up to {FORMAT_VERSION}. Upgrade Shardline."
        )
    return manifest


def find_invalid_shards(manifest: dict[str, Any], file_sizes: dict[str, int]) -> list[str]:
    """Returns the names of the shards that `file_sizes` lacks, or lists with another size."""
    shards = (shard for split in manifest["splits"].values() for shard in split["shards"])
    return [shard["name"] for shard in shards if file_sizes.get(shard["name"]) != shard["bytes"]]


def read_json(directory: str, name: str) -> dict[str, Any]:
    """Reads a JSON object. Raises UserError if the file is missing or invalid."""
    path = storage.join(directory, name)
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except (FileNotFoundError, ValueError, TypeError):
        raise UserError(f"{path} is missing or damaged. Copy or convert the data again.") from None
