import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from image_shards import storage
from image_shards.conversion.transaction import DatasetTransaction, open_shard_writer
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE
from image_shards.storage.gcs.objects import CHUNK_BYTES
from tests.servers.cloud_storage import read_directory

FORK = multiprocessing.get_context("fork")


@pytest.fixture(params=["disk", "gs"])
def output(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "out")
    request.getfixturevalue("gcs")
    return "gs://bucket/out"


def get_shard_names(fingerprint):
    return [f"train-{fingerprint}.tfrecord-{index}" for index in range(2)]


def write_shards(output, fingerprint, names):
    for name in names:
        with open_shard_writer(output, fingerprint, name) as writer:
            writer.write(name.encode())
            writer.result = {"name": name}


def commit_shards(transaction, features=b"{}"):
    names = get_shard_names(transaction.fingerprint)
    transaction.commit(names, {INFO_FILE: json.dumps(names).encode(), "features.json": features})


def publish_dataset(output, fingerprint, features=b"{}"):
    """Returns the shards that it had to write."""
    with DatasetTransaction(output, fingerprint) as transaction:
        if transaction.is_current:
            return []
        finished = transaction.list_finished_shards()
        names = [name for name in get_shard_names(fingerprint) if name not in finished]
        write_shards(output, fingerprint, names)
        commit_shards(transaction, features)
        return names


def read_published_shards(output):
    """Returns the published shard names, and asserts that each shard is complete."""
    names = json.loads(storage.read_bytes(f"{output}/{INFO_FILE}"))
    assert all(storage.read_bytes(f"{output}/{name}") == name.encode() for name in names)
    return names


def list_names(output):
    return [file.name for file in storage.list_files(output)]


def test_same_fingerprint_writes_nothing_and_new_fingerprint_replaces_dataset(output):
    publish_dataset(output, "aa")
    before = storage.list_files(output)
    assert publish_dataset(output, "aa") == [] and storage.list_files(output) == before
    publish_dataset(output, "bb")
    assert read_published_shards(output) == get_shard_names("bb")
    assert not [name for name in list_names(output) if "aa" in name]


def test_exception_keeps_finished_shards_and_discards_partial_shard(output):
    first, second = get_shard_names("aa")
    with pytest.raises(ZeroDivisionError), DatasetTransaction(output, "aa"):
        write_shards(output, "aa", [first])
        with open_shard_writer(output, "aa", second) as writer:
            writer.write(b"partial")
            raise ZeroDivisionError
    assert not {second, INFO_FILE} & set(list_names(output))
    with DatasetTransaction(output, "aa") as transaction:
        assert transaction.list_finished_shards() == {first: {"name": first}}
        with pytest.raises(UserError, match="not published"):
            commit_shards(transaction)
    assert publish_dataset(output, "aa") == [second]


def test_missing_or_truncated_shard_is_rewritten(output):
    first, second = publish_dataset(output, "aa")
    storage.remove(f"{output}/{first}")
    assert publish_dataset(output, "aa") == [first]
    storage.write_bytes(f"{output}/{second}", b"short")
    assert publish_dataset(output, "aa") == [second]
    assert read_published_shards(output) == [first, second]


@pytest.mark.parametrize("name", ["notes.txt", INFO_FILE, "train-aa.tfrecord-0", "sub/photo.jpg"])
def test_output_with_unknown_file_is_rejected(output, name):
    storage.write_bytes(f"{output}/{name}", b"user data")
    with pytest.raises(UserError, match=name):
        publish_dataset(output, "aa")
    assert list_names(output) == [name] and storage.read_bytes(f"{output}/{name}") == b"user data"


def test_only_journaled_files_are_deleted(output):
    publish_dataset(output, "aa")
    storage.write_bytes(f"{output}/.DS_Store", b"ignored")
    with DatasetTransaction(output, "bb") as transaction:
        storage.write_bytes(f"{output}/train-cc.tfrecord-0", b"user data")
        write_shards(output, "bb", get_shard_names("bb"))
        commit_shards(transaction)
    assert {".DS_Store", "train-cc.tfrecord-0"} < set(list_names(output))


def test_changed_features_are_rejected_and_preserve_old_dataset(output):
    publish_dataset(output, "aa")
    with pytest.raises(UserError, match="other classes"):
        publish_dataset(output, "bb", features=b"other")
    assert read_published_shards(output) == get_shard_names("aa")
    assert (
        publish_dataset(output, "aa") == []
        and storage.read_bytes(f"{output}/features.json") == b"{}"
    )


def test_commit_is_atomic_when_killed_at_each_file_operation(tmp_path):
    def publish_until(output, step):
        changes = itertools.count()

        def kill_at_step(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_step)
        publish_dataset(output, "bb")

    publish_dataset(str(tmp_path / "clean"), "bb")
    observed_datasets = set()
    for step in itertools.count():
        publish_dataset(output := str(tmp_path / str(step)), "aa")
        process = FORK.Process(target=publish_until, args=(output, step))
        process.start()
        process.join()
        observed_datasets.add(tuple(read_published_shards(output)))
        publish_dataset(output, "bb")
        assert read_directory(output) == read_directory(tmp_path / "clean")
        if process.exitcode == 0:
            break
    assert step > 10 and observed_datasets == {
        tuple(get_shard_names("aa")),
        tuple(get_shard_names("bb")),
    }


