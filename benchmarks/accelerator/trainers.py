"""Functions that train for a number of steps: Shardline's, and Keras's `fit`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import keras
from keras import layers

from image_models.build import set_precision
from image_shards.dataset import Dataset
from pipeline.data.loader import TRAINING_FIELDS, Loader
from pipeline.engines.base import Engine
from pipeline.planning.plan import TrainingPlan
from pipeline.runs.model_io import create_model
from pipeline.tasks.registry import create_task
from pipeline.training.step.train_step import TrainStep
from pipeline.types import TrainingInput

RunSteps = Callable[[int], Any]


def build_model(engine: Engine, plan: TrainingPlan, dataset: Dataset) -> keras.Model:
    with engine.scope():
        model = create_model(plan.settings, plan.image, create_task(dataset))
    set_precision(model, plan.precision)
    return model


def create_shardline_trainers(
    engine: Engine,
    plan: TrainingPlan,
    dataset: Dataset,
    model: keras.Model,
    heavy_augment: str | None,
) -> dict[str, RunSteps]:
    """Returns a function for each input path and augmentation. All train `model`."""
    loader, task = Loader(dataset, "train", plan.image), create_task(dataset)
    inputs = {
        "resident": loader.create_training_input(0, 0, 2**62, 2**62, use_windows=False),
        "streamed": TrainingInput(partial(loader.iterate_shuffled, seed=0), loader.example_bytes),
    }
    variants = [(", augmented", plan.settings.augment, [*inputs]), ("", "none", [*inputs])]
    if heavy_augment:
        variants.append((", heavily augmented", heavy_augment, ["resident"]))
    engine.install_kernels(model)
    trainers: dict[str, RunSteps] = {}
    for suffix, augment, input_names in variants:
        with engine.scope():
            settings = replace(plan.settings, augment=augment, steps=10**6, learning_rate=1e-4)
            train_step = TrainStep(engine, model, task, settings, loader.example_count)
        for name in input_names:
            train = engine.create_train_function(
                train_step.apply_batch,
                train_step.variables,
                inputs[name],
                plan.batch.size,
                plan.steps_per_execution,
            )
            trainers[name + suffix] = partial(_run_in_calls, train, plan.steps_per_execution)
    return trainers


def _run_in_calls(train: RunSteps, steps_per_execution: int, step_count: int) -> None:
    for start in range(0, step_count, steps_per_execution):
        train(min(steps_per_execution, step_count - start))


def create_keras_trainer(plan: TrainingPlan, dataset: Dataset, model: keras.Model) -> RunSteps:
    """Runs `fit` with AdamW on batches in host memory, with Keras's own augmentation layers.

    Those layers do not transform a mask with its image, so masks are trained without them.
    """
    loader = Loader(dataset, "train", plan.image)
    batches = [
        (batch["image"], batch["label"])
        for batch in loader.iterate_in_order(plan.batch.size, TRAINING_FIELDS)
        if len(batch["image"]) == plan.batch.size
    ]
    if dataset.task != "segmentation":
        augmentations = [layers.RandomFlip("horizontal"), layers.RandomTranslation(1 / 16, 1 / 16)]
        if "scale" in plan.settings.augment:
            augmentations[1:] = [
                layers.RandomZoom((-0.4, 0.1)),
                layers.RandomBrightness(0.25),
                layers.RandomContrast(0.25),
            ]
        pixels = keras.Input(model.input_shape[1:], dtype="uint8")
        model = keras.Sequential([pixels, layers.Rescaling(1), *augmentations, model])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.AdamW(1e-4), loss, metrics=["accuracy"])
    return lambda step_count: model.fit(
        (batch for batch in cycle(batches)), steps_per_epoch=step_count, shuffle=False, verbose=0
    )
