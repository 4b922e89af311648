"""Targets that are one class index, or a multi-hot vector."""

from collections import Counter
from typing import Any

import numpy as np

from image_shards.dataset import UNKNOWN_LABEL, ImageSpec, RecordLayout
from image_shards.formats.example_proto import encode_integers_feature
from image_shards.formats.targets.base import LabelRows, TargetCodec
from image_shards.formats.tfds_features import create_class_label_feature, create_vector_feature


class _ClassificationCodec(TargetCodec):
    def summarize_annotations(self, annotations: list[Any]) -> dict[str, Any]:
        counts = Counter(annotations)
        class_counts: Counter[Any] = Counter()
        for names, count in zip(self.compute_strata(list(counts)), counts.values(), strict=True):
            class_counts.update(dict.fromkeys(names, count))
        return {name: class_counts[name] for name in self.classes} if class_counts else {}

    def _decode_integers(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        values = self._stack_rows(rows, UNKNOWN_LABEL + layout.label_base, "int64")
        return np.array((values - layout.label_base).clip(UNKNOWN_LABEL, 2**31 - 1), self.dtype)


class SingleLabelCodec(_ClassificationCodec):
    """An annotation is a class name, and a label is its index."""

    @property
    def label_width(self) -> int:
        return 1

    def get_shape(self, spec: ImageSpec) -> tuple[int, ...]:
        return ()

    def plan_targets(self, annotations: list[Any]) -> list[Any]:
        indices = {name: index for index, name in enumerate(self.classes)} | {None: UNKNOWN_LABEL}
        return list(map(indices.__getitem__, annotations))

    def encode_target(self, target: Any, is_raw: bool) -> bytes:
        return encode_integers_feature(self.feature_key, (target,))

    def create_tfds_feature(self, spec: ImageSpec, is_raw: bool) -> dict[str, Any]:
        return create_class_label_feature(len(self.classes))

    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        labels = self._decode_integers(rows, layout)[:, 0]
        if (largest := labels.max(initial=UNKNOWN_LABEL)) >= len(self.classes):
            raise ValueError(
                f"it has label {largest} for {len(self.classes)} classes (check --label_base)"
            )
        return labels

    def format_label(self, label: np.ndarray) -> str:
        return self.classes[int(label)] if label >= 0 else ""

    def compute_strata(self, annotations: list[Any]) -> list[tuple[str, ...]]:
        strata = {name: (name,) for name in self.classes} | {None: ()}
        return list(map(strata.__getitem__, annotations))


class MultiLabelCodec(_ClassificationCodec):
    """An annotation is a frozenset of class names, and a label has a 0 or 1 for each class."""

    def plan_targets(self, annotations: list[Any]) -> list[Any]:
        indices = {name: index for index, name in enumerate(self.classes)}
        targets = {
            names: UNKNOWN_LABEL if names is None else tuple(sorted(indices[n] for n in names))
            for names in set(annotations)
        }
        return list(map(targets.__getitem__, annotations))

    def encode_target(self, target: Any, is_raw: bool) -> bytes:
        if target == UNKNOWN_LABEL:
            return encode_integers_feature(self.feature_key, (UNKNOWN_LABEL,) * self.label_width)
        multi_hot = [0] * self.label_width
        for index in target:
            multi_hot[index] = 1
        return encode_integers_feature(self.feature_key, tuple(multi_hot))

    def create_tfds_feature(self, spec: ImageSpec, is_raw: bool) -> dict[str, Any]:
        return create_vector_feature(self.label_width, self.stored_dtype)

    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        return self._decode_integers(rows, layout)

    def format_label(self, label: np.ndarray) -> str:
        return ", ".join(self.classes[index] for index in np.flatnonzero(label > 0))

    def compute_strata(self, annotations: list[Any]) -> list[frozenset[str]]:
        return [names or frozenset() for names in annotations]
