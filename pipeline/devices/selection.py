"""Selects the accelerator and a backend that supports it, before any framework is imported."""

import importlib.util
import json
import os
import sys
from dataclasses import dataclass, replace
from importlib import metadata

from image_shards.errors import UserError
from pipeline.config.options import DeviceOptions
from pipeline.devices.detection import (
    GIB,
    Accelerator,
    create_tpu,
    detect_cpu,
    detect_gpus,
    detect_platform,
    detect_tpu,
    parse_tpu_name,
)

MAX_SIMULATED_DEVICES = 8
CUDA_RELEASES = (12, 13)
INSTALL_KERAS_HUB = "pip install --no-deps -r requirements/no-deps.txt"
INSTALL_FOR_TPU = {
    "jax": "pip install 'jax[tpu]'",
    "tensorflow": "pip uninstall -y tensorflow tensorflow-cpu && "
    f"pip install -r requirements/tpu-vm.txt && {INSTALL_KERAS_HUB} .",
}
INSTALL_FOR_GPU = {
    "jax": "pip install 'jax[cuda12]'",
    "tensorflow": "pip install 'tensorflow[and-cuda]'",
}
TPU_SETUP_HINTS = {
    "colab": "Choose Runtime > Change runtime type > TPU.",
    "kaggle": "Choose Settings > Accelerator > TPU, which needs a verified account.",
    "cloud": "Run this on the TPU VM itself.",
    "other": "Run this on a TPU VM, or simulate one with --simulate=v3-8.",
}


@dataclass(frozen=True)
class DeviceConfig:
    """The devices and the backend that a command uses.

    Attributes:
        accelerator: One host's devices, detected or simulated.
        backend: "tensorflow" or "jax".
        device_count: The number of devices in use on each host.
        host_count: The number of processes that run the same program.
        simulated: Whether CPU devices replace those of `accelerator`.
        address: The name or gRPC address of a TensorFlow pod that this process coordinates.
    """

    accelerator: Accelerator
    backend: str
    device_count: int
    host_count: int = 1
    simulated: bool = False
    address: str | None = None

    @property
    def device_kind(self) -> str:
        """The kind of device that computes: "tpu", "gpu" or "cpu"."""
        return "cpu" if self.simulated else self.accelerator.kind

    @property
    def on_cpu(self) -> bool:
        return self.device_kind == "cpu"

    @property
    def replica_count(self) -> int:
        return self.device_count * self.host_count

    @property
    def precision(self) -> str:
        # XLA's CPU kernels are no faster in bfloat16; oneDNN's are.
        has_fast_kernels = self.accelerator.kind != "cpu" or self.backend == "tensorflow"
        return "bfloat16" if self.accelerator.fast_bfloat16 and has_fast_kernels else "float32"

    def describe(self) -> str:
        devices = (
            f"{self.accelerator.name} ({self.accelerator.memory_bytes / GIB:.0f} GiB a device)"
        )
        simulation = ", simulated on the CPU" if self.simulated else ""
        hosts = f" on {self.host_count} hosts" if self.host_count > 1 else ""
        replicas = f"{self.replica_count} replica{'s' * (self.replica_count > 1)}"
        return f"{devices}{simulation}: {self.backend} engine, {replicas}{hosts}"


def select_devices(options: DeviceOptions) -> DeviceConfig:
    """Resolves `options` against this machine's devices and installed packages.

    Raises:
        UserError: The requested device or backend is absent, or no backend supports the TPU.
    """
    address, simulated = get_pod_address(options), options.get("simulate")
    if simulated:
        accelerator = parse_tpu_name(simulated)
    elif address:
        accelerator = _estimate_pod(address)
    else:
        accelerator = _detect_accelerator(options.get("tpu", "auto"))
    needs_tpu = accelerator.kind == "tpu" and not simulated
    backend = _select_backend(options.get("backend", "auto"), accelerator, needs_tpu, address)
    if (limit := options.get("max_devices", accelerator.device_count)) < 1:
        raise UserError(f"--max_devices must be at least 1, not {limit}.")
    device_count = min(accelerator.device_count, limit)
    host_count = _count_hosts(backend, needs_tpu)
    return DeviceConfig(accelerator, backend, device_count, host_count, bool(simulated), address)


def get_pod_address(options: DeviceOptions) -> str | None:
    """Returns --tpu if it names a TensorFlow pod, whose remote workers then read the data."""
    requested = options.get("tpu", "auto")
    return None if options.get("simulate") or requested in ("auto", "local", "none") else requested


def fall_back_to_cpu(config: DeviceConfig) -> DeviceConfig:
    return replace(config, accelerator=detect_cpu(), device_count=1)


