import multiprocessing
import os
import random
import signal
import traceback
import zipfile
from pathlib import Path

import pytest

from image_shards import storage
from image_shards.errors import TransientError, UserError
from image_shards.storage.gcs import client as gcs_client
from image_shards.storage.gcs import objects as gcs_objects
from tests.servers.cloud_storage import SECRET

LARGE_CONTENT = random.Random(0).randbytes(gcs_objects.CHUNK_BYTES + 12345)


@pytest.fixture(params=["disk", "gs"])
def root(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path)
    request.getfixturevalue("gcs").page_size = 2
    return "gs://bucket/root"


def test_names_with_special_characters_round_trip(root):
    names = ["a b.txt", "deep/er/é#1?[x]*%20+.bin", "empty", "z"]
    for name in names:
        storage.write_bytes(f"{root}/directory/{name}", b"" if name == "empty" else name.encode())
    storage.write_bytes(f"{root}/directory2/sibling", b"x")
    files = storage.list_files(f"{root}/directory/")
    assert [file.name for file in files] == names
    contents = list(storage.read_many([f"{root}/directory/{name}" for name in [*names, "absent"]]))
    assert contents[:4] == [names[0].encode(), names[1].encode(), b"", b"z"]
    assert [file.size for file in files] == [len(data) for data in contents[:4]]
    assert isinstance(contents[4], FileNotFoundError)


def test_exists_copy_and_remove(root):
    path = f"{root}/directory/file"
    assert storage.list_files(f"{root}/directory") == []
    with pytest.raises(FileNotFoundError, match="directory/file"):
        storage.open_read(path)
    storage.write_bytes(path, b"1")
    assert storage.exists(path) and not storage.is_directory(path)
    assert storage.exists(f"{root}/directory") and storage.is_directory(f"{root}/directory")
    assert not storage.exists(f"{root}/direct")
    storage.copy(path, f"{root}/copy")
    with storage.get_local_copy(f"{root}/copy") as local_path:
        assert Path(local_path).read_bytes() == b"1"
    storage.remove(path)
    storage.remove(path)
    assert not storage.exists(path)


def test_failed_write_preserves_existing_file(root):
    storage.write_bytes(f"{root}/model.weights.h5", b"old")
    with (
        pytest.raises(ZeroDivisionError),
        storage.write_atomically(f"{root}/model.weights.h5") as local_path,
    ):
        assert local_path.endswith("model.weights.h5")
        Path(local_path).write_bytes(b"partial")
        raise ZeroDivisionError
    assert storage.read_bytes(f"{root}/model.weights.h5") == b"old"
    assert len(storage.list_files(root)) == 1


def test_killed_write_is_not_listed_and_next_write_removes_it(tmp_path):
    def kill_during_write():
        with storage.write_atomically(f"{tmp_path}/checkpoint") as local_path:
            Path(local_path).write_bytes(b"partial")
            os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=kill_during_write)
    process.start()
    process.join()
    assert os.listdir(tmp_path) and storage.list_files(str(tmp_path)) == []
    storage.write_bytes(f"{tmp_path}/other", b"complete")
    assert os.listdir(tmp_path) == ["other"]


