"""Target statistics, duplicates and leakage between splits, for the manifest."""

from collections import Counter
from operator import attrgetter
from typing import Any

import numpy as np

from image_shards.conversion.splitting import SplitIndices
from image_shards.conversion.stratification import Groups
from image_shards.sources.base import Source
from image_shards.storage.byte_ranges import ByteRange


def audit_source(
    source: Source,
    targets: list[Any],
    split_indices: SplitIndices,
    exact_duplicates: Groups,
    all_duplicates: Groups,
    skipped_indices: list[int],
) -> dict[str, Any]:
    """Returns the manifest's `audit` entry.

    Args:
        source: The converted source.
        targets: The planned target of each example.
        split_indices: The examples of each split.
        exact_duplicates: The groups of equal files.
        all_duplicates: The groups of exact and near duplicates.
        skipped_indices: The bad examples, which are not counted.
    """
    examples, codec = source.examples, source.create_codec()
    annotations = np.fromiter(map(attrgetter("target"), examples), object, len(examples))
    is_stored = np.ones(len(examples), bool)
    is_stored[skipped_indices] = False
    split_names, summaries = np.empty(len(examples), object), {}
    for split_name, folds in split_indices.items():
        split_names[indices := np.concatenate(folds)] = split_name
        if summary := codec.summarize_annotations(
            annotations[indices[is_stored[indices]]].tolist()
        ):
            summaries[split_name] = summary
    statistics = {"class_balance": {}, codec.summary_key: summaries}

    train_duplicate_counts = {name: 0 for name in split_indices if name != "train"}
    for group in all_duplicates:
        group_splits = [split_names[index] for index in group if is_stored[index]]
        for split_name in group_splits if "train" in group_splits else ():
            if split_name != "train":
                train_duplicate_counts[split_name] += 1

    def format_groups(groups: Groups) -> list[str]:
        return [" = ".join(examples[index].id for index in group) for group in groups]

    def has_conflicting_labels(group: list[int]) -> bool:
        labels = [targets[index] for index in group if annotations[index] is not None]
        return len({label for label in labels if not isinstance(label, ByteRange)}) > 1

    exact_groups = set(map(tuple, exact_duplicates))
    group_split_pairs = set(
        map(attrgetter("group", "split"), filter(attrgetter("group"), examples))
    )
    group_split_counts = Counter(group for group, _ in group_split_pairs)
    train_counts = statistics["class_balance"].get("train", {})
    findings = {
        "sets of exact duplicates": format_groups(exact_duplicates),
        "sets of near duplicates": format_groups(
            [group for group in all_duplicates if tuple(group) not in exact_groups]
        ),
        "duplicates across splits": format_groups(
            [group for group in all_duplicates if len({split_names[i] for i in group}) > 1]
        ),
        "duplicates whose labels disagree": format_groups(
            list(filter(has_conflicting_labels, all_duplicates))
        ),
        "groups across splits": sorted(g for g, count in group_split_counts.items() if count > 1),
        "classes missing from train": [name for name, count in train_counts.items() if not count],
        **source.findings,
    }
    return {
        **statistics,
        "train_duplicate_counts": train_duplicate_counts,
        "findings": {heading: items for heading, items in findings.items() if items},
    }
