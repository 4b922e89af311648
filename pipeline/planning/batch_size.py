"""Chooses the batch size, and its division into replicas and micro-batches."""

import math
from dataclasses import dataclass, replace

from image_models.registry import get_model_spec
from image_shards.dataset import ImageSpec
from pipeline.config.options import SettingOptions
from pipeline.devices.detection import GIB
from pipeline.devices.selection import DeviceConfig

TPU_MULTIPLE = 64
EXAMPLES_PER_GIB = 8  # 512 on a v2-8, 1024 on a v3-8.
CPU_BATCH = 256
CPU_ACTIVATION_BYTES = GIB // 2  # A CPU gains nothing from more, and takes fewer steps.
LOSS_VALUES_PER_LOGIT = 8
UNKNOWN_ACTIVATIONS_PER_PIXEL = 750  # About those of ResNet-50 and of a small transformer.


@dataclass(frozen=True)
class BatchPlan:
    size: int  # Over all replicas.
    replica_count: int
    multiple: int
    is_fixed: bool  # By the user, a recipe or a run that has begun.
    micro_batch_count: int = 1  # Gradients are summed over this many slices of a step.

    def reduce_memory(self) -> "BatchPlan | None":
        """The plan to try after an out-of-memory error; None if one example does not fit."""
        if not self.is_fixed and self.size >= 2 * self.multiple:
            return replace(self, size=self.size // 2 // self.multiple * self.multiple)
        replica_batch_size = self.size // self.replica_count
        counts = (
            n
            for n in range(self.micro_batch_count + 1, replica_batch_size + 1)
            if replica_batch_size % n == 0
        )
        count = next((n for n in counts if n >= 2 * self.micro_batch_count), replica_batch_size)
        return replace(self, micro_batch_count=count) if count > self.micro_batch_count else None


def estimate_activation_count(options: SettingOptions, image: ImageSpec, class_count: int) -> int:
    """Returns the values that a training step stores for one example, without building a model."""
    names = [options["model"], *([options["backbone"]] if "backbone" in options else [])]
    counts = [get_model_spec(name).activations_per_pixel for name in names]
    count_per_pixel = sum(count or UNKNOWN_ACTIVATIONS_PER_PIXEL for count in counts)
    if "backbone" in options:  # The logits, and the loss's intermediate values.
        count_per_pixel += LOSS_VALUES_PER_LOGIT * class_count
    return image.height * image.width * count_per_pixel


def plan_batch(
    devices: DeviceConfig, example_count: int, example_bytes: int, requested_size: int | None
) -> BatchPlan:
    """`example_bytes` estimates the memory that one example takes in a training step."""
    accelerator, replica_count = devices.accelerator, devices.replica_count
    multiple = math.lcm(replica_count, TPU_MULTIPLE) if accelerator.kind == "tpu" else replica_count
    if requested_size:
        return BatchPlan(
            max(1, round(requested_size / multiple)) * multiple,
            replica_count,
            multiple,
            is_fixed=True,
        )
    if accelerator.kind == "cpu":
        replica_batch_size = min(CPU_BATCH, max(4, CPU_ACTIVATION_BYTES / example_bytes))
    else:
        # The margin lets a card sold as 16 GB, which reports 15 GiB, count as 16.
        memory_limit = 1.1 * EXAMPLES_PER_GIB * accelerator.memory_bytes / GIB
        replica_batch_size = min(memory_limit, accelerator.memory_bytes / 2 / example_bytes)
    size = replica_count * 2 ** max(0, int(math.log2(replica_batch_size)))
    while size > example_count / 2 and size > 16:
        size //= 2
    return BatchPlan(max(1, size // multiple) * multiple, replica_count, multiple, is_fixed=False)
