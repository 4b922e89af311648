"""Shows training examples before and after the run's augmentation."""

from itertools import islice

import numpy as np

from image_shards.imaging.overlay import overlay_mask
from pipeline.data.loader import Loader
from pipeline.engines.base import MIN_REPLICA_BATCH_SIZE
from pipeline.inference.batched import BatchPredictor
from pipeline.reporting.html import render_note, render_section
from pipeline.reporting.sections import render_example
from pipeline.training.step.train_step import TrainStep
from pipeline.types import Batch

EXAMPLE_COUNT = 8


def render_augmented_batch(train_step: TrainStep, loader: Loader) -> str:
    """Empty if the run has no augmentation. All hosts must call this together."""
    engine, settings = train_step.engine, train_step.settings
    if settings.augment == "none" and not settings.crop_size:
        return ""

    def augment_batch(batch: Batch) -> Batch:
        examples = train_step.augment_first_batch(batch)
        return {"augmented_image": examples.images, "augmented_label": examples.labels}

    local_replica_count = engine.replica_count // engine.host_count
    replica_batch_size = max(MIN_REPLICA_BATCH_SIZE, -(-EXAMPLE_COUNT // local_replica_count))
    batch_size = local_replica_count * replica_batch_size
    predictor = BatchPredictor(engine, augment_batch, train_step.variables, batch_size)
    batches = loader.iterate_in_order(batch_size, ("image", "label", "id"), repeat=True)
    (batch,) = predictor.iterate_outputs(islice(batches, 1))

    def get_pixels(prefix: str, index: int) -> np.ndarray:
        image, label = batch[f"{prefix}image"][index], batch[f"{prefix}label"][index]
        return overlay_mask(image, label) if train_step.task.is_per_pixel else image

    figures = [
        render_example(
            [get_pixels("", index), get_pixels("augmented_", index)],
            loader.codec.format_label(batch["label"][index]),
        )
        for index in range(EXAMPLE_COUNT)
    ]
    note = f"Above as stored, below as the model sees them with --augment={settings.augment}."
    return render_section("A training batch", figures) + render_note(note)
