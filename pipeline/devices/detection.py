"""Detects this machine's accelerators, with no network access and no framework import."""

import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from image_shards.errors import UserError
from image_shards.utils.platform import detect_notebook_platform

ROOT = Path("/")
GIB = 2**30
GOOGLE_VENDOR_ID = "0x1ae0"
MIN_MIG_COMPUTE_CAPABILITY = 8.0

Platform = Literal["colab", "kaggle", "cloud", "other"]


class Generation(NamedTuple):
    """The PCI identifiers and the dimensions of a TPU generation."""

    pci_device: str
    pci_subsystem: str | None  # Only v2 and v3 share a device ID.
    memory_gib: int
    devices_per_chip: int
    cores_per_device: int  # The number in a TPU's name counts cores.


GENERATIONS = {
    "v2": Generation("0x0027", "0x004e", 8, 2, 1),
    "v3": Generation("0x0027", "0x004f", 16, 2, 1),
    "v4": Generation("0x005e", None, 32, 1, 2),
    "v5e": Generation("0x0063", None, 16, 1, 1),
    "v5p": Generation("0x0062", None, 95, 1, 2),
    "v6e": Generation("0x006f", None, 32, 1, 1),
    "7x": Generation("0x0076", None, 96, 2, 1),
}
# Only the runtime knows the dimensions of these, and of any other accelerator of Google's.
NEWER_GENERATIONS = {"0x0083": "8i", "0x007c": "8t"}
ACCELERATOR_PCI_CLASS = "0x12"
ESTIMATED_MEMORY_BYTES = 16 * GIB


@dataclass(frozen=True)
class Accelerator:
    """The devices of one kind on one host."""

    kind: Literal["tpu", "gpu", "cpu"]
    model: str  # A TPU's generation, or a GPU's name.
    device_count: int
    memory_bytes: int  # Of each device.
    fast_bfloat16: bool

    @property
    def is_estimated(self) -> bool:
        """Whether `device_count` and `memory_bytes` are estimates until the engine starts."""
        return self.kind == "tpu" and self.model not in GENERATIONS

    @property
    def name(self) -> str:
        if self.is_estimated:
            return f"{self.device_count} x TPU {self.model}"
        if self.kind == "tpu":
            core_count = self.device_count * GENERATIONS[self.model].cores_per_device
            return f"TPU {self.model}-{core_count}"
        return "CPU" if self.kind == "cpu" else f"{self.device_count} x {self.model}"


def create_tpu(generation: str, device_count: int) -> Accelerator:
    memory_bytes = GENERATIONS[generation].memory_gib * GIB
    return Accelerator("tpu", generation, device_count, memory_bytes, fast_bfloat16=True)


def parse_tpu_name(name: str) -> Accelerator:
    """Parses a Cloud TPU accelerator type, such as `v3-8`, `v5litepod-16` or `tpu7x-8`."""
    normalized = name.lower().replace("v5litepod", "v5e").removeprefix("tpu").replace("v7x", "7x")
    match = re.fullmatch(r"(\w+)-([1-9]\d{0,4})", normalized)
    if not match or match[1] not in GENERATIONS:
        raise UserError(
            f"{name!r} is not a TPU type. Expected a generation ({', '.join(GENERATIONS)}) and a "
            "core count, as in v3-8."
        )
    return create_tpu(match[1], max(1, int(match[2]) // GENERATIONS[match[1]].cores_per_device))


def detect_tpu() -> Accelerator | None:
    """Returns the TPU on this machine's PCI bus, or None."""
    chips: dict[str, set[str]] = {}
    for directory in (ROOT / "sys/bus/pci/devices").glob("*"):
        if name := _identify_generation(directory):
            # One chip may expose several PCI functions: 0000:00:04.0 and 0000:00:04.1.
            chips.setdefault(name, set()).add(directory.name.rpartition(".")[0])
    for name, addresses in chips.items():
        if name in GENERATIONS:
            return create_tpu(name, len(addresses) * GENERATIONS[name].devices_per_chip)
        return Accelerator("tpu", name, len(addresses), ESTIMATED_MEMORY_BYTES, fast_bfloat16=True)
    return None


def _identify_generation(directory: Path) -> str | None:
    """Returns a PCI device's TPU generation, its ID if that is unknown, or None for no TPU."""
    if _read_text(directory / "vendor") != GOOGLE_VENDOR_ID:
        return None
    device_id = _read_text(directory / "device")
    subsystem_id = _read_text(directory / "subsystem_device")
    for name, generation in GENERATIONS.items():
        if device_id == generation.pci_device and generation.pci_subsystem in (None, subsystem_id):
            return name
    # Google's network and disk controllers have the same vendor ID.
    is_accelerator = _read_text(directory / "class").startswith(ACCELERATOR_PCI_CLASS)
    return NEWER_GENERATIONS.get(device_id, device_id if is_accelerator else None)


class Gpu(NamedTuple):
    """An NVIDIA GPU or MIG instance. Memory is in bytes."""

    name: str
    memory: int
    memory_used: int | None
    compute_capability: float


def list_gpus() -> list[Gpu]:
    """Returns the NVIDIA GPUs that `CUDA_VISIBLE_DEVICES` leaves visible."""
    if not shutil.which("nvidia-smi"):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # Each is an index or a UUID prefix.
    device_ids = [name.strip() for name in (visible or "").split(",")]
    prefixes = tuple(name for name in device_ids if name.startswith("GPU-"))
    try:
        if device_ids[0].startswith("MIG-"):
            return _find_mig_instance(device_ids[0])
        fields = "index,uuid,name,memory.total,memory.used,compute_cap"
        table = _run_nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")
        rows = [line.split(", ") for line in table]
        return [
            Gpu(name, int(total) * 2**20, int(used) * 2**20, float(capability))
            for index, uuid, name, total, used, capability in rows
            if visible is None or index in device_ids or uuid.startswith(prefixes)
        ]
    except (subprocess.SubprocessError, ValueError):  # There is no GPU or no driver.
        return []


def _find_mig_instance(uuid: str) -> list[Gpu]:
    """Returns the Multi-Instance GPU partition with `uuid`. A process can use only one."""
    for line in _run_nvidia_smi("-L"):
        if uuid in line and (profile := re.search(r"MIG \S*?(\d+)gb", line)):
            return [Gpu(profile[0], int(profile[1]) * 10**9, None, MIN_MIG_COMPUTE_CAPABILITY)]
    return []


def _run_nvidia_smi(*arguments: str) -> list[str]:
    return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=20).splitlines()


def detect_gpus() -> Accelerator | None:
    """Returns the visible GPUs, with the memory of the smallest, or None."""
    if not (gpus := list_gpus()):
        return None
    name = Counter(gpu.name for gpu in gpus).most_common(1)[0][0]
    fast_bfloat16 = all(gpu.compute_capability >= 8 for gpu in gpus)
    return Accelerator("gpu", name, len(gpus), min(gpu.memory for gpu in gpus), fast_bfloat16)


def detect_cpu() -> Accelerator:
    fast_bfloat16 = bool(re.search(r"\b(avx512|amx)_bf16\b", _read_text(ROOT / "proc/cpuinfo")))
    return Accelerator("cpu", "CPU", 1, psutil.virtual_memory().total, fast_bfloat16)


def detect_platform() -> Platform:
    if notebook_platform := detect_notebook_platform():
        return notebook_platform
    return "cloud" if "Google" in _read_text(ROOT / "sys/class/dmi/id/product_name") else "other"


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
