"""Exact metrics, summed in float64 over every example once."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.types import Batch, Metrics

Confusion = Counter[tuple[int, int]]  # By label and prediction. Sparse, for 20,000 classes.


@dataclass
class MetricAccumulator(ABC):
    """Running sums over batches and hosts.

    Attributes:
        classes: The names of the model's outputs.
        metric_names: The metrics to report, in order.
        keep_outputs: Whether to keep what `get_outputs` returns.
    """

    classes: tuple[str, ...]
    metric_names: tuple[str, ...]
    keep_outputs: bool = False
    sums: Counter[str] = field(default_factory=Counter)
    confusion: Confusion = field(default_factory=Counter)
    pairs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # Scores and labels.
    outputs: list[Batch] = field(default_factory=list)

    def add_batch(self, batch: Batch) -> None:
        """Adds `id`, `label`, `logits` and `loss`, without the unlabeled examples."""
        if self.keep_outputs:
            self.outputs.append({name: batch[name] for name in ("id", "label", "logits", "loss")})
        target_counts = self._count_known_targets(batch["label"])
        logits, labels, losses = (batch[x][target_counts > 0] for x in ("logits", "label", "loss"))
        self._add_sums(
            examples=len(labels), targets=target_counts.sum(), loss=losses.sum(dtype=float)
        )
        self._add_examples(logits, labels)

    def get_outputs(self) -> Batch:
        """One batch that, added to a new accumulator, gives the same metrics."""
        return {name: np.concatenate([x[name] for x in self.outputs]) for name in self.outputs[0]}

    def merge(self, other: Self) -> None:
        self.sums.update(other.sums)
        self.confusion.update(other.confusion)
        self.pairs += other.pairs
        self.outputs += other.outputs

    def concatenate_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        scores, labels = (np.concatenate(arrays) for arrays in zip(*self.pairs, strict=True))
        return scores, labels

    def compute_metrics(self) -> Metrics:
        """A metric that the data leaves undefined is None."""
        if not self.sums["targets"]:
            return {"examples": self.sums["examples"]}
        values = self._compute_values() | {"loss": self.sums["loss"] / self.sums["targets"]}
        names = (*self.metric_names, "per_class")
        return {"examples": self.sums["examples"]} | {name: values[name] for name in names}

    def _add_sums(self, **values: Any) -> None:
        self.sums.update({name: np.asarray(value).item() for name, value in values.items()})

    def _count_known_targets(self, labels: np.ndarray) -> np.ndarray:
        """For each example. One with 0 is left out."""
        is_known = (labels >= 0).reshape(len(labels), -1)
        return np.asarray(is_known.all(axis=1) * is_known.shape[1])

    def _add_examples(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self.pairs.append((logits, labels))

    @abstractmethod
    def _compute_values(self) -> Metrics:
        """Every metric but `loss`, and `per_class`."""


class ClassCounts(NamedTuple):
    """Vectors with an entry for each class."""

    true_positives: np.ndarray
    support: np.ndarray
    predicted_count: np.ndarray

    @classmethod
    def from_confusion(cls, confusion: Confusion, class_count: int) -> Self:
        labels, predictions, counts = _split_confusion(confusion)
        return cls(
            np.bincount(labels, counts * (labels == predictions), class_count),
            np.bincount(labels, counts, class_count),
            np.bincount(predictions, counts, class_count),
        )

    def compute_metrics(self, classes: Sequence[str], with_iou: bool = False) -> Metrics:
        """`per_class`, and means over the classes that are present or predicted."""
        total = self.support + self.predicted_count
        columns = {
            "precision": self.true_positives / np.maximum(self.predicted_count, 1),
            "recall": self.true_positives / np.maximum(self.support, 1),
            "f1": 2 * self.true_positives / np.maximum(total, 1),
        }
        metrics: Metrics = {"macro_f1": _average(columns["f1"][total > 0])}
        if with_iou:
            columns["iou"] = self.true_positives / np.maximum(total - self.true_positives, 1)
            metrics["mean_iou"] = _average(columns["iou"][total > 0])
        metrics["per_class"] = {
            name: {key: float(column[index]) for key, column in columns.items()}
            | {"support": int(self.support[index])}
            for index, name in enumerate(classes)
        }
        return metrics

    def compute_accuracy(self) -> float:
        return float(self.true_positives.sum() / self.support.sum())


def compute_mean_auc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """One-vs-rest ROC AUC, averaged over the columns that have positives and negatives."""
    areas = []
    for score, positive in zip(scores.T, is_positive.T, strict=True):
        if positive.any() and not positive.all():
            negatives = np.sort(score[~positive])
            lower_count = np.searchsorted(negatives, score[positive], "left")
            lower_or_equal_count = np.searchsorted(negatives, score[positive], "right")
            areas.append((lower_count + lower_or_equal_count).mean() / 2 / len(negatives))
    return _average(np.array(areas))


def compute_quadratic_kappa(confusion: Confusion) -> float | None:
    labels, predictions, counts = _split_confusion(confusion)
    weights = counts / counts.sum()
    chance_error = weights @ (labels**2 + predictions**2)
    chance_error -= 2 * (weights @ labels) * (weights @ predictions)
    if chance_error <= 1e-12:
        return None
    return float(1 - weights @ (labels - predictions) ** 2 / chance_error)


def _split_confusion(confusion: Confusion) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels, predictions = np.array(list(confusion)).T
    return labels, predictions, np.array(list(confusion.values()), np.float64)


def _average(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
