"""Marks the examples that a score must omit, because the weights were trained on them."""

import numpy as np

from image_shards.dataset import Dataset
from image_shards.errors import UserError
from image_shards.utils.console import logger
from pipeline.lineage.ancestry import compute_split_keys, list_evaluated_splits, move_examples
from pipeline.lineage.files import Lineage, read_lineage
from pipeline.lineage.keys import ExampleKeys, match_examples
from pipeline.runs.config import RunConfig
from pipeline.runs.files import INHERITED_EXAMPLES_FILE, TRAINED_EXAMPLES_FILE

# If exclusions leave fewer, and under half of the split, the best epoch would be chosen by noise.
MIN_VALIDATION_COUNT = 10


def find_trained_examples(trained: list[ExampleKeys], dataset: Dataset, split: str) -> np.ndarray:
    """Returns a boolean for each example of `split`: whether it is among `trained`."""
    if not trained:
        return np.zeros(dataset.splits[split].example_count, bool)
    return match_examples(compute_split_keys(dataset, split), trained)


def find_training_exclusions(
    lineage: Lineage, dataset: Dataset, is_fold: bool
) -> dict[str, np.ndarray]:
    """Returns a boolean mask for each evaluated split of `dataset`, after `move_examples`."""
    exclusions = {
        name: _find_excluded(lineage, dataset, name) for name in list_evaluated_splits(dataset)
    }
    if "validation" in exclusions and not is_fold:
        is_excluded = exclusions["validation"]
        if 0 < (count := (~is_excluded).sum()) < min(MIN_VALIDATION_COUNT, len(is_excluded) / 2):
            logger.warning(
                f"Only {count} of the {len(is_excluded):,} validation examples have not been "
                "trained on, too few for a score. The run keeps the weights of its last step."
            )
            is_excluded[:] = True
    return exclusions


def find_evaluation_exclusions(
    run: str, config: RunConfig, dataset: Dataset, split: str
) -> tuple[Dataset, np.ndarray]:
    """Marks the examples of `split` that `run` or its ancestors trained on.

    Returns:
        `dataset`, split as in training if it is the run's own, and a boolean for each example.

    Raises:
        UserError: No other example is left.
    """
    inherited = read_lineage(run, INHERITED_EXAMPLES_FILE)
    if dataset.fingerprint == config.data_fingerprint:
        dataset = move_examples(dataset, inherited)
        is_trained = _find_excluded(inherited, dataset, split) | (split == "train")
    else:
        trained = inherited.trained + read_lineage(run, TRAINED_EXAMPLES_FILE).trained
        is_trained = find_trained_examples(trained, dataset, split)
    if is_trained.any() and is_trained.all():
        alternative = ", or --split=train to score them anyway" if "train" in dataset.splits else ""
        raise UserError(
            f"{run} or its --init_from ancestors trained on all {len(is_trained):,} examples of "
            f"the {split} split of --data. Set --data to held-out images{alternative}."
        )
    if is_trained.any():
        logger.info(f"The scores omit {is_trained.sum():,} examples that {run} was trained on.")
    return dataset, is_trained


def _find_excluded(lineage: Lineage, dataset: Dataset, split: str) -> np.ndarray:
    is_excluded = find_trained_examples(lineage.trained, dataset, split)
    is_excluded[lineage.duplicate_indices.get(split, [])] = True
    return is_excluded
