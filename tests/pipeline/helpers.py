"""Small models, datasets and processes for the pipeline's tests."""

import csv
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from image_shards.dataset import Dataset, ImageSpec, RecordLayout, Shard, Split
from pipeline.config.settings import Settings
from pipeline.devices.selection import select_devices
from pipeline.engines.factory import start_engine
from pipeline.tasks.registry import TASKS
from tools.make_tfrecords import make_tfrecords

ROOT = Path(__file__).parents[2]
BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")
CLASSES = ("blue", "green", "red")
LINEAR_MODEL = "tests.pipeline.helpers:build_linear_model"
DROPOUT_MODEL = "tests.pipeline.helpers:build_dropout_model"
RAW_LAYOUT = RecordLayout("image", "raw", "id", label_keys=("label",))


def create_settings(**overrides):
    """50 steps of SGD at batch 64, without augmentation."""
    options = {
        "model": LINEAR_MODEL,
        "pretrained": "none",
        "metric": "loss",
        "patience": 0,
        "seed": 0,
    }
    options |= {"epochs": 1, "steps": 50, "steps_per_epoch": 50, "batch_size": 64}
    options |= {"optimizer": "sgd", "learning_rate": 0.01, "schedule": "cosine", "warmup": 0.1}
    options |= {"weight_decay": 0.01, "label_smoothing": 0.1, "weight_averaging": 0.0}
    options |= {"balance_classes": False, "augment": "none", "test_augment": "none"}
    return Settings.from_options(options | overrides)


def create_task(name="single_label", class_count=3):
    return TASKS[name](tuple(map(str, range(class_count))))


def install_step_hook(monkeypatch):
    """Returns a setter for a function of the `TrainState` that runs before each device call."""
    from pipeline.training import trainer
    from pipeline.training.callbacks.base import Callback

    hooks, create_callbacks = [], trainer.create_callbacks

    class StepHook(Callback):
        def wrap_steps(self, state):
            if hooks:
                hooks[-1](state)
            return super().wrap_steps(state)

    monkeypatch.setattr(trainer, "create_callbacks", lambda *a: [*create_callbacks(*a), StepHook()])
    return hooks.append


def build_linear_model(shape, class_count):
    import keras

    pixels = keras.Input(shape, dtype="uint8")
    flat = keras.layers.Flatten()(keras.layers.Rescaling(1 / 128, -1)(pixels))
    return keras.Model(pixels, keras.layers.Dense(class_count)(flat))


def build_dropout_model(shape, class_count):
    """Has BatchNorm statistics and a dropout seed, which resuming must restore."""
    import keras
    from keras import layers

    pixels = keras.Input(shape, dtype="uint8")
    x = layers.Conv2D(8, 3, activation="relu")(layers.Rescaling(1 / 255)(pixels))
    x = layers.Dropout(0.2)(layers.BatchNormalization()(x))
    return keras.Model(pixels, layers.Dense(class_count)(layers.GlobalAveragePooling2D()(x)))


def build_wide_model(shape, class_count):
    import keras

    pixels = keras.Input(shape, dtype="uint8")
    x = keras.layers.Conv2D(64, 1)(keras.layers.Rescaling(1 / 255)(pixels))
    x = keras.layers.GlobalMaxPooling2D()(keras.layers.Conv2D(64, 3, padding="same")(x))
    return keras.Model(pixels, keras.layers.Dense(class_count)(x))


def build_per_pixel_model(shape, class_count):
    import keras

    pixels = keras.Input(shape, dtype="uint8")
    scaled = keras.layers.Rescaling(1 / 32, -4)(pixels)
    return keras.Model(pixels, keras.layers.Conv2D(class_count, 1)(scaled))


def create_engine(replica_count=1):
    options = {"simulate": "v3-8", "max_devices": replica_count}
    return start_engine(select_devices(options))[0]


