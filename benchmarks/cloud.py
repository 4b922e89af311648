"""python -m benchmarks.cloud --source=PHOTOS, from a checkout: it uses the tests' fake server."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from image_shards import storage
from image_shards.errors import UserError
from pipeline.utils.cli import run_command
from tests.servers.cloud_storage import CloudStorage, read_directory
from tests.servers.fault_proxy import FaultInjectingProxy

LATENCY_SECONDS = 0.05
OBJECT_COUNT = 5000
SEQUENTIAL_READ_COUNT = 100


def cloud(
    source: Annotated[str, "Class directories of JPEG photographs."],
    copies: Annotated[
        int, "How many copies of each to make, for a conversion of 30 s or more."
    ] = 12,
) -> dict[str, Any]:
    """Times conversion to, and reading from, a loopback bucket that delays each request 50 ms."""
    with (
        tempfile.TemporaryDirectory() as directory,
        FaultInjectingProxy(work_directory := Path(directory)) as proxy,
    ):
        server = CloudStorage(proxy, work_directory)
        os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
        os.environ.update(server.get_environment(), SHARDLINE_CACHE=str(work_directory / "cache"))
        proxy.latency = LATENCY_SECONDS
        image_count = _replicate_photos(Path(source), copies, work_directory / "source")
        return {
            "conversion": {"images": image_count} | _time_conversion(server, work_directory),
            "reading": _time_reading(server),
        }


def _replicate_photos(source: Path, copy_count: int, output_directory: Path) -> int:
    photos = sorted(source.rglob("*.jpg"))
    if not photos:
        raise UserError(f"{source} contains no .jpg file.")
    for index, photo in enumerate(photos * copy_count):
        (output_directory / photo.parent.name).mkdir(parents=True, exist_ok=True)
        # Decoders ignore the appended bytes, which give each copy another checksum.
        (output_directory / photo.parent.name / f"{index}.jpg").write_bytes(
            photo.read_bytes() + b"%d" % index
        )
    os.sync()
    return len(photos) * copy_count


def _time_conversion(server: Any, work_directory: Path) -> dict[str, Any]:
    def time_conversion_to(output: object) -> float:
        flags = [f"--source={work_directory / 'source'}", f"--output={output}"]
        command = [sys.executable, "-m", "tools.make_tfrecords", *flags]
        return _measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    disk_seconds = time_conversion_to(work_directory / "shards")
    gcs_seconds = time_conversion_to("gs://bucket/shards")
    uploaded_files = server.read_directory("gs://bucket/shards")
    assert uploaded_files == read_directory(work_directory / "shards")
    return {
        "megabytes": round(sum(map(len, uploaded_files.values())) / 1e6),
        "disk_seconds": round(disk_seconds, 1),
        "gs_seconds": round(gcs_seconds, 1),
        "ratio": round(gcs_seconds / disk_seconds, 2),
    }


def _time_reading(server: Any) -> dict[str, Any]:
    objects = {
        f"gs://bucket/small/{index}": random.randbytes(3000) for index in range(OBJECT_COUNT)
    }
    for path, data in objects.items():
        server.put(path, data)
    paths, contents = list(objects), list[bytes | OSError]()
    next(storage.read_many(paths[:1]))  # The imports are not timed.
    concurrent_rate = OBJECT_COUNT / _measure_seconds(
        lambda: contents.extend(storage.read_many(paths))
    )
    sequential_rate = SEQUENTIAL_READ_COUNT / _measure_seconds(
        lambda: [storage.read_bytes(path) for path in paths[:SEQUENTIAL_READ_COUNT]]
    )
    assert contents == list(objects.values())
    return {
        "concurrent_objects_per_second": round(concurrent_rate),
        "one_at_a_time_objects_per_second": round(sequential_rate, 1),
        "ratio": round(concurrent_rate / sequential_rate, 1),
    }


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    run_command(cloud)
