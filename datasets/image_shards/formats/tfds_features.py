"""The entries of TFDS's `features.json`, created without importing TFDS."""

from typing import Any

Feature = dict[str, Any]


def create_features_dict(features: dict[str, Feature]) -> Feature:
    return _create_feature("features_dict.FeaturesDict", featuresDict={"features": features})


def create_text_feature() -> Feature:
    return _create_feature("text_feature.Text", text={})


def create_class_label_feature(class_count: int) -> Feature:
    return _create_feature("class_label_feature.ClassLabel", classLabel={"numClasses": class_count})


def create_vector_feature(length: int, dtype: str) -> Feature:
    tensor = {"shape": {"dimensions": [length]}, "dtype": dtype}
    return _create_feature("tensor_feature.Tensor", tensor=tensor)


def create_pixels_feature(height: int, width: int, channels: int, is_raw: bool) -> Feature:
    """Describes uint8 pixels that are stored as raw bytes, or as a JPEG or PNG file."""
    tensor = {"shape": {"dimensions": [height, width, channels]}, "dtype": "uint8"}
    if is_raw:
        return _create_feature("tensor_feature.Tensor", tensor=tensor | {"encoding": "bytes"})
    return _create_feature("image_feature.Image", image=tensor)


def _create_feature(class_path: str, **fields: Any) -> Feature:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{class_path}", **fields}