def test_list_files_follows_symlinks_and_stops_at_cycles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "a").write_text("a")
    (tmp_path / "real" / "loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "real")
    (tmp_path / "broken").symlink_to(tmp_path / "nothing")
    os.mkfifo(tmp_path / "pipe")
    names = [file.name for file in storage.list_files(str(tmp_path))]
    assert names == ["broken", "linked/a", "real/a"]


def test_large_archive_is_read_by_range_requests(gcs, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("large", LARGE_CONTENT)
        archive.writestr("small", b"small")
    storage.copy(str(tmp_path / "a.zip"), "gs://bucket/a.zip")
    gcs.proxy.requests.clear()
    with storage.open_read("gs://bucket/a.zip") as stream, zipfile.ZipFile(stream) as archive:
        assert archive.read("small") == b"small"
        assert all(
            "Range" in request.headers for request in gcs.proxy.requests if "alt" in request.query
        )
        assert archive.read("large") == LARGE_CONTENT


def test_small_objects_are_read_concurrently(gcs):
    gcs.private_buckets.add("bucket")
    gcs.authenticate()
    paths = [f"gs://bucket/a b/é#{index}?.png" for index in range(100)]
    for path in paths:
        gcs.put(path, path.encode())
    gcs.proxy.latency = 0.2
    assert list(storage.read_many(paths)) == [path.encode() for path in paths]
    assert gcs.proxy.max_active_request_count >= 10
    assert sum(request.method == "GET" for request in gcs.proxy.requests) == len(paths)


def read_local_copy(path):
    with storage.get_local_copy(path) as local_path:
        return Path(local_path).read_bytes()


READERS = [
    storage.read_bytes,
    read_local_copy,
    lambda path: next(storage.read_many([path])),
]


@pytest.mark.parametrize("read", READERS)
def test_corrupt_download_is_retried_until_attempt_limit(gcs, read):
    gcs.put("gs://bucket/file", b"payload" * 100)
    gcs.downloads_to_corrupt = 2
    assert read("gs://bucket/file") == b"payload" * 100
    gcs.downloads_to_corrupt = 100
    with pytest.raises(TransientError, match="checksum"):
        read("gs://bucket/file")


def test_corruption_is_detected_in_resumed_and_ranged_downloads(gcs):
    gcs.put("gs://bucket/file", LARGE_CONTENT)
    faults = ["truncate body"]
    gcs.proxy.intercept = lambda request: (
        faults.pop() if faults and "alt" in request.query else None
    )
    gcs.downloads_to_corrupt = 1
    assert read_local_copy("gs://bucket/file") == LARGE_CONTENT
    assert any("Range" in request.headers for request in gcs.proxy.requests)
    gcs.downloads_to_corrupt = 1
    with pytest.raises(TransientError, match="checksum"):
        storage.open_read("gs://bucket/file").read()


@pytest.mark.parametrize("data", [b"small", LARGE_CONTENT], ids=["small", "resumable"])
def test_corrupt_upload_does_not_replace_object(gcs, data):
    gcs.uploads_to_corrupt = 1
    storage.write_bytes("gs://bucket/run/file", data)
    gcs.uploads_to_corrupt = 100
    with pytest.raises(TransientError, match="checksum"):
        storage.write_bytes("gs://bucket/run/file", data[::-1])
    assert gcs.read_directory("gs://bucket/run") == {"file": data}


OPERATIONS = [
    storage.exists,
    storage.list_files,
    storage.remove,
    lambda path: storage.write_bytes(path, b"x"),
    *READERS,
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_authorization_errors_include_remedy(gcs, operation):
    gcs.forbidden_buckets.add("bucket")
    with pytest.raises(UserError, match=r"401.*gcloud auth application-default login"):
        operation("gs://bucket/file")
    gcs.authenticate()
    with pytest.raises(UserError, match=r"403.*Storage Object Viewer"):
        operation("gs://bucket/file")


def test_missing_bucket_error_names_bucket(gcs):
    for operation in (*OPERATIONS[:2], OPERATIONS[3], READERS[2]):
        with pytest.raises(UserError, match=r"gs://mistyped does not exist \(404\)"):
            operation("gs://mistyped/file")
    with pytest.raises(UserError, match="no valid bucket name"):
        storage.exists("gs://")


@pytest.mark.parametrize("fault", [503, "drop request", 400])
def test_persistent_failure_does_not_expose_upload_url(gcs, monkeypatch, fault):
    monkeypatch.setattr(gcs_objects, "RETRY", gcs_client.RETRY.with_timeout(0.2))
    gcs.proxy.intercept = lambda request: fault if request.method == "PUT" else None
    with pytest.raises(UserError) as error_info:
        storage.write_bytes("gs://bucket/file", LARGE_CONTENT)
    assert isinstance(error_info.value, TransientError) == (fault != 400)
    assert SECRET in gcs.proxy.requests[-1].target
    assert SECRET not in "".join(traceback.format_exception(error_info.value))
