"""End-to-end conversions with faults, kills and a full disk. SHARDLINE_KILLS counts kills."""

import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

from image_shards import storage
from image_shards.conversion.transaction.journal import JOURNAL_DIRECTORY
from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE
from image_shards.inspection.verify import verify_dataset
from image_shards.loading import open_dataset
from tests.cloud.images import create_images
from tests.servers.cloud_storage import SECRET, read_directory

KILL_COUNT = int(os.environ.get("SHARDLINE_KILLS", "3"))
OLD_SEED = 1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return str(create_images(tmp_path_factory.mktemp("source"), count=240, side=128))


@pytest.fixture(scope="module")
def expected_files(source, tmp_path_factory):
    return read_directory(convert(source, str(tmp_path_factory.mktemp("new")), workers=1))


@pytest.fixture(scope="module")
def old_files(source, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("old"))
    return read_directory(convert(source, directory, workers=1, seed=OLD_SEED))


def start_conversion(source, output, **popen_options):
    flags = [f"--source={source}", f"--output={output}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "tools.make_tfrecords", *flags]
    return subprocess.Popen(command, start_new_session=True, **pipes, **popen_options)


def assert_complete_or_absent(output, actual_files, datasets):
    if INFO_FILE not in actual_files:
        with pytest.raises(UserError):
            open_dataset(output)
        return
    (dataset,) = (dataset for dataset in datasets if dataset[INFO_FILE] == actual_files[INFO_FILE])
    assert all(
        actual_files.get(name) == dataset[name] for name in dataset if JOURNAL_DIRECTORY not in name
    )


def test_output_is_identical_when_20_percent_of_requests_fail(gcs, source, expected_files):
    gcs.put_directory("gs://private/images", source)
    gcs.private_buckets.add("private")
    gcs.authenticate()
    gcs.page_size = 50
    gcs.uploads_to_corrupt = gcs.downloads_to_corrupt = 2
    gcs.proxy.failure_rate = 0.2
    process = start_conversion("gs://private/images", "gs://private/shards")
    log = "".join(process.communicate())
    assert process.returncode == 0, log
    assert gcs.read_directory("gs://private/shards") == expected_files
    assert len(set(gcs.proxy.faults)) == 5 and len(gcs.proxy.faults) > 0.1 * len(gcs.proxy.requests)
    assert SECRET not in log and "Traceback" not in log


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "gs"])
def test_random_kills_leave_complete_dataset_or_none(
    gcs, source, expected_files, old_files, tmp_path, remote
):
    root, read_files = ("gs://bucket", gcs.read_directory) if remote else (tmp_path, read_directory)

    def list_names(output):
        return set(
            read_files(output) if remote else (file.name for file in storage.list_files(output))
        )

    def start_and_poll(output, max_polls):
        """Starts a conversion, and returns `max_polls` polls after its first write or at commit.

        Start-up takes most of the time and writes nothing, so it is not counted. A poll count,
        unlike a duration, does not depend on the machine's load.
        """
        before, process, poll_count = list_names(output), start_conversion(source, output), 0
        while process.poll() is None:
            actual_files = list_names(output)
            poll_count += actual_files != before
            if poll_count > max_polls or (max_polls == math.inf and INFO_FILE in actual_files):
                break
            time.sleep(0.002)
        return process, poll_count

    process, polls_until_commit = start_and_poll(f"{root}/timed", math.inf)
    process.communicate()
    generator, unpublished_count, killed_count = random.Random(0), 0, 0
    for index in range(KILL_COUNT):
        output = f"{root}/{index}"
        if index % 2:
            convert(source, output, workers=1, seed=OLD_SEED)
        process, _ = start_and_poll(
            output, polls_until_commit * (index + generator.random()) / KILL_COUNT if index else 0
        )
        # Every third time the workers are left to outlive their parent.
        if process.returncode is None:
            (os.kill if index % 3 == 2 else os.killpg)(process.pid, signal.SIGKILL)
        process.communicate()
        killed_count += process.returncode == -signal.SIGKILL
        actual_files = read_files(output)
        assert_complete_or_absent(output, actual_files, [expected_files, old_files])
        assert INFO_FILE in actual_files or not index % 2
        unpublished_count += actual_files.get(INFO_FILE) != expected_files[INFO_FILE]
        convert(source, output, workers=1)
        assert read_files(output) == expected_files
    print(f"{killed_count} of {KILL_COUNT} were killed, {unpublished_count} before the commit")
    assert unpublished_count


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "spool for gs"])
def test_full_disk_preserves_old_dataset(gcs, source, expected_files, old_files, tmp_path, remote):
    """A limit on file size makes writes fail as on a full disk, and needs no privilege."""
    output, read_files = (
        ("gs://bucket/x", gcs.read_directory) if remote else (tmp_path, read_directory)
    )
    convert(source, str(output), workers=1, seed=OLD_SEED)
    limit = max(map(len, expected_files.values())) - 1000
    process = start_conversion(
        source, output, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    log = process.communicate()[1]
    assert process.returncode == 1 and log.count("Free disk space") == 1 and "Traceback" not in log
    assert old_files.items() <= read_files(output).items()
    convert(source, str(output), workers=1)
    assert read_files(output) == expected_files


def test_gcs_source_is_read_again_only_when_changed(gcs, tmp_path):
    gcs.put_directory("gs://bucket/images", create_images(tmp_path, count=20, side=8))

    def count_image_reads():
        gcs.proxy.requests.clear()
        convert("gs://bucket/images", "gs://bucket/shards")
        return sum(
            request.path.endswith(".png") and "alt" in request.query
            for request in gcs.proxy.requests
        )

    assert 20 <= count_image_reads() <= 60  # Two samples, of headers and for masks, come first.
    first = gcs.read_directory("gs://bucket/shards")
    assert count_image_reads() == 0 and {request.method for request in gcs.proxy.requests} == {
        "GET"
    }
    gcs.put("gs://bucket/images/dark/0.png", (tmp_path / "light" / "1.png").read_bytes())
    assert (
        count_image_reads()
        and gcs.read_directory("gs://bucket/shards")[INFO_FILE] != first[INFO_FILE]
    )


@pytest.mark.parametrize("subpath", ["", "/out/pets/1.0.0"])
def test_dataset_is_found_at_any_depth_of_kaggle_mirror(gcs, expected_files, subpath):
    for name, data in expected_files.items():
        gcs.put(f"gs://kds-1{subpath}/{name}", data)
    gcs.put("gs://kds-1/readme.txt", b"hello")
    for data in ("gs://kds-1", f"gs://kds-1{subpath}/"):
        assert sum(split.example_count for split in open_dataset(data).splits.values()) == 240


def test_archives_tables_and_verification_support_gcs(gcs, tmp_path):
    directory = create_images(tmp_path / "images", count=20, side=8)
    local = read_directory(convert(str(directory), str(tmp_path / "local")))
    archive = shutil.make_archive(tmp_path / "images", "zip", directory)
    storage.copy(archive, "gs://bucket/images.zip")
    unzipped = gcs.read_directory(convert("gs://bucket/images.zip", "gs://bucket/unzipped"))
    assert get_shard_contents(unzipped) == get_shard_contents(local)
    for path in directory.rglob("*.png"):
        gcs.put(f"gs://bucket/table/images/{path.name}", path.read_bytes())
    rows = "".join(f"{index},{'ab'[index % 2]}\n" for index in range(20))
    gcs.put("gs://bucket/table/train.csv", f"id,label\n{rows}".encode())
    dataset = open_dataset(convert("gs://bucket/table", "gs://bucket/joined"))
    assert dataset.classes == ("a", "b") and verify_dataset(dataset) == 20


def get_shard_contents(files):
    return [
        data
        for name, data in files.items()
        if ".tfrecord-" in name and JOURNAL_DIRECTORY not in name
    ]
