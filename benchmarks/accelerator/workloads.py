"""The models that are timed, and generated shards for them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from image_shards.dataset import Dataset, ImageSpec, RecordLayout, Shard, Split, TaskName
from image_shards.formats.example_proto import (
    encode_bytes_feature,
    encode_integers_feature,
    join_example,
)
from image_shards.formats.tfrecord import frame_record
from pipeline.config.options import SettingOptions

SHARD_COUNT = 4


class Workload(NamedTuple):
    """Training options, and the dimensions of a generated dataset for them."""

    settings: SettingOptions
    image_size: int
    class_count: int
    example_count: int
    timed_steps: int
    task: TaskName = "single_label"
    heavy_augment: str | None = None  # Another value of --augment, timed on resident data.


_PHOTO_OPTIONS: SettingOptions = {"pretrained": "none", "augment": "flip,scale,colour"}
WORKLOADS = {
    "cifar10_94": Workload({"recipe": "cifar10_94", "batch_size": 1024}, 32, 10, 50_000, 192),
    "resnet50": Workload(
        {"model": "resnet50", "batch_size": 256, **_PHOTO_OPTIONS},
        224,
        1000,
        2048,
        32,
        heavy_augment="flip,resized_crop,randaugment,mixup,cutmix",
    ),
    "unet": Workload(
        {"model": "unet", "batch_size": 32, **_PHOTO_OPTIONS}, 512, 11, 256, 32, "segmentation"
    ),
}


def shrink_workload(workload: Workload) -> Workload:
    """Returns the same model with a batch and image size that a CPU trains in seconds."""
    settings = workload.settings | {"batch_size": 8}
    return workload._replace(settings=settings, image_size=32, example_count=32, timed_steps=2)


def write_dataset(workload: Workload, directory: Path) -> Dataset:
    """Writes raw shards of random pixels and labels."""
    generator, image_size = np.random.default_rng(0), workload.image_size
    has_masks = workload.task == "segmentation"
    layout = RecordLayout("image", "raw", None, label_keys=("label",))
    if has_masks:
        layout = RecordLayout("image", "raw", None, mask_key="mask", mask_encoding="raw")

    def create_record() -> bytes:
        labels = generator.integers(
            0, workload.class_count, image_size**2 if has_masks else 1, np.int16
        )
        if has_masks:
            target = encode_bytes_feature("mask", labels.astype(np.uint8).tobytes())
        else:
            target = encode_integers_feature("label", (int(labels[0]),))
        return frame_record(
            join_example(encode_bytes_feature("image", generator.bytes(3 * image_size**2)), target)
        )

    directory.mkdir(parents=True)
    shards, record_count = [], workload.example_count // SHARD_COUNT
    for index in range(SHARD_COUNT):
        path = directory / f"{index}.tfrecord"
        byte_count = path.write_bytes(b"".join(create_record() for _ in range(record_count)))
        shards.append(Shard(str(path), record_count, byte_count, layout))
    classes = tuple(map(str, range(workload.class_count)))
    splits = {"train": Split(tuple(shards), is_labeled=True)}
    return Dataset(
        workload.task, classes, ImageSpec(image_size, image_size, 3, "crop"), splits, "generated"
    )
