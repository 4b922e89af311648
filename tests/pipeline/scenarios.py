"""Computations that are independent of the replica and host counts. Runs as a cluster's host."""

import json
import sys
from pathlib import Path

import numpy as np

from pipeline.types import TrainingInput
from tests.pipeline import helpers

SHAPE = (4, 4, 3)
SIZES = (1, 7, 1027, 10_000)
CLASSES = 7


def create_global_batches():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, (50, 64)).astype(np.int32)
    images = helpers.create_labeled_images(labels.ravel(), SHAPE[:2], rng).reshape(50, 64, *SHAPE)
    return {"image": images, "label": labels}


def build_seeded_model(class_count):
    model = helpers.build_linear_model(SHAPE, class_count)
    rng = np.random.default_rng(1)
    model.set_weights([rng.normal(0, 0.2, w.shape).astype(np.float32) for w in model.weights])
    return model


def create_array_input(engine, steps, resident=None):
    """`steps` holds arrays of steps by global batch."""
    from keras import tree

    def get_host_rows(array):
        return np.split(array, engine.host_count, axis=1)[engine.host_index].reshape(
            -1, *array.shape[2:]
        )

    rows = tree.map_structure(get_host_rows, steps)

    def iterate(row_count):
        for start in range(0, len(tree.flatten(rows)[0]), row_count):
            yield tree.map_structure(lambda array, start=start: array[start:][:row_count], rows)

    return TrainingInput(iterate, sum(array[0].nbytes for array in tree.flatten(rows)), resident)


def create_trainer(engine, train_step, steps, resident=None):
    training_input = create_array_input(engine, steps, resident)
    batch_size = train_step.settings.batch_size
    return engine.create_train_function(
        train_step.apply_batch, train_step.variables, training_input, batch_size, 12
    )


def train_weights(engine, micro_batches=1, is_resident=False):
    """Returns the flattened weights after 50 steps, run in calls of 32 and 18."""
    from pipeline.training.step.train_step import TrainStep

    with engine.scope():
        model = build_seeded_model(3)
        train_step = TrainStep(
            engine, model, helpers.create_task(), helpers.create_settings(), 3200, micro_batches
        )
    steps, resident = create_global_batches(), None
    if is_resident:
        resident = {
            name: array.reshape(-1, *array.shape[2:])[::-1] for name, array in steps.items()
        }
        steps = np.arange(50 * 64, dtype=np.int32)[::-1].reshape(50, 64)
    train = create_trainer(engine, train_step, steps, resident)
    example_count = train(32)[0][2] + train(18)[0][2]
    assert (int(train_step.optimizer.iterations.numpy()), example_count) == (50, 50 * 64)
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def create_evaluation_examples(size):
    rng = np.random.default_rng(size)
    return rng.integers(0, 256, (size, *SHAPE), np.uint8), rng.integers(0, CLASSES, size)


def evaluate_examples(engine, directory, size):
    """The metrics, and the logits in the order of the examples."""
    from pipeline.data.loader import Loader
    from pipeline.inference.evaluator import Evaluator

    dataset = helpers.create_array_dataset(
        directory, *create_evaluation_examples(size), CLASSES, shards=1 + size // 5000
    )
    with engine.scope():
        model = build_seeded_model(CLASSES)
    loader = Loader(dataset, "test", dataset.image, engine.host_index, engine.host_count)
    result = Evaluator(
        engine, model, model.weights, helpers.create_task(class_count=CLASSES), loader, 512
    ).evaluate(keep_outputs=True)
    outputs = result.accumulator.get_outputs()
    assert list(map(int, outputs["id"])) == list(range(size))
    return result.accumulator.compute_metrics(), outputs["logits"].tolist()


if __name__ == "__main__":
    from pipeline.train import train

    directory, data = Path(sys.argv[1]), sys.argv[2]
    cluster = helpers.create_engine(2)
    results = {
        "replicas": cluster.replica_count,
        "weights": train_weights(cluster).tolist(),
        "scores": {
            size: evaluate_examples(cluster, directory / f"{cluster.host_index}-{size}", size)
            for size in SIZES
        },
        # Each host has its own output directory, to show which host writes.
        "run": train(
            data,
            str(directory / f"run-{cluster.host_index}"),
            model=helpers.DROPOUT_MODEL,
            steps=50,
            simulate="v3-2",
        ),
    }
    print(json.dumps(results))
