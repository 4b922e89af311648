"""Describes a dataset as JSON and as text."""

from typing import Any

from image_shards import storage
from image_shards.dataset import Dataset
from image_shards.formats.manifest import get_manifest_name, read_manifest
from image_shards.formats.targets import TARGET_CODECS
from image_shards.utils.paths import get_parent_directory
from image_shards.utils.text import format_truncated_list

_ENCODINGS = {"raw": "raw pixels", "sized": "compressed", "any_size": "compressed, of any size"}
_MAX_LISTED_CLASSES, _MAX_FINDING_LENGTH = 12, 200


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Returns the output of `describe --json`. Only a single native dataset has an audit."""
    first_shard = next(shard for split in dataset.splits.values() for shard in split.shards)
    description = {
        "task": dataset.task,
        "classes": list(dataset.classes),
        "image": dataset.image.to_json(),
        "records": first_shard.layout.to_json(),
        "fingerprint": dataset.fingerprint,
        "splits": {
            name: {
                "examples": split.example_count,
                "shards": len(split.shards),
                "bytes": sum(shard.size_bytes for shard in split.shards),
                "labelled": split.is_labeled,
                **({"soft_labels": True} if split.has_soft_labels else {}),
            }
            for name, split in dataset.splits.items()
        },
    }
    directory = get_parent_directory(first_shard.path)
    if storage.exists(storage.join(directory, get_manifest_name(dataset.fingerprint))):
        manifest = read_manifest(directory) or {}
        description |= {key: manifest[key] for key in ("folds", "resized", "audit")}
        description["skipped"] = {
            example_id: reason
            for split in manifest["splits"].values()
            for example_id, reason in split["skipped"].items()
        }
    return description


def format_description(description: dict[str, Any]) -> str:
    """Formats the result of `describe_dataset`, with an optional `verified` record count."""
    classes, title = description["classes"], TARGET_CODECS[description["task"]].classes_title
    lines = [
        f"Task: {description['task'].replace('_', ' ')}",
        f"{title} ({len(classes):,}): {format_truncated_list(classes, 20)}",
        _format_images(description),
    ]
    if "audit" not in description:
        lines.append(_format_keys(description["records"]))
    for name, split in description["splits"].items():
        lines.append(_format_split(name, split, description.get("folds")))
    if "audit" in description:
        lines += _format_audit(description["audit"])
    if skipped := description.get("skipped"):
        reasons = (f"{example_id} ({reason})" for example_id, reason in skipped.items())
        lines.append(f"Skipped as bad ({len(skipped):,}): {format_truncated_list(reasons)}")
    if "verified" in description:
        lines.append(f"Verified the checksums of {description['verified']:,} records.")
    return "\n".join(lines)


def _format_images(description: dict[str, Any]) -> str:
    spec, encoding = description["image"], _ENCODINGS[description["records"]["image_encoding"]]
    line = f"Images: {spec['width']}x{spec['height']}x{spec['channels']}, stored as {encoding}"
    if description.get("resized"):
        line += f"; {description['resized']:,} resized by {spec['resize']}"
    if "intensity_range" in spec:
        line += "; intensities {:g} to {:g} scaled to 8 bits".format(*spec["intensity_range"])
    return line


def _format_keys(layout: dict[str, Any]) -> str:
    target = f"label {format_truncated_list(layout['label_keys'], 20) or 'none'}"
    if layout["mask_key"]:
        target = f"mask {layout['mask_key']}"
    elif "label_dtype" not in layout:
        target += f" counted from {layout['label_base']}"
    return f"Keys: image {layout['image_key']}, id {layout['id_key'] or 'none'}, {target}"


def _format_split(name: str, split: dict[str, Any], fold_count: int | None) -> str:
    shards = f"{split['shards']:,} shard{'s' * (split['shards'] > 1)}"
    line = (
        f"Split {name}: {split['examples']:,} examples in {shards}, {split['bytes'] / 1e6:,.1f} MB"
    )
    if name == "train" and fold_count:
        line += f", {fold_count} folds"
    if not split["labelled"]:
        return line + ", unlabelled"
    return line + ", soft labels" if split.get("soft_labels") else line


def _format_audit(audit: dict[str, Any]) -> list[str]:
    lines = [
        f"Class balance of {split_name}: {_format_class_counts(counts)}"
        for split_name, counts in audit["class_balance"].items()
    ]
    for split_name, statistics in audit.get("target_statistics", {}).items():
        lines += [
            f"Target {name} in {split_name}: {s['minimum']:.6g} to {s['maximum']:.6g}, mean "
            f"{s['mean']:.6g}, standard deviation {s['standard_deviation']:.4g} "
            f"({s['count']:,} values)"
            for name, s in list(statistics.items())[:_MAX_LISTED_CLASSES]
        ]
        if (omitted_count := len(statistics) - _MAX_LISTED_CLASSES) > 0:
            lines.append(f"{omitted_count:,} more targets in {split_name} are listed by --json.")
    for split_name, count in audit.get("train_duplicate_counts", {}).items():
        if count:
            lines.append(f"Images of {split_name} that have a copy in train: {count:,}")
    for heading, items in audit["findings"].items():
        item_list = format_truncated_list((item[:_MAX_FINDING_LENGTH] for item in items), 3)
        lines.append(f"{heading.capitalize()} ({len(items):,}): {item_list}")
    return lines


def _format_class_counts(counts: dict[str, int]) -> str:
    if len(counts) <= _MAX_LISTED_CLASSES:
        return ", ".join(f"{name} {count:,}" for name, count in counts.items())
    rarest, most_common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    return f"from {counts[rarest]:,} ({rarest}) to {counts[most_common]:,} ({most_common})"