def get_package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _detect_accelerator(requested: str) -> Accelerator:
    tpu = None if requested == "none" else detect_tpu()
    if requested == "local" and not tpu:
        raise UserError(
            "--tpu=local is set, but this machine has no TPU. "
            f"{TPU_SETUP_HINTS[detect_platform()]} There, run: {INSTALL_FOR_TPU['jax']}"
        )
    return tpu or detect_gpus() or detect_cpu()


def _estimate_pod(address: str) -> Accelerator:
    """Estimates the pod's devices. Their actual count is known only after connecting."""
    if not address.startswith("grpc://") and detect_platform() != "cloud":
        # Resolving a name queries the metadata server, with no timeout.
        raise UserError(
            f"--tpu={address} names a Cloud TPU, which can only be looked up from inside Google "
            "Cloud. Use --tpu=auto, or --tpu=grpc://HOST:PORT. A TPU VM needs: "
            f"{INSTALL_FOR_TPU['tensorflow']}"
        )
    if name := os.environ.get("TPU_ACCELERATOR_TYPE"):
        return parse_tpu_name(name)
    return detect_tpu() or create_tpu("v3", 8)


def _select_backend(
    requested: str, accelerator: Accelerator, needs_tpu: bool, address: str | None
) -> str:
    imported = sys.modules["keras"].backend.backend() if "keras" in sys.modules else None
    if needs_tpu:
        backend = _select_tpu_backend(requested, accelerator, address, preferred=imported)
    elif requested == "auto":
        configured = imported or os.environ.get("KERAS_BACKEND")
        needs_jax = not configured and accelerator.kind == "gpu" and _only_jax_supports_gpus()
        backend = (
            "jax" if configured == "jax" or needs_jax or not has_tensorflow() else "tensorflow"
        )
    else:
        backend = requested
    _check_installed(backend)
    if imported not in (None, backend):
        raise UserError(
            f"Keras is already imported on its {imported} backend, which cannot change. Restart "
            f"Python and set KERAS_BACKEND={backend} before importing it."
        )
    return backend


def _check_installed(backend: str) -> None:
    installed = [name for name in ("tensorflow", "jax") if importlib.util.find_spec(name)]
    if not installed:
        raise UserError(
            "Neither TensorFlow nor JAX is installed, and one of them is required. Run: "
            "pip install tensorflow (or: pip install jax)"
        )
    if backend not in installed:
        raise UserError(
            f"--backend={backend} needs the package {backend}, which is not installed. Set "
            f"--backend={installed[0]}, or run: pip install {backend}"
        )


def _only_jax_supports_gpus() -> bool:
    plugins = (get_package_version(f"jax-cuda{release}-plugin") for release in CUDA_RELEASES)
    return bool(get_package_version("tensorflow-cpu")) and any(plugins)


def _select_tpu_backend(
    requested: str, accelerator: Accelerator, address: str | None, preferred: str | None
) -> str:
    if requested == "jax" and address:
        raise UserError("JAX takes no TPU address: run the command with --tpu=auto on every host.")
    is_jax_only = accelerator.model == "7x" or accelerator.is_estimated
    if requested == "tensorflow" and is_jax_only:
        raise UserError(
            f"TPU {accelerator.model} does not run TensorFlow. Use --backend=jax, after: "
            f"{INSTALL_FOR_TPU['jax']}"
        )
    supports_tpu = {
        "tensorflow": get_package_version("tensorflow-tpu") and not is_jax_only,
        "jax": get_package_version("jax") and get_package_version("libtpu") and not address,
    }
    if usable := [
        name for name in supports_tpu if supports_tpu[name] and requested in ("auto", name)
    ]:
        return preferred if preferred in usable else usable[0]
    backend = "tensorflow" if address or requested == "tensorflow" else "jax"
    raise UserError(
        f"{address or accelerator.name} cannot be used, because no installed build of {backend} "
        f"supports TPUs. Run: {INSTALL_FOR_TPU[backend]}"
    )


def _count_hosts(backend: str, needs_tpu: bool) -> int:
    variable = "TF_CONFIG" if backend == "tensorflow" else "JAX_NUM_PROCESSES"
    if not (value := os.environ.get(variable)):
        if not (needs_tpu and backend == "jax"):
            return 1
        from pipeline.devices.pod import count_pod_hosts  # urllib is slow to import.

        return count_pod_hosts()
    try:
        if backend == "jax":
            return max(1, int(value))
        cluster = json.loads(value).get("cluster", {})
        return max(1, len(cluster.get("chief", [])) + len(cluster.get("worker", [])))
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"{variable} cannot be parsed ({error}). Correct it, or unset it."
        ) from None
