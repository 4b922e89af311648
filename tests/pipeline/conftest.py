"""Gives this process eight CPU devices, which must happen before a framework starts."""

import gc
import os

import pytest

from pipeline.engines.factory import import_tensorflow
from tests.pipeline import helpers

# The tests compile much and run little, so XLA's optimization costs more than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# XLA uses a thread for each device and partitions reductions by thread. Subprocesses have one
# device, and must have the same rounding errors as this process.
os.environ["PJRT_NPROC"] = "8"
tf = import_tensorflow()
if os.environ.get("KERAS_BACKEND") == "jax":
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    jax.devices()  # Initializes the backend before a test can set another device count.
else:
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
    )
gc.freeze()  # Excludes the frameworks' objects from every full garbage collection.


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Three classes of small images: 150 to train on, 30 to validate and 21 to test."""
    return helpers.create_shards(
        tmp_path_factory.mktemp("shards"), train=150, validation=30, test=21
    )


@pytest.fixture(scope="session")
def finished_run(shards, tmp_path_factory):
    """20 steps of quicknet_tiny on `shards`. Tests must not modify it."""
    from pipeline.train import train

    directory = tmp_path_factory.mktemp("finished_run")
    train(shards, directory, model="quicknet_tiny", epochs=4, batch_size=32, metric="loss")
    return directory
