"""One class for each image."""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.reporting.html import render_section
from pipeline.reporting.sections import (
    render_class_table,
    render_confusion_matrix,
    render_error_example,
)
from pipeline.tasks.base import Direction
from pipeline.tasks.classification import ClassificationTask
from pipeline.tasks.metrics import (
    ClassCounts,
    MetricAccumulator,
    compute_mean_auc,
    compute_quadratic_kappa,
)
from pipeline.types import Batch, HardExample, Metrics

MAX_AUC_CLASSES = 32  # AUC keeps every probability in memory.
GRADE_COUNTS = range(3, 10)  # More numbered classes are usually digits or arbitrary indices.
# Two classes are imbalanced when the smaller has less than about 21% of the examples.
MIN_EFFECTIVE_CLASS_FRACTION = 0.75


class SingleLabelTask(ClassificationTask):
    label_kind = "single_label"
    default_label_smoothing = 0.1

    def get_metric_directions(self) -> dict[str, Direction]:
        names = ["accuracy"]
        names += ["top5_accuracy"] * (len(self.classes) > 5)
        names += ["auc"] * (len(self.classes) <= MAX_AUC_CLASSES)
        return {**dict.fromkeys([*names, "macro_f1", "quadratic_kappa"], "max"), "loss": "min"}

    def choose_default_metric(self, sample_labels: Callable[[], np.ndarray]) -> str:
        """With imbalanced classes, a model that never predicts the rare ones has high accuracy."""
        if not _is_imbalanced(self.count_classes(sample_labels()).astype(np.float64)):
            return "accuracy"
        return "auc" if len(self.classes) == 2 else "macro_f1"

    def create_accumulator(self, keep_outputs: bool = False) -> MetricAccumulator:
        return _Accumulator(self.classes, tuple(self.get_metric_directions()), keep_outputs)

    def get_scored_predictions(self, batch: Batch) -> np.ndarray:
        return np.asarray(np.exp(_compute_log_softmax(batch["logits"])))

    def format_label(self, probabilities: np.ndarray) -> str:
        return self.classes[probabilities.argmax()]

    def list_reported_metrics(self, selected_metric: str) -> list[str]:
        """Quadratic kappa presumes ordered classes, such as grades."""
        names = super().list_reported_metrics(selected_metric)
        has_grades = len(self.classes) in GRADE_COUNTS and all(map(str.isdecimal, self.classes))
        return [x for x in names if x != "quadratic_kappa" or has_grades or x == selected_metric]

    def select_explained_output(self, example: HardExample) -> int:
        return int(example.prediction.argmax())

    def compute_error_scores(self, batch: Batch) -> np.ndarray:
        probabilities, labels = self.get_scored_predictions(batch), batch["label"]
        is_wrong = (probabilities.argmax(axis=1) != labels) & (labels >= 0)
        return np.asarray(probabilities.max(axis=1) * is_wrong)

    def render_report_section(
        self, split: str, accumulator: MetricAccumulator, hard_examples: Sequence[HardExample]
    ) -> str:
        tables = [
            render_confusion_matrix(accumulator.confusion, self.classes),
            render_class_table(accumulator.compute_metrics()["per_class"]),
        ]
        mistakes = [
            render_error_example(
                x, self.format_label(x.prediction), self.classes[x.label], f"{x.error_score:.0%}"
            )
            for x in hard_examples
        ]
        return render_section(f"Classes in {split}", tables) + render_section(
            f"Most confident mistakes in {split}", mistakes
        )


class _Accumulator(MetricAccumulator):
    def _add_examples(self, logits: np.ndarray, labels: np.ndarray) -> None:
        scores = _compute_log_softmax(logits)
        self.confusion.update(zip(labels.tolist(), scores.argmax(axis=1).tolist(), strict=True))
        label_scores = scores[np.arange(len(labels)), labels][:, None]
        # Ties go to the lower index, as in argmax, or constant logits would score 1.
        has_lower_index = np.arange(scores.shape[1]) < labels[:, None]
        ranks = np.where(has_lower_index, scores >= label_scores, scores > label_scores).sum(axis=1)
        self._add_sums(top5=(ranks < 5).sum())
        if "auc" in self.metric_names:
            self.pairs.append((scores, labels[:, None] == np.arange(len(self.classes))))

    def _compute_values(self) -> Metrics:
        counts = ClassCounts.from_confusion(self.confusion, len(self.classes))
        return counts.compute_metrics(self.classes) | {
            "accuracy": counts.compute_accuracy(),
            "top5_accuracy": self.sums["top5"] / self.sums["targets"],
            "auc": compute_mean_auc(*self.concatenate_pairs()) if self.pairs else None,
            "quadratic_kappa": compute_quadratic_kappa(self.confusion),
        }


def _compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True)))


def _is_imbalanced(counts: np.ndarray) -> bool:
    """Compares the effective class count (the inverse Simpson index) with the actual count.

    The estimate is unbiased, so a sample with few examples for each class does not look skewed.
    """
    equal_pair_count, pair_count = counts @ (counts - 1), counts.sum() * (counts.sum() - 1)
    return bool(pair_count < MIN_EFFECTIVE_CLASS_FRACTION * len(counts) * equal_pair_count)
