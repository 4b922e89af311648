"""The target codec of each task. To add a task, subclass `TargetCodec` and register it here."""

from image_shards.dataset import Dataset, TaskName
from image_shards.formats.targets.base import TargetCodec
from image_shards.formats.targets.classification import MultiLabelCodec, SingleLabelCodec
from image_shards.formats.targets.segmentation import SegmentationCodec
from image_shards.formats.targets.vectors import RegressionCodec, SoftLabelCodec

__all__ = ["TARGET_CODECS", "TargetCodec", "create_target_codec", "get_target_codec"]

TARGET_CODECS: dict[TaskName, type[TargetCodec]] = {
    "single_label": SingleLabelCodec,
    "multi_label": MultiLabelCodec,
    "segmentation": SegmentationCodec,
    "regression": RegressionCodec,
}


def create_target_codec(
    task: TaskName, classes: tuple[str, ...], has_soft_labels: bool = False
) -> TargetCodec:
    """Returns the codec of `task`, or the codec of its class probabilities if `has_soft_labels`."""
    codec = TARGET_CODECS[task](classes)
    return SoftLabelCodec(classes, codec) if has_soft_labels else codec


def get_target_codec(dataset: Dataset, split_name: str) -> TargetCodec:
    """Returns the codec that decodes every shard of one split to the same shape and dtype."""
    has_soft_labels = dataset.splits[split_name].has_soft_labels
    return create_target_codec(dataset.task, dataset.classes, has_soft_labels)
