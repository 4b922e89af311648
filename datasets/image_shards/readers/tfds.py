"""Opens any prepared TFDS directory from its metadata."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from image_shards import storage
from image_shards.dataset import (
    Dataset,
    ImageSpec,
    RecordLayout,
    RecordOptions,
    Shard,
    Split,
    TaskName,
)
from image_shards.errors import UserError
from image_shards.formats.example_proto import parse_example
from image_shards.formats.fingerprint import fingerprint_tfds
from image_shards.formats.manifest import INFO_FILE, read_json
from image_shards.formats.tfrecord import read_records
from image_shards.options import ConvertOptions
from image_shards.utils.console import logger
from image_shards.utils.split_names import parse_split_name
from image_shards.utils.text import format_truncated_list

_TASK: TaskName = "single_label"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def open_tfds(
    directory: str, file_sizes: dict[str, int], conversion: ConvertOptions, options: RecordOptions
) -> Dataset | None:
    """Returns the dataset, or None if its metadata shows no image with a class label.

    Args:
        directory: The directory that holds `dataset_info.json`.
        file_sizes: The size of each file in `directory`, by name.
        conversion: The requested task and image options.
        options: Overrides for the inferred keys.
    """
    info = read_json(directory, INFO_FILE)
    if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise UserError(
            f"{directory} is stored as {file_format}. Prepare it with file_format='tfrecord'."
        )
    features = (
        dict(_flatten_features(read_json(directory, "features.json")))
        if "features.json" in file_sizes
        else {}
    )
    supervised_keys = re.findall(r'"featureKey": "([^"]+)"', json.dumps(info.get("supervisedKeys")))
    image_key = _select_key(
        features, "image", [options.get("image_key")], [*supervised_keys, "image"]
    )
    label_key = _select_key(
        features, "classLabel", options.get("label_key", []), [*supervised_keys, "label"]
    )
    has_other_task = conversion.get("task", _TASK) != _TASK
    if not image_key or not label_key or "label_base" in options or has_other_task:
        return None
    id_key = options.get("id_key") or next(
        (key for key in features if re.search(r"(^|[_/])(id|file_?name)$", key)), None
    )
    if id_key and id_key not in features:
        raise UserError(
            f"{directory} has no feature {id_key!r}, only {format_truncated_list(features, 20)}."
        )
    height, width, channels = map(int, features[image_key]["image"]["shape"]["dimensions"])
    is_sized = min(height, width) > 0
    layout = RecordLayout(
        image_key,
        "sized" if is_sized else "any_size",
        id_key,
        id_is_integer=bool(id_key and "int" in features[id_key].get("tensor", {}).get("dtype", "")),
        label_keys=(label_key,),
    )
    splits = {}
    for split in info.get("splits", []):
        lengths = [int(length) for length in split.get("shardLengths", [])]
        shard_names = [
            _format_shard_name(info, split, index, len(lengths)) for index in range(len(lengths))
        ]
        if not any(name in file_sizes for name in shard_names):
            logger.warning(f"{directory} has none of the files of its split {split['name']!r}.")
            continue
        if missing_names := [name for name in shard_names if name not in file_sizes]:
            raise UserError(
                f"{directory} lacks {format_truncated_list(missing_names)}. Copy the dataset again."
            )
        shards = tuple(
            Shard(storage.join(directory, name), length, file_sizes[name], layout)
            for name, length in zip(shard_names, lengths, strict=True)
        )
        with closing(read_records(shards[0].path)) as records:
            is_labeled = parse_example(next(records, b"")).get(label_key, [-1])[0] >= 0
        name = parse_split_name(split["name"])
        if not name or any(other["name"] == name for other in info["splits"]):
            name = split["name"]
        splits[name] = Split(shards, is_labeled)
    if not splits:
        raise UserError(f"{directory} has {INFO_FILE} but none of its shards.")
    # TFDS writes a slash within a key as a dot, and one between nested keys as a dash.
    pattern = "[.-]".join(map(re.escape, label_key.split("/"))) + r"\.labels\.txt"
    classes = [
        str(index) for index in range(int(features[label_key]["classLabel"].get("numClasses", 0)))
    ]
    if labels_name := next((name for name in file_sizes if re.fullmatch(pattern, name)), None):
        lines = storage.read_bytes(storage.join(directory, labels_name)).decode().split("\n")
        classes = [line.strip() for line in lines if line.strip()]
    fingerprint = fingerprint_tfds(info, layout)
    is_deep = features[image_key]["image"].get("dtype", "uint8") != "uint8"
    if is_sized:
        conversion = conversion | {"image_size": f"{height}x{width}"}
    if is_sized and not is_deep:
        spec = ImageSpec(height, width, 3, conversion.get("resize", "stretch"))
    else:
        from image_shards.readers.external.image_spec import infer_external_spec

        spec = infer_external_spec(splits, fingerprint, conversion)
    spec = replace(spec, channels=1 if channels == 1 else 3)
    return Dataset(_TASK, tuple(classes), spec, splits, fingerprint)


def _flatten_features(
    feature: dict[str, Any], key: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    if "featuresDict" not in feature:
        yield key, feature
    for name, child in feature.get("featuresDict", {}).get("features", {}).items():
        yield from _flatten_features(child, f"{key}/{name}" if key else name)


def _select_key(
    features: dict[str, Any], feature_type: str, requested_keys: list[Any], default_keys: list[str]
) -> str | None:
    candidates = sorted(key for key, feature in features.items() if feature_type in feature)
    if any(requested_keys):
        return (
            requested_keys[0]
            if len(requested_keys) == 1 and requested_keys[0] in candidates
            else None
        )
    return (
        candidates[0]
        if len(candidates) == 1
        else next((key for key in default_keys if key in candidates), None)
    )


def _format_shard_name(
    info: dict[str, Any], split: dict[str, Any], index: int, shard_count: int
) -> str:
    return str(split.get("filepathTemplate", _DEFAULT_TEMPLATE)).format(
        DATASET=info["name"],
        SPLIT=split["name"],
        FILEFORMAT="tfrecord",
        SHARD_INDEX=f"{index:05d}",
        NUM_SHARDS=f"{shard_count:05d}",
        SHARD_X_OF_Y=f"{index:05d}-of-{shard_count:05d}",
    )
