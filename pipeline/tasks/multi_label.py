"""Any number of classes for each image."""

from collections.abc import Sequence

import numpy as np

from pipeline.reporting.html import render_section
from pipeline.reporting.sections import render_class_table, render_error_example
from pipeline.tasks.base import Direction
from pipeline.tasks.classification import ClassificationTask
from pipeline.tasks.metrics import ClassCounts, MetricAccumulator, compute_mean_auc
from pipeline.types import Batch, HardExample, Metrics, Tensor


class MultiLabelTask(ClassificationTask):
    """Each class is a choice between absent and present."""

    label_kind = "multi_label"
    has_several_labels = True

    @property
    def is_binary(self) -> bool:
        return len(self.classes) <= 1

    def remap_labels(self, labels: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
        remapped = np.zeros((len(labels), len(self.classes)), labels.dtype)
        remapped[:, class_indices] = labels
        return remapped

    def count_classes(self, labels: np.ndarray) -> np.ndarray:
        is_known = labels >= 0
        return np.stack([x.sum(axis=0, where=is_known) for x in (1 - labels, labels)], axis=1)

    def activate_logits(self, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.sigmoid(logits)

    def invert_activation(self, values: Tensor) -> Tensor:
        return super().invert_activation(values) - super().invert_activation(1 - values)

    def get_metric_directions(self) -> dict[str, Direction]:
        return {"auc": "max", "accuracy": "max", "macro_f1": "max", "loss": "min"}

    def create_accumulator(self, keep_outputs: bool = False) -> MetricAccumulator:
        return _Accumulator(self.classes, tuple(self.get_metric_directions()), keep_outputs)

    def get_scored_predictions(self, batch: Batch) -> np.ndarray:
        return np.asarray(np.exp(-np.logaddexp(0, -batch["logits"].astype(np.float64))))

    def format_label(self, probabilities: np.ndarray) -> str:
        return self._separator.join(self.classes[i] for i in np.flatnonzero(probabilities > 0.5))

    def compute_error_scores(self, batch: Batch) -> np.ndarray:
        errors = np.abs(self.get_scored_predictions(batch) - batch["label"]).max(axis=1)
        return np.asarray(errors * (errors > 0.5) * (batch["label"] >= 0).all(axis=1))

    def render_report_section(
        self, split: str, accumulator: MetricAccumulator, hard_examples: Sequence[HardExample]
    ) -> str:
        table = render_class_table(accumulator.compute_metrics()["per_class"])
        mistakes = [
            render_error_example(
                x,
                self.format_label(x.prediction),
                self.format_label(x.label),
                f"{x.error_score:.0%}",
            )
            for x in hard_examples
        ]
        return render_section(f"Classes in {split}", [table]) + render_section(
            f"Most confident mistakes in {split}", mistakes
        )

    def _expand_logits(self, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.stack([ops.zeros_like(logits), logits], axis=-1)

    def _expand_probabilities(self, soft_labels: Tensor) -> Tensor:
        from keras import ops

        return ops.stack([1 - soft_labels, soft_labels], axis=-1)


class _Accumulator(MetricAccumulator):
    def _compute_values(self) -> Metrics:
        logits, labels = self.concatenate_pairs()
        is_predicted, is_present = logits > 0, labels > 0
        counts = ClassCounts(
            (is_predicted & is_present).sum(axis=0),
            is_present.sum(axis=0),
            is_predicted.sum(axis=0),
        )
        return counts.compute_metrics(self.classes) | {
            "auc": compute_mean_auc(logits, is_present),
            "accuracy": float((is_predicted == is_present).all(axis=1).mean()),
        }
