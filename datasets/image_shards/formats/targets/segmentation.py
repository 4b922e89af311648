"""Targets that are a class index for each pixel."""

from typing import Any

import numpy as np

from image_shards.dataset import UNKNOWN_LABEL, ImageSpec, RecordLayout
from image_shards.formats.example_proto import encode_bytes_feature
from image_shards.formats.targets.base import LabelRows, TargetCodec
from image_shards.formats.tfds_features import create_pixels_feature
from image_shards.storage.byte_ranges import ByteRange


class SegmentationCodec(TargetCodec):
    """An annotation is a mask file or run lengths, and a label is a (height, width) mask."""

    feature_key = "mask"
    is_mask = True
    dtype = "uint8"

    @property
    def label_width(self) -> int:
        return 0

    def get_shape(self, spec: ImageSpec) -> tuple[int, ...]:
        return spec.height, spec.width

    def reindex_annotations(self, annotations: list[Any], class_indices: list[int]) -> list[Any]:
        """Converts run lengths. The values of a mask file are mapped by its `MaskCoding`."""
        return [
            mask if isinstance(mask, ByteRange) else tuple((class_indices[i], r) for i, r in mask)
            for mask in annotations
        ]

    def plan_targets(self, annotations: list[Any]) -> list[Any]:
        return annotations

    def encode_target(self, target: Any, is_raw: bool) -> bytes:
        from image_shards.imaging.encode import encode_png  # Opening a dataset needs no OpenCV.

        data = target.tobytes() if is_raw else encode_png(target)
        return encode_bytes_feature(self.feature_key, data)

    def create_tfds_feature(self, spec: ImageSpec, is_raw: bool) -> dict[str, Any]:
        return create_pixels_feature(spec.height, spec.width, 1, is_raw)

    def decode_labels(self, rows: LabelRows, layout: RecordLayout) -> np.ndarray:
        """Returns one placeholder for each record. `readers.decoding` decodes the masks."""
        return np.full(len(rows), UNKNOWN_LABEL, np.int32)

    def format_label(self, label: np.ndarray) -> str:
        return ""

    def compute_strata(self, annotations: list[Any]) -> list[tuple[()]]:
        return [()] * len(annotations)

    def summarize_annotations(self, annotations: list[Any]) -> dict[str, Any]:
        return {}
