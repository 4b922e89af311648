"""What a new run inherits from `--init_from`, and how that changes its validation split."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from image_shards.dataset import Dataset
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.data.loader import Loader
from pipeline.data.ordering import select_examples
from pipeline.lineage.files import Lineage, read_lineage
from pipeline.lineage.keys import ExampleKeys, compute_keys, match_examples, match_images
from pipeline.planning.datasets import open_training_data
from pipeline.runs.config import RunConfig
from pipeline.runs.directory import read_config
from pipeline.runs.files import INHERITED_EXAMPLES_FILE, TRAINED_EXAMPLES_FILE


def create_lineage(
    parent: str | None, data: list[str], dataset: Dataset, is_fold: bool, has_extra_data: bool
) -> Lineage:
    """Returns the content of a new run's `inherited_examples.npz`.

    Args:
        parent: The run directory of `--init_from`, if it is set.
        data: The new run's `--data`.
        dataset: That data, opened.
        is_fold: Whether the validation split is a fold, whose examples must stay in it.
        has_extra_data: Whether train holds `--extra_train_data`, which must stay in it.
    """
    lineage = Lineage()
    if parent:
        trained, held_out = _read_parent(parent, data)
        is_fixed = is_fold or has_extra_data or dataset.may_have_groups
        moved_indices = {} if is_fixed else _choose_moved_examples(dataset, trained, held_out)
        lineage = Lineage(trained, moved_indices=moved_indices)
    # The converter keeps copies together only within one source.
    if (len(data) > 1 or has_extra_data) and (splits := list_evaluated_splits(dataset)):
        dataset = move_examples(dataset, lineage)
        train_keys = compute_split_keys(dataset, "train")
        duplicate_indices = {
            name: np.flatnonzero(match_images(compute_split_keys(dataset, name), train_keys))
            for name in splits
        }
        lineage = replace(lineage, duplicate_indices=duplicate_indices)
    return lineage


def move_examples(dataset: Dataset, lineage: Lineage) -> Dataset:
    """Returns the run's own `dataset` with `lineage.moved_indices` in their new splits."""
    if not lineage.moved_indices:
        return dataset
    kept_shards, moved_shards, splits = {}, {}, dict(dataset.splits)
    for name, indices in lineage.moved_indices.items():
        is_moved = np.isin(np.arange(splits[name].example_count), indices)
        kept_shards[name] = select_examples(splits[name].shards, ~is_moved)
        moved_shards[name] = select_examples(splits[name].shards, is_moved)
    for name, other in (("train", "validation"), ("validation", "train")):
        splits[name] = replace(splits[name], shards=kept_shards[name] + moved_shards[other])
    return replace(dataset, splits=splits)


def list_evaluated_splits(dataset: Dataset) -> list[str]:
    return [
        name
        for name, split in dataset.splits.items()
        if name in ("validation", "test") and split.is_labeled and split.example_count
    ]


def compute_split_keys(dataset: Dataset, split: str) -> ExampleKeys:
    return compute_keys(Loader(dataset, split, dataset.image))


def _read_parent(parent: str, data: list[str]) -> tuple[list[ExampleKeys], list[ExampleKeys]]:
    """Returns the examples behind the weights of `parent`, and its validation examples."""
    config, own = read_config(parent), read_lineage(parent, TRAINED_EXAMPLES_FILE)
    trained = own.trained or _recover_keys(config, data)
    inherited = read_lineage(parent, INHERITED_EXAMPLES_FILE).trained
    if not trained or (config.settings.init_from and not inherited):
        logger.warning(
            f"{parent} has no complete record of the examples that it trained on. If --data holds "
            "any of them, the scores include them."
        )
    return inherited + trained, own.held_out


def _recover_keys(config: RunConfig, data: list[str]) -> list[ExampleKeys]:
    """A run of format 1 has no record, but its examples are known if `data` is its dataset."""
    with suppress(UserError):  # Other data need not have the run's folds or keys.
        dataset = open_training_data(data, config.settings.to_options(), config)
        if dataset.fingerprint == config.data_fingerprint:
            return [compute_split_keys(dataset, "train")]
    return []


def _choose_moved_examples(
    dataset: Dataset, trained: list[ExampleKeys], held_out: list[ExampleKeys]
) -> dict[str, np.ndarray]:
    """Restores the parent's validation split, if most of the new one has been trained on.

    Adding a few images to a source makes the converter draw its split again, so that nine tenths
    of the parent's validation examples are in the new train split.
    """
    if not held_out or "validation" not in list_evaluated_splits(dataset):
        return {}
    is_trained = match_examples(compute_split_keys(dataset, "validation"), trained)
    if is_trained.mean() <= 0.5 or dataset.splits["train"].has_soft_labels:
        return {}
    keys = compute_split_keys(dataset, "train")
    is_held_out = match_examples(keys, held_out) & ~match_examples(keys, trained)
    if not is_held_out.any():
        return {}
    logger.info(
        f"Keeping the validation split of --init_from: {is_held_out.sum():,} examples that it held "
        f"out move to validation, and {is_trained.sum():,} that it trained on move to train."
    )
    return {"train": np.flatnonzero(is_held_out), "validation": np.flatnonzero(is_trained)}
