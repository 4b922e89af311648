"""python -m benchmarks.classic_fit --data=FASHION_MNIST_SHARDS"""

import time
from typing import Annotated

from benchmarks.autotuning import disable_autotuning
from benchmarks.input_peers import load_tfds_batches, open_tfds_builder
from pipeline.utils.cli import run_command


def benchmark_classic_fit(
    data: Annotated[str, "Fashion-MNIST's shards."],
    epochs: Annotated[int, "Epochs of 100 steps of 1,024 images."] = 5,
) -> dict[str, float]:
    """Trains the `fashion_mnist_classic` recipe with Keras `fit`, as the TPU tutorials do."""
    import keras

    from image_models.build import build_model

    keras.utils.set_random_seed(0)
    model = build_model("cnn", (28, 28, 1), 10)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss, metrics=["accuracy"])
    batches = disable_autotuning(load_tfds_batches(data, 1024, cache=True))
    start = time.perf_counter()
    model.fit(batches, epochs=epochs, steps_per_epoch=100, verbose=2)
    seconds = time.perf_counter() - start
    test_dataset = open_tfds_builder(data).as_dataset(split="test", batch_size=500)
    test_pairs = test_dataset.map(lambda example: (example["image"], example["label"]))
    _, accuracy = model.evaluate(test_pairs, verbose=0)
    return {"training_seconds": round(seconds, 1), "test_accuracy": round(accuracy, 4)}


if __name__ == "__main__":
    run_command(benchmark_classic_fit)
