"""Imports TensorFlow, configures its devices, and creates a `tf.distribute` strategy."""

import importlib.util
import logging
import os
import platform
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from image_shards.errors import TransientError, UserError
from image_shards.utils.console import logger
from pipeline.devices.selection import INSTALL_FOR_TPU, DeviceConfig
from pipeline.engines.errors import (
    create_cluster_error,
    create_device_count_error,
    create_tpu_error,
)
from pipeline.utils.import_optimization import optimize_imports

DEFAULT_TPU_PORT = 8470
CONNECT_TIMEOUT_SECONDS = 10


def initialize_tensorflow(config: DeviceConfig) -> Any | None:
    """Returns a `tf.distribute.Strategy` for `config`, or None if TensorFlow cannot use the GPU.

    Raises:
        UserError: The TPU or the cluster cannot be initialized.
        TransientError: A TPU pod does not accept connections.
    """
    if config.device_kind == "tpu":
        _prepare_tpu_environment(config.address)
        return _create_tpu_strategy(config)
    tf, device_type = import_tensorflow(), config.device_kind.upper()
    if not tf.config.list_physical_devices(device_type):
        return None
    _configure_devices(tf, device_type, config.device_count)
    if config.on_cpu:
        # This pass orders sums nondeterministically, so a resumed run would not be exact.
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    if config.host_count > 1:
        return _create_multi_worker_strategy()
    devices = tf.config.list_logical_devices(device_type)[: config.device_count]
    if config.on_cpu and len(devices) < config.device_count:
        raise create_device_count_error(config, len(devices))
    if config.on_cpu and len(devices) == 1:
        return tf.distribute.get_strategy()
    # The default, collective ops, stays aborted after one error, and no retry could succeed.
    uses_nccl = device_type == "GPU" and len(devices) > 1
    reduction = tf.distribute.NcclAllReduce if uses_nccl else tf.distribute.ReductionToOneDevice
    return tf.distribute.MirroredStrategy([device.name for device in devices], reduction())


def _configure_devices(tf: Any, device_type: str, device_count: int) -> None:
    try:
        gpus = tf.config.list_physical_devices("GPU")[:device_count] if device_type == "GPU" else []
        tf.config.set_visible_devices(gpus, "GPU")
        if device_type == "CPU" and device_count > 1:
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * device_count,
            )
    except RuntimeError:
        pass  # TensorFlow is already initialized in this process, and keeps its devices.


@cache  # A process can join its cluster only once.
def _create_multi_worker_strategy() -> Any:
    try:
        return import_tensorflow().distribute.MultiWorkerMirroredStrategy()
    except (ValueError, RuntimeError) as error:
        raise create_cluster_error(error, "TF_CONFIG") from error


def _prepare_tpu_environment(pod_address: str | None) -> None:
    """Sets the variables that TensorFlow reads when it is imported."""
    if pod_address:
        if pod_address.startswith("grpc://"):
            for host_address in pod_address.split(","):
                _check_reachable(host_address)
        os.environ.setdefault("TPU_LOAD_LIBRARY", "0")
        return
    libtpu = importlib.util.find_spec("libtpu")
    if libtpu is None or libtpu.origin is None:
        raise UserError(f"libtpu is not installed. Run: {INSTALL_FOR_TPU['tensorflow']}")
    if "tensorflow" in sys.modules and "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" not in os.environ:
        logger.warning(
            "TensorFlow loads libtpu only at import, and is already imported. If the TPU does not "
            "start, restart Python and call Shardline before importing TensorFlow."
        )
    library_path = str(Path(libtpu.origin).with_name("libtpu.so"))
    for name, value in {
        "TPU_NAME": "local",
        "PJRT_DEVICE": "TPU",
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": library_path,
        "TPU_LIBRARY_PATH": library_path,  # TensorFlow otherwise opens the system's libtpu too.
        "TF_XLA_FLAGS": "--tf_mlir_enable_mlir_bridge=true",
    }.items():
        os.environ.setdefault(name, value)


def _check_reachable(address: str) -> None:
    """TensorFlow connects to a pod with no timeout."""
    try:
        url = urlsplit(f"//{address.removeprefix('grpc://')}")
        endpoint = (url.hostname, url.port or DEFAULT_TPU_PORT)
        socket.create_connection(endpoint, CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise TransientError(
            f"Cannot connect to the TPU at {address} ({error}). Check --tpu, and that the TPU is "
            "running."
        ) from None


def _create_tpu_strategy(config: DeviceConfig) -> Any:
    tf = import_tensorflow()
    try:
        # "local" is the only name that is not looked up on the metadata server.
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(config.address or "local")
        if config.address:
            tf.config.experimental_connect_to_cluster(resolver)
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise create_tpu_error(config, error) from error
    assignment = None
    if config.device_count < config.accelerator.device_count:
        assignment = tf.tpu.experimental.DeviceAssignment.build(
            topology, num_replicas=config.device_count
        )
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)


def import_tensorflow() -> Any:
    """Returns the `tensorflow` module, imported with oneDNN on and its start-up logs off."""
    if "tensorflow" not in sys.modules:
        suppress_native_logs()
        if platform.machine() == "x86_64":
            # TensorFlow leaves oneDNN off without AVX-512, where it still doubles training speed.
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        backend = os.environ.get("KERAS_BACKEND", "jax")  # If unset, keras.json may name JAX.
        with _hide_stderr_unless_failed(), optimize_imports("tensorflow", backend):
            importlib.import_module("tensorflow")
        logging.getLogger("tensorflow").setLevel(logging.ERROR)
    return sys.modules["tensorflow"]


def suppress_native_logs() -> None:
    """Turns off the C++ logs of TensorFlow and XLA, unless TF_CPP_MIN_LOG_LEVEL is 0."""
    # Level 1 is not a request for logs: TensorFlow sets it, and child processes inherit it.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


@contextmanager
def _hide_stderr_unless_failed() -> Iterator[None]:
    """TensorFlow's C++ writes notices before it reads its own log level.

    A failure may abort this process, so a child process prints the captured output. It does so
    unless it reads a line, which is sent only on success.
    """
    log_descriptor, log_path = tempfile.mkstemp(prefix="shardline-import-")
    script = 'read line || command -p cat "$0" >&2; command -p rm -f "$0"'
    watcher = subprocess.Popen(["/bin/sh", "-c", script, log_path], stdin=subprocess.PIPE)
    original_descriptor, status = os.dup(2), b""
    os.dup2(log_descriptor, 2)
    try:
        yield
        status = b"imported\n"
    finally:
        os.dup2(original_descriptor, 2)
        os.close(original_descriptor)
        os.close(log_descriptor)
        watcher.communicate(status)
