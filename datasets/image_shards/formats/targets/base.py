"""The interface between a task's targets and the shards."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from image_shards.dataset import ImageSpec, LabelDtype, RecordLayout

LabelRows = Sequence[Sequence[Any]]  # The stored label values of each record; empty if absent.


@dataclass(frozen=True)
class TargetCodec(ABC):
    """Stores, decodes and formats the targets of one task.

    A target has three forms: the source's annotation (`Example.target`, None if unknown), the
    planned target that is hashed and sent to a worker, and the decoded label of a batch.

    Attributes:
        classes: The class names or, for regression, the target names.
        feature_key: The target's key in a `tf.train.Example` of a native shard.
        is_mask: Whether the target is a per-pixel payload, which is decoded like an image.
        stored_dtype: The dtype of the label feature in a native shard.
        dtype: The dtype of a decoded label.
        summary_key: The key under which the audit stores the result of `summarize_annotations`.
        classes_title: What a description calls `classes`.
    """

    classes: tuple[str, ...]

    feature_key: ClassVar[str] = "label"
    is_mask: ClassVar[bool] = False
    stored_dtype: ClassVar[LabelDtype] = "int64"
    dtype: ClassVar[str] = "int32"
    summary_key: ClassVar[str] = "class_balance"
    classes_title: ClassVar[str] = "Classes"

    @property
    def label_width(self) -> int:
        """The number of label values in one record."""
        return len(self.classes)

    def get_shape(self, spec: ImageSpec) -> tuple[int, ...]:
        """Returns the shape of one decoded label, for images delivered at `spec`."""
        return (self.label_width,)

    def create_layout(self, is_raw: bool) -> RecordLayout:
        """Returns the layout of a native shard with raw or compressed pixels."""
        return RecordLayout(
            image_key="image",
            image_encoding="raw" if is_raw else "sized",
            id_key="id",
            label_keys=() if self.is_mask else (self.feature_key,),
            mask_key=self.feature_key if self.is_mask else None,
            mask_encoding="raw" if is_raw else "png",
            label_dtype=self.stored_dtype,
        )

    def reindex_annotations(self, annotations: list[Any], class_indices: list[int]) -> list[Any]:
        """Converts annotations from a class list whose entry i is `classes[class_indices[i]]`."""
        return annotations

    @abstractmethod
    def plan_targets(self, annotations: list[Any]) -> list[Any]:
        """Returns the planned target of each annotation. It is part of the fingerprint."""

    @abstractmethod
    def encode_target(self, target: Any, is_raw: bool) -> bytes:
        """Serializes a planned target, or a uint8 (height, width) mask, as an Example feature."""

    @abstractmethod
    def create_tfds_feature(self, spec: ImageSpec, is_raw: bool) -> dict[str, Any]:
        """Returns the target's entry in `features.json`."""

    @abstractmethod
    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        """Converts stored label values to an array of shape (records, *shape) and type `dtype`.

        Unknown labels are -1 in an integer array and NaN in a float array.

        Raises:
            ValueError: A record has the wrong number of values, or a class index is out of range.
        """

    @abstractmethod
    def format_label(self, label: np.ndarray) -> str:
        """Returns one decoded label as a caption; the empty string if it is unknown."""

    @abstractmethod
    def compute_strata(self, annotations: list[Any]) -> Sequence[Collection[Hashable]]:
        """Returns the strata of each annotation, which splits and folds distribute evenly."""

    @abstractmethod
    def summarize_annotations(self, annotations: list[Any]) -> dict[str, Any]:
        """Returns JSON statistics for each of `classes`; empty if there are none to report."""

    def _stack_rows(self, rows: LabelRows, fill_value: float, dtype: str) -> np.ndarray:
        """Returns shape (records, label_width), with `fill_value` for records without a label."""
        width = self.label_width
        for number, row in enumerate(rows, 1):
            if row and len(row) != width:
                raise ValueError(f"record {number} has {len(row)} labels, expected {width}")
        unknown_row = [fill_value] * width
        return np.array([row or unknown_row for row in rows], dtype).reshape(len(rows), width)
