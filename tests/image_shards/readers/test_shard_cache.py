import fcntl
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from image_shards.dataset import Shard
from image_shards.errors import ExpiredCopyError, UserError
from image_shards.readers.shard_cache import fetch_shards, fetch_temporary_copy, renew_access


def create_shards(*paths):
    return [Shard(path, example_count=1, size_bytes=3, layout=None) for path in paths]


def fetch_paths(shards):
    return [file.path for file in fetch_shards(shards)]


def count_downloads(gcs):
    return sum("alt" in request.query for request in gcs.proxy.requests)


def set_free_space(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))


def test_shards_are_fetched_once_and_again_when_replaced(gcs, monkeypatch):
    set_free_space(monkeypatch, 10**12)
    gcs.put("gs://bucket/a/shard", b"one")
    gcs.put("gs://bucket/b/shard", b"two")
    shards = create_shards("gs://bucket/b/shard", "/local/shard", "gs://bucket/a/shard")
    second, local, first = fetch_paths(shards)
    assert (Path(first).read_bytes(), Path(second).read_bytes()) == (b"one", b"two")
    assert local == "/local/shard"
    assert fetch_paths(shards) == [second, local, first] and count_downloads(gcs) == 2
    gcs.put("gs://bucket/b/shard", b"new")
    assert Path(fetch_paths(shards)[0]).read_bytes() == b"new" and count_downloads(gcs) == 3


def test_shards_that_do_not_fit_are_streamed(gcs, monkeypatch):
    set_free_space(monkeypatch, 10**6)
    gcs.put("gs://bucket/shard", b"one")
    assert fetch_shards(create_shards("gs://bucket/shard")) is None
    assert count_downloads(gcs) == 0
    file = fetch_temporary_copy(*create_shards("gs://bucket/shard"))
    assert (Path(file.path).read_bytes(), file.disk_bytes) == (b"one", 0)


def test_oldest_unused_copy_is_evicted_at_the_limit(gcs, monkeypatch):
    set_free_space(monkeypatch, 10**12)
    monkeypatch.setenv("SHARDLINE_FETCH_GB", "1e-8")  # Three shards of three bytes.
    paths = [f"gs://bucket/{name}" for name in "abcd"]
    for path in paths:
        gcs.put(path, path[-1].encode() * 3)
    (file_in_use,) = fetch_shards(create_shards(paths[0]))
    for age, path in enumerate(paths[1:], 1):
        os.utime(*fetch_paths(create_shards(path)), (age, age))
    copies = Path(file_in_use.path).parent.iterdir()
    assert sorted(path.read_bytes() for path in copies) == [b"aaa", b"ccc", b"ddd"]
    assert fetch_shards(create_shards(*paths[1:])) is None
    # Another descriptor's lock simulates another process that reads from the cache.
    fcntl.flock(descriptor := os.open(Path(file_in_use.path).parent, os.O_RDONLY), fcntl.LOCK_SH)
    assert fetch_shards(create_shards(paths[1])) is None
    os.close(descriptor)
    assert fetch_shards(create_shards(paths[1]))


def test_expired_kaggle_mirror_raises_transient_error(gcs):
    with pytest.raises(ExpiredCopyError):
        fetch_paths(create_shards("gs://kds-gone/shard"))
    with pytest.raises(FileNotFoundError):
        fetch_paths(create_shards("gs://bucket/shard"))


def test_renew_access_reports_permanent_errors(gcs, tmp_path):
    gcs.put("gs://bucket/data/shard", b"one")
    renew_access("gs://bucket/data")
    renew_access(str(tmp_path))
    with pytest.raises(UserError, match="no longer exists"):
        renew_access("gs://bucket/moved")
    with pytest.raises(UserError, match=r"expired.*kaggle://OWNER/SLUG") as error:
        renew_access("gs://kds-pasted/data")
    assert type(error.value) is UserError
