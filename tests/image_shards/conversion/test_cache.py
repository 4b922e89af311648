import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from image_shards.convert import convert
from image_shards.inspection.verify import verify_dataset
from image_shards.loading import open_dataset
from tests.image_shards.helpers import create_noise, write_files


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path):
    return write_files(
        tmp_path / "source", [f"{label}/{n}.png" for label in "ab" for n in range(10)]
    )


def list_conversions(cache):
    return set(map(str, (cache / "converted").iterdir()))


def test_unrelated_file_does_not_add_a_conversion(cache, source):
    directory = convert(source)
    times = {path: path.stat().st_mtime_ns for path in Path(directory).glob("*tfrecord*")}
    for text in ("first", "second draft"):
        assert convert(write_files(source, {"notes.txt": text})) == directory
    assert list_conversions(cache) == {directory}
    assert times == {path: path.stat().st_mtime_ns for path in times}


def test_changed_source_replaces_its_conversion_but_not_one_with_other_options(cache, source):
    convert(source)
    small = convert(source, image_size=4)
    changed = convert(write_files(source, ["c/new.png"]))
    assert list_conversions(cache) == {small, changed}


def test_abandoned_grayscale_conversion_is_not_kept(cache, tmp_path):
    files = {f"{n % 2}/{n}.png": create_noise(n, (8, 8)) for n in range(200)} | {
        "1/color.png": create_noise(0)
    }
    directory = convert(write_files(tmp_path / "mixed", files))
    assert list_conversions(cache) == {directory}


def test_conversion_in_use_by_another_process_is_kept(cache, source):
    script = (
        f"from image_shards.convert import convert; print(convert({source!r}), flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        directory = process.stdout.readline().strip()
        changed = convert(write_files(source, ["a/new.png"]))
        assert list_conversions(cache) == {directory, changed}
        assert verify_dataset(open_dataset(directory)) == 20
        process.communicate("\n")


def test_only_conversions_unused_for_a_month_are_removed(cache, source):
    convert(source, image_size=4)
    used = convert(source, image_size=6)
    write_files(cache, {"converted/from_an_earlier_version/dataset_info.json": "{}"})
    for path in cache.glob("converted*/*"):
        os.utime(path, (time.time() - 31 * 24 * 3600,) * 2)
    convert(source, image_size=6)
    newest = convert(source)
    assert list_conversions(cache) == {used, newest}
