"""Creates the engine for a device configuration, and imports Keras on its backend."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from image_shards.errors import UserError
from image_shards.utils.console import logger
from image_shards.utils.validation import normalize_options, validate_options
from pipeline.config.options import DeviceOptions
from pipeline.devices.selection import (
    INSTALL_FOR_GPU,
    MAX_SIMULATED_DEVICES,
    DeviceConfig,
    fall_back_to_cpu,
    has_tensorflow,
    select_devices,
)
from pipeline.engines.base import Engine, T
from pipeline.engines.jax_startup import initialize_jax, query_tpu_size
from pipeline.engines.tensorflow_startup import (
    import_tensorflow,
    initialize_tensorflow,
    suppress_native_logs,
)
from pipeline.utils.import_optimization import optimize_imports

__all__ = ["create_strategy", "import_keras", "import_tensorflow", "start_engine"]


def start_engine(config: DeviceConfig) -> tuple[Engine, DeviceConfig]:
    """Initializes `config`'s framework and devices. Keras may be imported after this.

    Returns:
        The engine, and `config` with the actual device and host counts. If the framework cannot
        use the GPU, both are for the CPU.

    Raises:
        UserError: The TPU or the cluster cannot be initialized.
        TransientError: A TPU pod does not accept connections.
    """
    engine: Engine
    if config.backend == "jax":
        devices, config = _initialize_backend(config, initialize_jax)
        if config.accelerator.is_estimated:
            config = replace(config, accelerator=query_tpu_size(config.accelerator))
        import_keras()
        from pipeline.engines.jax_engine import JaxEngine

        engine = JaxEngine(devices)
    else:
        strategy, config = _initialize_backend(config, initialize_tensorflow)
        from pipeline.engines.tensorflow_engine import TensorFlowEngine

        engine = TensorFlowEngine(strategy, config.device_kind.upper(), config.simulated)
    device_count = engine.replica_count // engine.host_count
    return engine, replace(config, device_count=device_count, host_count=engine.host_count)


def create_strategy(
    tpu: str = "auto", *, simulate: str | None = None, max_devices: int | None = None
) -> Any:
    """Returns a `tf.distribute.Strategy` for this machine's TPU, else its GPUs, else its CPU.

    Call it before importing TensorFlow or Keras. It selects Keras's TensorFlow backend.

    Args:
        tpu: auto, local, none, a Cloud TPU's name or grpc://HOST:PORT, as for `--tpu`.
        simulate: A TPU type, such as v3-8, to simulate on CPU replicas.
        max_devices: The maximum number of devices to use on each host.

    Raises:
        UserError: An argument is invalid, TensorFlow is not installed or cannot use the TPU, or
            Keras is already imported on another backend.
    """
    options: DeviceOptions = normalize_options(
        {"tpu": tpu, "backend": "tensorflow", "simulate": simulate, "max_devices": max_devices}
    )
    validate_options(options, DeviceOptions, {})
    if not has_tensorflow():
        raise UserError(
            "create_strategy needs TensorFlow, which is not installed. On JAX, use "
            "keras.distribution.DataParallel."
        )
    strategy, config = _initialize_backend(select_devices(options), initialize_tensorflow)
    logger.info(config.describe())
    return strategy


def _initialize_backend(
    config: DeviceConfig, initialize: Callable[[DeviceConfig], T | None]
) -> tuple[T, DeviceConfig]:
    """Returns `initialize`'s result and its argument, which is for the CPU if the GPU fails."""
    if config.simulated and config.device_count > MAX_SIMULATED_DEVICES:
        raise UserError(
            f"--simulate runs at most {MAX_SIMULATED_DEVICES} devices, and "
            f"{config.accelerator.name} has {config.device_count}. Add --dry_run to see its plan."
        )
    os.environ["KERAS_BACKEND"] = config.backend
    suppress_native_logs()
    if (result := initialize(config)) is not None:
        return result, config
    remedy = INSTALL_FOR_GPU[config.backend]
    logger.warning(f"{config.backend} cannot use the GPU, so the CPU is used. Run: {remedy}")
    return _initialize_backend(fall_back_to_cpu(config), initialize)


def import_keras() -> None:
    """Imports Keras on the backend that KERAS_BACKEND names, or else on an installed one."""
    if "keras" in sys.modules:
        return
    if not has_tensorflow():
        os.environ.setdefault("KERAS_BACKEND", "jax")  # Keras defaults to TensorFlow.
    if os.environ.get("KERAS_BACKEND", "tensorflow") == "tensorflow":
        import_tensorflow()
    with optimize_imports(os.environ.get("KERAS_BACKEND", "jax")):
        importlib.import_module("keras")