def test_commit_is_atomic_when_each_request_fails(gcs):
    publish_dataset("gs://bucket/clean", "bb")
    for step in itertools.count():
        publish_dataset(output := f"gs://bucket/{step}", "aa")
        changes = itertools.count()
        gcs.proxy.intercept = lambda request, changes=changes, step=step: (
            400 if request.method != "GET" and next(changes) >= step else None
        )
        try:
            publish_dataset(output, "bb")
            break
        except UserError:
            gcs.proxy.intercept = lambda request: None
        assert read_published_shards(output) in (get_shard_names("aa"), get_shard_names("bb"))
        publish_dataset(output, "bb")
        assert gcs.read_directory(output) == gcs.read_directory("gs://bucket/clean")
    assert step > 10


def test_commit_succeeds_when_response_is_dropped(gcs):
    publish_dataset("gs://bucket/out", "aa")
    faults = ["drop response"]
    gcs.proxy.intercept = lambda request: (
        faults.pop() if faults and f'"name": "out/{INFO_FILE}"'.encode() in request.body else None
    )
    publish_dataset("gs://bucket/out", "bb")
    assert not faults and read_published_shards("gs://bucket/out") == get_shard_names("bb")
    assert not [name for name in list_names("gs://bucket/out") if "aa" in name]


def test_local_writers_are_serialized(tmp_path):
    output = str(tmp_path)
    code = "import sys; from image_shards.conversion.transaction import DatasetTransaction\n"
    code += "with DatasetTransaction(sys.argv[1], 'aa') as second: print(second.is_current)"
    with DatasetTransaction(output, "aa") as first:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        second = subprocess.Popen([sys.executable, "-c", code, output], **pipes)
        assert "Waiting for another conversion" in second.stderr.readline()
        write_shards(output, "aa", get_shard_names("aa"))
        commit_shards(first)
    assert second.communicate()[0] == "True\n"


@pytest.mark.parametrize("loser_writes_first", [True, False])
def test_second_concurrent_gcs_commit_is_rejected(gcs, loser_writes_first):
    output = "gs://bucket/out"
    with DatasetTransaction(output, "bb") as loser:
        write_shards(output, "bb", get_shard_names("bb") if loser_writes_first else [])
        publish_dataset(output, "aa")
        write_shards(output, "bb", [] if loser_writes_first else get_shard_names("bb"))
        with pytest.raises(UserError, match="another conversion"):
            commit_shards(loser)
    assert read_published_shards(output) == get_shard_names("aa")
    publish_dataset(output, "bb")
    assert read_published_shards(output) == get_shard_names("bb")


def test_stalled_cleanup_does_not_delete_newer_dataset(gcs):
    output = "gs://bucket/out"
    publish_dataset(output, "aa")
    stalled, resume = threading.Event(), threading.Event()

    def stall_delete(request):
        if request.method == "DELETE" and "aa.tfrecord" in request.path:
            stalled.set()
            resume.wait()

    gcs.proxy.intercept = stall_delete
    stalled_writer = threading.Thread(target=publish_dataset, args=(output, "bb"))
    stalled_writer.start()
    stalled.wait()
    publish_dataset(output, "aa")
    resume.set()
    stalled_writer.join()
    assert (
        read_published_shards(output) == get_shard_names("aa")
        and publish_dataset(output, "aa") == []
    )


def test_shard_uploaded_after_concurrent_commit_stays_journaled(gcs):
    output, (name, _) = "gs://bucket/out", get_shard_names("bb")

    def publish_concurrently(request):
        if request.method == "PUT":
            gcs.proxy.intercept = lambda request: None
            publish_dataset(output, "aa")

    gcs.proxy.intercept = publish_concurrently
    write_shards(output, "bb", [name])
    publish_dataset(output, "cc")
    assert not [file for file in list_names(output) if "bb" in file]


@pytest.mark.parametrize("extra_bytes", [0, 5])
def test_shard_uploads_during_write_and_retries_after_corruption(gcs, extra_bytes):
    data = random.Random(0).randbytes(CHUNK_BYTES + extra_bytes)
    faults = [None, "drop response", 503]

    def inject_fault(request):
        if faults and request.method == "PUT":
            gcs.uploads_to_corrupt += len(faults) == 3
            return faults.pop()
        return None

    with open_shard_writer("gs://bucket/out", "aa", "shard") as writer:
        writer.write(data)
        deadline = time.monotonic() + 300
        while not any(request.method == "PUT" for request in gcs.proxy.requests):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert gcs.read_directory("gs://bucket/out") == {}
        gcs.proxy.intercept = inject_fault
    assert not faults and gcs.uploads_to_corrupt == 0
    assert gcs.read_directory("gs://bucket/out")["shard"] == data
