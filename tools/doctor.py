"""Diagnoses an installation: python -m tools.doctor"""

import shutil
from pathlib import Path
from platform import python_version

import psutil

from image_shards.errors import UserError
from image_shards.kaggle.credentials import KAGGLE_REMEDY, has_kaggle_credentials
from image_shards.storage.gcs.credentials import get_google_remedy, has_google_key_file
from pipeline.devices.detection import GIB, ROOT, detect_platform, detect_tpu, list_gpus
from pipeline.devices.selection import (
    CUDA_RELEASES,
    INSTALL_FOR_GPU,
    INSTALL_KERAS_HUB,
    get_package_version,
    has_tensorflow,
    select_devices,
)
from pipeline.utils.cli import run_command

TENSORFLOW_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
PACKAGES = (
    *TENSORFLOW_BUILDS,
    "keras",
    "keras-hub",
    "tensorflow-datasets",
    "jax",
    "libtpu",
    "numpy",
)


def doctor() -> str:
    """Reports the hardware, versions, engine and credentials, and a remedy for each problem."""
    versions = {name: version for name in PACKAGES if (version := get_package_version(name))}
    problems = _find_version_problems(versions) + _find_device_problems()
    try:
        engine = select_devices({}).describe()
    except UserError as error:
        engine = "none"
        problems.append(str(error))
    memory = psutil.virtual_memory()
    tpu = detect_tpu()
    lines = [
        f"Platform:  {detect_platform()}, Python {python_version()}",
        f"CPU:       {psutil.cpu_count()} cores, {(memory.total - memory.available) / GIB:.1f} of "
        f"{memory.total / GIB:.1f} GiB in use",
        f"Disk:      {shutil.disk_usage('.').free / GIB:.0f} GiB free",
        f"TPU:       {f'{tpu.name}, {tpu.memory_bytes // GIB} GiB a device' if tpu else 'none'}",
        *(
            f"GPU:       {gpu.name}, {gpu.memory / GIB:.1f} GiB"
            + (f", {gpu.memory_used / GIB:.1f} in use" if gpu.memory_used else "")
            for gpu in list_gpus()
        ),
        f"Versions:  {', '.join(f'{name} {version}' for name, version in versions.items())}",
        f"Engine:    {engine}",
        *describe_credentials(),
        *([f"Problem: {problem}" for problem in problems] or ["No problems found."]),
    ]
    return "\n".join(lines)


def describe_credentials() -> list[str]:
    """Returns one line for each service. It makes no request, and imports no client."""
    google_remedy = (
        f"{get_google_remedy()} Public buckets need none; the built-in identity of a Cloud VM or "
        "of Colab is not detected here."
    )
    services = {
        "Cloud Storage": (has_google_key_file(), google_remedy),
        "Kaggle": (has_kaggle_credentials(), f"{KAGGLE_REMEDY} Public datasets need none."),
    }
    return [
        f"{service}: credentials found" if is_configured else f"{service}: no credentials. {remedy}"
        for service, (is_configured, remedy) in services.items()
    ]


def _find_version_problems(versions: dict[str, str]) -> list[str]:
    builds = [name for name in TENSORFLOW_BUILDS if name in versions]
    preferred_build = "".join(f"{name}=={versions[name]}" for name in builds[-1:])
    checks = {
        f"{' and '.join(builds)} overwrite each other. Run: pip uninstall -y {' '.join(builds)} && "
        f"pip install {preferred_build}": len(builds) > 1,
        "TensorFlow does not import with this NumPy. Run: pip install 'numpy<2.6'": (
            bool(builds) and _get_release("numpy") >= (2, 6)
        ),
        "Keras 3.16 is required. Run: pip install 'keras>=3.16,<3.17'": _get_release("keras")
        < (3, 16),
        f"KerasHub 0.34 is required for the ResNet models. Run: {INSTALL_KERAS_HUB}": (
            _get_release("keras-hub") < (0, 34)
        ),
        "This tensorflow-metadata needs a newer protobuf. Run: pip install "
        "tensorflow-metadata==1.17.2": (
            _get_release("tensorflow-metadata") >= (1, 21) and _get_release("protobuf") < (6, 0)
        ),
    }
    return [problem for problem, is_present in checks.items() if is_present]


def _find_device_problems() -> list[str]:
    problems = []
    cudnn_versions = (get_package_version(f"nvidia-cudnn-cu{release}") for release in CUDA_RELEASES)
    if list_gpus() and not (any(cudnn_versions) or shutil.which("nvcc")):
        install_command = INSTALL_FOR_GPU["tensorflow" if has_tensorflow() else "jax"]
        problems.append(f"CUDA's libraries are missing. Run: {install_command}")
    if detect_tpu():
        problems += [
            f"Process {process_id} holds the TPU. If it is not needed, run: kill {process_id}"
            for process_id in _find_tpu_process_ids()
        ]
    return problems


def _find_tpu_process_ids() -> list[str]:
    process_ids = set()
    for link in (ROOT / "proc").glob("[0-9]*/fd/*"):
        try:
            if str(Path.readlink(link)).startswith(("/dev/accel", "/dev/vfio/")):
                process_ids.add(link.parent.parent.name)
        except OSError:  # The file was closed after the listing.
            continue
    return sorted(process_ids)


def _get_release(package: str) -> tuple[int, ...]:
    return tuple(int(part) for part in (get_package_version(package) or "0.0").split(".")[:2])


if __name__ == "__main__":
    run_command(doctor)