def create_labeled_images(labels, shape, rng):
    """Noise in which the channel of the label's color is brighter. Labels may be masks."""
    labels = labels[..., None, None] if labels.ndim < 2 else labels
    offsets = (labels[..., None] == [2, 1, 0]) * 170
    return (rng.integers(0, 80, (*labels.shape[:-2], *shape, 3)) + offsets).astype(np.uint8)


def write_class_directories(directory, classes=CLASSES, shape=(12, 12), seed=0, **counts):
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        for index in range(count):
            label = index % len(classes)
            path = directory / split / classes[label] / f"{split}{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(create_labeled_images(np.array(label), shape, rng)).save(path)
    return directory


def create_shards(directory, options=None, **layout):
    source = write_class_directories(directory / "source", **layout)
    make_tfrecords(source=str(source), output=str(directory / "shards"), **options or {})
    return str(directory / "shards")


def write_shard(path, features, layout=RAW_LAYOUT):
    """`features` holds a dictionary of bytes or integers for each record."""
    import tensorflow as tf

    def create_feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=np.ravel(value).tolist()))

    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in features:
            example_features = tf.train.Features(
                feature={k: create_feature(v) for k, v in record.items()}
            )
            writer.write(tf.train.Example(features=example_features).SerializeToString())
    return Shard(str(path), len(features), path.stat().st_size, layout)


def create_array_dataset(directory, images, labels, class_count, task="single_label", shards=1):
    """Every split holds these examples, whose ids are their indices."""
    layout = RAW_LAYOUT
    if task == "segmentation":
        layout = RecordLayout("image", "raw", "id", mask_key="label", mask_encoding="raw")
        labels = [mask.tobytes() for mask in labels]
    directory.mkdir(parents=True, exist_ok=True)
    stored_shards = tuple(
        write_shard(
            directory / f"{shard}.tfrec",
            [{"image": images[i].tobytes(), "label": labels[i], "id": b"%d" % i} for i in indices],
            layout,
        )
        for shard, indices in enumerate(np.array_split(np.arange(len(images)), shards))
    )
    splits = dict.fromkeys(("train", "test"), Split(stored_shards, is_labeled=True))
    names = tuple(map(str, range(class_count)))
    return Dataset(task, names, ImageSpec(*images.shape[1:], "crop"), splits, "fingerprint")


def read_weights(run):
    arrays = {}
    with h5py.File(Path(run) / "model.weights.h5") as file:
        file.visititems(
            lambda name, item: arrays.update({name: item[()]}) if hasattr(item, "shape") else None
        )
    assert arrays
    return arrays


def read_history(run):
    with (Path(run) / "history.csv").open() as file:
        return list(csv.DictReader(file))


def write_external_records(directory, file_count):
    """60 records without ids. The images determine `diagnosis` and are unrelated to `target`."""
    directory.mkdir()
    rng, records = np.random.default_rng(0), []
    for index in range(60):
        pixels = create_labeled_images(np.array(index % 3), (8, 8), rng)
        Image.fromarray(pixels).save(png := BytesIO(), "PNG")
        records.append({"image": png.getvalue(), "target": index // 20, "diagnosis": index % 3})
    for index in range(file_count):
        name = f"train0{index}-{60 // file_count}.tfrec"
        write_shard(directory / name, records[index::file_count])
    return directory


def start_python(*arguments, env=None, stdin=None):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    output, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    return output


def run_on_two_hosts(*arguments):
    """Runs the same command as two hosts of one cluster on loopback."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        addresses = [f"localhost:{s.getsockname()[1]}" for s in sockets]
    processes = [
        start_python(
            *arguments,
            env={
                "TF_CONFIG": json.dumps(
                    {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": host}}
                ),
                "JAX_COORDINATOR_ADDRESS": addresses[0],
                "JAX_NUM_PROCESSES": "2",
                "JAX_PROCESS_ID": str(host),
            },
        )
        for host in range(2)
    ]
    try:
        # Read concurrently: a host that blocks on a full pipe would deadlock the other.
        return list(ThreadPoolExecutor(2).map(wait_for_output, processes))
    finally:
        for process in processes:
            process.kill()
