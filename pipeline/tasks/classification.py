"""What the tasks with classes share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from image_shards.dataset import UNKNOWN_LABEL
from pipeline.tasks.base import Task
from pipeline.types import Tensor
from pipeline.utils.csv_writer import extend_header
from pipeline.utils.plugins import is_plugin

MIN_PROBABILITY = 1e-30  # Keeps a logarithm finite where float32 has underflowed.


class CategoricalTask(Task):
    """Each target is one class index, predicted by a softmax."""

    unknown_label = UNKNOWN_LABEL

    def remap_labels(self, labels: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
        table = np.full(max(len(class_indices), self.unknown_label) + 1, self.unknown_label)
        table[: len(class_indices)] = class_indices
        return np.asarray(table[labels], labels.dtype)

    def count_classes(self, labels: np.ndarray) -> np.ndarray:
        if labels.dtype.kind == "f":
            return np.asarray(np.nansum(labels, axis=0, dtype=np.float64))
        return np.bincount(labels[labels >= 0], minlength=len(self.classes))[: len(self.classes)]

    def compute_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: np.ndarray | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        from pipeline.tasks import losses

        if self.loss and is_plugin(self.loss):
            return self._compute_user_loss(self.loss, logits, labels)
        if self.loss == "dice":
            return losses.compute_dice_loss(logits, labels)
        if losses.is_float(labels):
            labels = self._expand_probabilities(labels)
        logits, gamma = self._expand_logits(logits), losses.FOCAL_GAMMA * (self.loss == "focal")
        values = losses.compute_cross_entropy(logits, labels, class_weights, label_smoothing, gamma)
        if self.loss == "cross_entropy_dice":
            values += losses.compute_dice_loss(logits, labels)
        return values

    def compute_training_metric(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        from keras import ops

        from pipeline.tasks.losses import is_known, predict_classes

        logits, labels = self._expand_logits(logits), self._get_class_indices(labels)
        is_correct = ops.cast(predict_classes(logits) == labels, "float32")
        return is_correct, is_known(labels, logits.shape[-1])

    def activate_logits(self, logits: Tensor) -> Tensor:
        from keras import ops

        return ops.softmax(logits)

    def invert_activation(self, values: Tensor) -> Tensor:
        from keras import ops

        return ops.log(ops.maximum(values, MIN_PROBABILITY))

    def _expand_logits(self, logits: Tensor) -> Tensor:
        """Logits with a last axis of outcomes for each target."""
        return logits

    def _expand_probabilities(self, soft_labels: Tensor) -> Tensor:
        return soft_labels

    def _get_class_indices(self, labels: Tensor) -> Tensor:
        """Replaces soft labels by their most probable outcome."""
        from keras import ops

        from pipeline.tasks.losses import is_float, predict_classes

        if not is_float(labels):
            return labels
        labels = self._expand_probabilities(labels)
        return ops.where(ops.isnan(labels[..., 0]), UNKNOWN_LABEL, predict_classes(labels))

    def _compute_user_loss(self, reference: str, logits: Tensor, labels: Tensor) -> Tensor:
        from keras import ops

        from pipeline.tasks.losses import encode_one_hot, is_known
        from pipeline.tasks.user_loss import compute_user_loss

        labels, outcome_count = (
            self._get_class_indices(labels),
            self._expand_logits(logits).shape[-1],
        )
        known, labels = is_known(labels, outcome_count), ops.clip(labels, 0, outcome_count - 1)
        if labels.ndim == logits.ndim:
            labels = dense_labels = ops.cast(labels, "float32")
        else:
            dense_labels = encode_one_hot(labels, outcome_count)
        return compute_user_loss(reference, logits, labels, known, dense_labels)


class ClassificationTask(CategoricalTask):
    """Classes of a whole image. A prediction is a vector of probabilities."""

    @abstractmethod
    def format_label(self, probabilities: np.ndarray) -> str:
        """The names of the predicted classes."""

    def format_top_labels(self, probabilities: np.ndarray, count: int) -> str:
        # Sorting every class would take a millisecond for each image at 15,000 classes.
        indices = np.flatnonzero(probabilities >= np.partition(probabilities, -count)[-count])
        indices = indices[np.argsort(-probabilities[indices], kind="stable")[:count]]
        return self._separator.join(self.classes[index] for index in indices)

    @cached_property
    def _separator(self) -> str:
        return "|" if any(" " in name for name in self.classes) else " "

    def get_table_header(self, key_columns: Sequence[str], probabilities: bool) -> list[str]:
        classes = self.classes if probabilities else ()
        return extend_header([*key_columns, "label"], classes, prefix="probability_")

    def format_table_rows(self, prediction: np.ndarray, probabilities: bool) -> Iterator[list[Any]]:
        yield [self.format_label(prediction), *(prediction if probabilities else ())]
