"""Scores an ensemble of cross-validated runs from their stored outputs, without their models."""

from collections.abc import Sequence

import numpy as np

from image_shards.errors import UserError
from pipeline.engines.factory import import_keras
from pipeline.inference.ensemble import Ensemble, Member
from pipeline.types import Batch, Metrics


def score_stored_outputs(ensemble: Ensemble, outputs: Sequence[Sequence[Batch]]) -> Metrics:
    """Returns the metrics of the weighted mean of each example's out-of-fold predictions.

    Args:
        ensemble: Its runs may have different folds.
        outputs: For each member of each of its runs: `id`, `label`, `logits` and `loss`.

    Raises:
        UserError: The runs were validated on different examples or labels.
    """
    runs = [_sort_examples(*pair) for pair in zip(ensemble.runs, outputs, strict=True)]
    first = runs[0]
    for members, run in zip(ensemble.runs[1:], runs[1:], strict=True):
        has_same_labels = np.array_equal(run["label"], first["label"], equal_nan=True)
        if not (np.array_equal(run["id"], first["id"]) and has_same_labels):
            raise UserError(
                f"{members[0].directory} and {ensemble.runs[0][0].directory} belong to runs that "
                f"were validated on different examples or labels ({len(run['id']):,} and "
                f"{len(first['id']):,}). Train both with --fold=all on the same --data."
            )
    import_keras()
    from keras import ops

    from pipeline.inference.batched import combine_logits
    from pipeline.inference.evaluator import compute_scoring_outputs

    weights = np.array([sum(member.weight for member in members) for members in ensemble.runs])
    logits = [ops.convert_to_tensor(run["logits"]) for run in runs]
    combined = combine_logits(ensemble.task, logits, (weights / weights.sum()).tolist())
    batch = {"image": None, "label": ops.convert_to_tensor(first["label"])}
    scored = compute_scoring_outputs(lambda _: combined, ensemble.task, batch)
    accumulator = ensemble.task.create_accumulator()
    accumulator.add_batch(first | {name: ops.convert_to_numpy(x) for name, x in scored.items()})
    return accumulator.compute_metrics()


def _sort_examples(members: Sequence[Member], folds: Sequence[Batch]) -> Batch:
    """Concatenates one run's folds, in the order of the ids."""
    # Without an id, an example is known by its fold's data and its index there.
    ids = np.array(
        [
            image_id or f"{member.config.data_fingerprint}/{index}"
            for member, fold in zip(members, folds, strict=True)
            for index, image_id in enumerate(fold["id"].tolist())
        ]
    )
    order = np.argsort(ids, kind="stable")
    arrays = {name: np.concatenate([x[name] for x in folds]) for name in ("label", "logits")}
    return {name: array[order] for name, array in (arrays | {"id": ids}).items()}
