"""Imports JAX, joins its cluster, and configures its devices and compilation cache."""

import os
import re
import time
from dataclasses import replace
from typing import Any

from image_shards import storage
from image_shards.utils.console import logger
from pipeline.devices.detection import Accelerator
from pipeline.devices.selection import DeviceConfig
from pipeline.engines.errors import (
    create_cluster_error,
    create_device_count_error,
    create_tpu_error,
)
from pipeline.utils.import_optimization import optimize_imports

COMPILATION_CACHE_BYTES = 2 * 2**30
BUSY_TIMEOUT_SECONDS = 60
BUSY_POLL_SECONDS = 5


def initialize_jax(config: DeviceConfig) -> list[Any] | None:
    """Returns the `jax.Device`s to use, ordered by host, or None if JAX cannot use the GPU.

    Raises:
        UserError: The TPU or the cluster cannot be initialized.
    """
    with optimize_imports("jax"):
        import jax

    if config.on_cpu:
        _configure_cpu_devices(jax, config.device_count)
    if config.host_count > 1 and not jax.distributed.is_initialized():
        _join_cluster(jax)
    try:
        devices = _wait_for_devices(jax, config.device_kind)
    except RuntimeError as error:
        if config.device_kind == "gpu":
            return None
        raise create_tpu_error(config, error) from error
    # An estimated count must not limit the devices, as --max_devices does.
    is_unlimited = config.accelerator.is_estimated and (
        config.device_count == config.accelerator.device_count
    )
    limit = None if is_unlimited else config.device_count
    devices_by_host = [
        [device for device in devices if device.process_index == host_index][:limit]
        for host_index in range(jax.process_count())
    ]
    if config.on_cpu and len(devices_by_host[0]) < config.device_count:
        raise create_device_count_error(config, len(devices_by_host[0]))
    _enable_compilation_cache(jax)
    return [device for host_devices in devices_by_host for device in host_devices]


def query_tpu_size(accelerator: Accelerator) -> Accelerator:
    """Returns `accelerator` with the device count and memory that the running JAX reports."""
    import jax

    devices = jax.local_devices(backend="tpu")
    memory_bytes = (devices[0].memory_stats() or {}).get("bytes_limit", accelerator.memory_bytes)
    return replace(accelerator, device_count=len(devices), memory_bytes=memory_bytes)


def _wait_for_devices(jax: Any, device_kind: str) -> list[Any]:
    """A TPU stays busy for up to 30 s after the process that held it is killed."""
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            return list(jax.devices(device_kind))
        except RuntimeError as error:
            is_busy = device_kind == "tpu" and re.search("busy|already in use", str(error))
            if not is_busy or time.monotonic() >= deadline:
                raise
        logger.info(f"The TPU is busy. Retrying for {deadline - time.monotonic():.0f} s.")
        time.sleep(BUSY_POLL_SECONDS)
        from jax.extend.backend import clear_backends

        clear_backends()  # JAX otherwise keeps the backends that did start, and tries no other.


def _configure_cpu_devices(jax: Any, device_count: int) -> None:
    if jax.__version__.startswith("0.11."):
        # This release's YNNPACK fusions give wrong results in bfloat16, which --simulate uses.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_experimental_ynn_fusion_type= {flags}"
    try:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", device_count)
    except RuntimeError:
        pass  # JAX is already initialized in this process, and keeps its devices.


def _join_cluster(jax: Any) -> None:
    """JAX reads JAX_COORDINATOR_ADDRESS itself, and on a TPU pod detects all three values."""
    count, index = os.environ.get("JAX_NUM_PROCESSES"), os.environ.get("JAX_PROCESS_ID")
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None, process_id=int(index) if index else None
        )
    except (ValueError, RuntimeError) as error:
        variable_names = "JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID"
        raise create_cluster_error(error, variable_names) from error


def _enable_compilation_cache(jax: Any) -> None:
    """Lets folds, resumed runs and predictions reuse programs. A user's own cache is kept."""
    directory = storage.get_cache_directory() / "jax"
    if not jax.config.jax_compilation_cache_dir and storage.is_writable(directory):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_compilation_cache_max_size", COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
