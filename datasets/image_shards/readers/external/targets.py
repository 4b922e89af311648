"""Infers the task and the class names of external TFRecords from their summaries."""

import re
from typing import NamedTuple

from image_shards import storage
from image_shards.dataset import VOID, RecordOptions, TaskName
from image_shards.errors import UserError
from image_shards.imaging.masks import GRAY_MULTIPLIER, MAX_VALUE_COUNT, MaskCoding
from image_shards.readers.external.feature_keys import IMAGENET_LABEL_KEY
from image_shards.readers.external.summary import FileSummary
from image_shards.sources.masks.class_mapping import name_mask_values
from image_shards.utils.text import format_truncated_list, normalize_class_name

MAX_CLASS_COUNT = 1_000_000
REGRESSION: TaskName = "regression"
ClassListing = dict[int, str] | list[str]  # Names by stored value, or in order.


class TargetSchema(NamedTuple):
    task: TaskName
    classes: tuple[str, ...]
    label_base: int = 0  # The stored value of the first class.
    mask_coding: MaskCoding | None = None


def is_split_labeled(split_name: str, summaries: list[FileSummary], is_regression: bool) -> bool:
    """Test records often hold one placeholder value, and -1 stands for an unknown class."""
    if all("mask_key" in summary for summary in summaries):
        values = {value for summary in summaries for value in summary["mask_values"]}
        return split_name != "test" or len(values) > 1
    bounds = {bound for summary in summaries for bound in summary.get("label_range", [])}
    if not bounds or not all(summary["label_keys"] for summary in summaries):
        return False
    allows_negative = is_regression or any("has_float_labels" in s for s in summaries)
    if max(bounds) < 0 and not (allows_negative and len(bounds) > 1):
        return False
    return split_name != "test" or len(bounds) > 1


def infer_target_schema(
    directory: str,
    file_names: list[str],
    summaries: list[FileSummary],
    requested_task: TaskName | None,
    options: RecordOptions,
) -> TargetSchema:
    """Returns the schema of the labeled files, whose summaries are `summaries`.

    Raises:
        UserError: The files disagree, or their labels do not fit `requested_task` or `options`.
    """
    if not summaries:
        return TargetSchema("single_label", ())
    if len({(*s["label_keys"], s["width"], s.get("mask_key")) for s in summaries}) > 1:
        raise UserError(f"The files in {directory} have different labels. Choose with --label_key.")
    listing = _read_class_listing(directory, file_names)
    has_fractions = any("has_fractions" in summary for summary in summaries)
    is_binary = all(set(summary["texts"]) <= {"-1", "0", "1"} for summary in summaries)
    is_continuous = any("has_float_labels" in summary for summary in summaries) and not is_binary
    if "mask_key" in summaries[0]:
        schema = _infer_mask_schema(directory, summaries, listing)
    elif has_fractions or requested_task == REGRESSION or (is_continuous and not requested_task):
        schema = TargetSchema(REGRESSION, _name_columns(summaries[0]))
    else:
        schema = _infer_class_schema(directory, summaries, listing, options)
    if requested_task not in (None, schema.task):
        raise UserError(
            f"--task is {requested_task}, but the labels in {directory} are {schema.task}. Drop "
            "--task, or choose other features with --label_key."
        )
    return schema


def _read_class_listing(directory: str, file_names: list[str]) -> ClassListing:
    """Reads `labels.txt`, which has TF-Slim's `0:daisy` lines or one name on each line."""
    names = [name for name in file_names if re.search(r"(^|[/.])labels\.txt$", name)]
    if len(names) != 1:
        return []
    text = storage.read_bytes(storage.join(directory, names[0])).decode("utf-8-sig", "replace")
    lines = [normalize_class_name(line) for line in text.splitlines() if line.strip()]
    matches = [match for line in lines if (match := re.fullmatch(r"(\d+) ?: ?(.+)", line))]
    return {int(match[1]): match[2] for match in matches} if len(matches) == len(lines) else lines


def _name_columns(summary: FileSummary) -> tuple[str, ...]:
    keys, width = summary["label_keys"], summary["width"]
    return tuple(keys if len(keys) == width else map(str, range(width)))


def _infer_class_schema(
    directory: str, summaries: list[FileSummary], listing: ClassListing, options: RecordOptions
) -> TargetSchema:
    keys = summaries[0]["label_keys"]
    names = {
        int(value): name for s in summaries for value, name in s["texts"].items() if value != "-1"
    }
    low, high = min(names), max(names)
    if summaries[0]["width"] > 1:
        if low < 0 or high > 1:
            raise UserError(
                f"The features {format_truncated_list(keys, 30)} in {directory} have values from "
                f"{low} to {high}, so they are not multi-hot labels. Choose the label with "
                "--label_key, or set --task=regression."
            )
        return TargetSchema("multi_label", _name_columns(summaries[0]))
    if isinstance(listing, dict) and listing:
        default_base = min(listing)
    elif listing:
        default_base = int(low > 0 and high == len(listing))
    else:
        default_base = int(low > 0 and keys == [IMAGENET_LABEL_KEY])  # ImageNet's 0 is background.
    base = options.get("label_base", default_base)
    if low < base or high > MAX_CLASS_COUNT:
        raise UserError(
            f"The labels in {directory} range from {low} to {high}, but class indices must range "
            f"from --label_base={base} to {MAX_CLASS_COUNT:,}. Check --label_key and --label_base, "
            "or set --task=regression."
        )
    names |= listing if isinstance(listing, dict) else dict(enumerate(listing, base))
    classes = [names.get(value) or str(value) for value in range(base, max(names) + 1)]
    if len(set(classes)) < len(classes):  # ImageNet has two classes named "crane".
        classes = [f"{name} ({value})" for value, name in enumerate(classes, base)]
    return TargetSchema("single_label", tuple(classes), base)


def _infer_mask_schema(
    directory: str, summaries: list[FileSummary], listing: ClassListing
) -> TargetSchema:
    values = {value for summary in summaries for value in summary["mask_values"]}
    listed_names = listing if isinstance(listing, dict) else dict(enumerate(listing))
    names = {index * GRAY_MULTIPLIER: name for index, name in sorted(listed_names.items())}
    # Masks of 0 and 255 are binary, and have no void.
    is_binary = values == {0, VOID * GRAY_MULTIPLIER}
    if is_binary or not values - {VOID * GRAY_MULTIPLIER} <= names.keys():
        names = name_mask_values(values)
        if len(names) == len(listed_names):
            names = dict(zip(names, listed_names.values(), strict=True))
    classes = tuple(dict.fromkeys(names.values()))
    if len(values) > MAX_VALUE_COUNT or len(classes) > VOID:
        raise UserError(
            f"The feature {summaries[0]['mask_key']!r} in {directory} has at least {len(values)} "
            f"distinct pixel values; the maximum class count is {VOID}. If it is not a mask, "
            "choose the label with --label_key."
        )
    coding = MaskCoding({value: classes.index(name) for value, name in names.items()})
    return TargetSchema("segmentation", classes, mask_coding=coding)
