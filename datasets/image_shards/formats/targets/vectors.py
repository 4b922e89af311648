"""Targets that are float32 vectors: regression values, and class probabilities."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from image_shards.dataset import ImageSpec, RecordLayout
from image_shards.errors import UserError
from image_shards.formats.example_proto import encode_floats_feature
from image_shards.formats.targets.base import LabelRows, TargetCodec
from image_shards.formats.tfds_features import create_vector_feature

_MIN_STRATUM_SIZE, _MAX_STRATUM_COUNT = 10, 100
_MAX_STRATIFIED_TARGET_COUNT = 3


class _VectorCodec(TargetCodec):
    """An annotation is a tuple with one float for each of `classes`; NaN where unknown."""

    stored_dtype = "float32"
    dtype = "float32"
    summary_key = "target_statistics"
    absent_value: ClassVar[float] = math.nan  # For a class that a source does not have.

    def reindex_annotations(self, annotations: list[Any], class_indices: list[int]) -> list[Any]:
        values = np.full((len(annotations), self.label_width), self.absent_value)
        values[:, class_indices] = annotations
        return list(map(tuple, values.tolist()))

    def plan_targets(self, annotations: list[Any]) -> list[Any]:
        """Returns packed float32 values, which compare and hash equal also if they are NaN."""
        return [row.tobytes() for row in self._stack_annotations(annotations)]

    def encode_target(self, target: Any, is_raw: bool) -> bytes:
        return encode_floats_feature(self.feature_key, target)

    def create_tfds_feature(self, spec: ImageSpec, is_raw: bool) -> dict[str, Any]:
        return create_vector_feature(self.label_width, self.stored_dtype)

    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        return self._stack_rows(rows, math.nan, self.dtype)

    def summarize_annotations(self, annotations: list[Any]) -> dict[str, Any]:
        statistics = {}
        for name, column in zip(self.classes, self._stack_annotations(annotations).T, strict=True):
            if len(values := column[~np.isnan(column)].astype(np.float64)):
                measures = {"minimum": values.min(), "maximum": values.max()}
                measures |= {"mean": values.mean(), "standard_deviation": values.std()}
                rounded = {key: float(f"{value:.7g}") for key, value in measures.items()}
                statistics[name] = {"count": len(values), **rounded}
        return statistics

    def _stack_annotations(self, annotations: list[Any]) -> np.ndarray:
        values = self._stack_rows(annotations, math.nan, "float64")
        if len(overflows := np.argwhere(np.abs(values) > np.finfo(np.float32).max)):
            row, column = overflows[0]
            raise UserError(
                f"Target {self.classes[column]!r} has the value {values[row, column]:g}, which is "
                "outside the range of float32. Rescale the target, or remove that value."
            )
        # NaN has many bit patterns, and the fingerprint must not depend on which one was parsed.
        return np.where(np.isnan(values), math.nan, values).astype("<f4")


class RegressionCodec(_VectorCodec):
    """`classes` holds the target names, and a label has each target's value in its own unit."""

    classes_title = "Targets"

    def format_label(self, label: np.ndarray) -> str:
        return "" if np.isnan(label).all() else ", ".join(f"{value:.4g}" for value in label)

    def compute_strata(self, annotations: list[Any]) -> list[tuple[int]]:
        """Returns quantile bins; for several targets, the joint bins of the first three."""
        columns = self._stack_annotations(annotations).T[:_MAX_STRATIFIED_TARGET_COUNT]
        stratum_count = min(len(annotations) // _MIN_STRATUM_SIZE, _MAX_STRATUM_COUNT)
        bin_count = max(2, math.floor(stratum_count ** (1 / len(columns)) + 1e-9))
        strata = np.zeros(len(annotations), np.int64)
        for column in columns:
            is_unknown = np.isnan(column)
            known_values = np.sort(column[~is_unknown])
            # Equal values get the same rank, so an ordinal grade is never divided between bins.
            bins = np.searchsorted(known_values, column) * bin_count // max(1, len(known_values))
            strata = strata * (bin_count + 1) + np.where(is_unknown, bin_count, bins)
        return list(zip(strata.tolist()))


@dataclass(frozen=True)
class SoftLabelCodec(_VectorCodec):
    """A label has each class's probability.

    Attributes:
        hard_codec: Decodes the shards with integer labels that share a split with soft labels.
    """

    hard_codec: TargetCodec

    absent_value = 0.0

    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        if layout.label_dtype == self.stored_dtype:
            return super().decode_labels(rows, layout)
        labels = self.hard_codec.decode_labels(rows, layout)
        if labels.ndim == 1:
            labels = labels[:, None]
            probabilities = labels == np.arange(self.label_width)
        else:
            probabilities = labels
        return np.where(labels < 0, np.float32(math.nan), probabilities.astype(self.dtype))

    def format_label(self, label: np.ndarray) -> str:
        index = int(label.argmax())
        return "" if np.isnan(label[index]) else f"{self.classes[index]} {label[index]:.2f}"

    def compute_strata(self, annotations: list[Any]) -> list[tuple[int]]:
        """Returns the most probable class."""
        return list(zip(self._stack_annotations(annotations).argmax(axis=1).tolist()))
