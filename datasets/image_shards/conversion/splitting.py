"""Assigns a source's examples to splits and folds."""

from collections import defaultdict
from operator import attrgetter

import numpy as np

from image_shards.conversion.stratification import Groups, split_stratified
from image_shards.errors import UserError
from image_shards.options import ConvertOptions
from image_shards.sources.base import Source
from image_shards.utils.split_names import SPLITS

_DEFAULT_FRACTION, _FALLBACK_FRACTIONS = 0.1, (0.2, 0.3)
# For each split, the ascending example indices of each fold. Without folds, there is one array.
SplitIndices = dict[str, list[np.ndarray]]


def needs_splitting(source: Source, options: ConvertOptions) -> bool:
    """Whether the train split is divided into folds, or gives up a validation split."""
    return bool(options.get("folds") or _choose_validation_fraction(source, options))


def assign_splits(source: Source, duplicates: Groups, options: ConvertOptions) -> SplitIndices:
    """Keeps the source's splits, and divides train as `options` request.

    The division is stratified, and keeps each source group and each of `duplicates` together.

    Raises:
        UserError: The source's splits or its size do not allow the requested division.
    """
    split_names = np.fromiter(map(attrgetter("split"), source.examples), object)
    splits = {name: [i] for name in SPLITS if len(i := np.flatnonzero(split_names == name))}
    fold_count, fraction = options.get("folds"), _choose_validation_fraction(source, options)
    if fraction and "validation" in splits:
        raise UserError("The source has its own validation split. Remove --validation_fraction.")
    if "train" not in splits:
        if fold_count or fraction:
            option = "--folds" if fold_count else "--validation_fraction"
            raise UserError(f"{option} needs a labeled train split, and the source has none.")
        return splits
    seed = options.get("seed", 0)
    if fraction:
        is_default = "validation_fraction" not in options
        # Every group of near duplicates may be larger than the default validation split.
        has_fallback = is_default and duplicates and options.get("duplicates") != "exact"
        for candidate in (fraction, *(_FALLBACK_FRACTIONS if has_fallback else ())):
            fractions = [1 - candidate, candidate]
            train, validation = _partition(source, splits["train"][0], duplicates, fractions, seed)
            if len(validation):
                break
        if len(train) and len(validation):
            splits |= {"train": [train], "validation": [validation]}
        elif not is_default:
            raise UserError(
                f"There are too few images or groups for --validation_fraction={fraction:g}."
            )
    if fold_count:
        fractions = [1 / fold_count] * fold_count
        splits["train"] = _partition(source, splits["train"][0], duplicates, fractions, seed)
        if not all(map(len, splits["train"])):
            raise UserError(f"There are too few images or groups for --folds={fold_count}.")
    return {name: splits[name] for name in SPLITS if name in splits}


def _choose_validation_fraction(source: Source, options: ConvertOptions) -> float:
    if "validation_fraction" in options or "folds" in options:
        return options.get("validation_fraction", 0)
    split_names = set(map(attrgetter("split"), source.examples))
    if "test" in split_names and all(
        e.target is None for e in source.examples if e.split == "test"
    ):
        split_names.remove("test")
    return _DEFAULT_FRACTION if split_names == {"train"} else 0


def _partition(
    source: Source, indices: np.ndarray, duplicates: Groups, fractions: list[float], seed: int
) -> list[np.ndarray]:
    """Divides the ascending `indices` into one ascending array for each of `fractions`."""
    examples = source.examples
    if len(indices) < len(examples):
        examples = list(map(examples.__getitem__, indices.tolist()))
    source_groups = defaultdict(list)
    if any(map(attrgetter("group"), examples)):
        for position, example in enumerate(examples):
            if example.group:
                source_groups[example.group].append(position)
    positions = np.full(len(source.examples), -1)
    positions[indices] = np.arange(len(indices))
    duplicate_groups = ([p for p in map(positions.item, group) if p >= 0] for group in duplicates)
    strata = source.create_codec().compute_strata(list(map(attrgetter("target"), examples)))
    parts = split_stratified(strata, [*source_groups.values(), *duplicate_groups], fractions, seed)
    return [indices[np.sort(part)] for part in parts]
