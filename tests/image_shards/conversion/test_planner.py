import errno
import os
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from image_shards.conversion import planner, record_encoder, record_spool
from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.loading import open_dataset
from tests.image_shards.helpers import create_noise, encode_image, get_findings, write_files


@pytest.fixture
def source(tmp_path):
    files = {f"{n % 2}/{n}.png": create_noise(n, (12, 10, 3)) for n in range(30)}
    files["0/copy.bmp"] = encode_image(files["0/0.png"], "BMP")
    return write_files(tmp_path / "source", files | {"1/bad.png": b""})


@pytest.fixture
def decode_counts(monkeypatch):
    counts, load_image = Counter(), record_encoder.load_image

    def count_and_load_image(data, spec):
        counts[data] += 1
        return load_image(data, spec)

    monkeypatch.setattr(record_encoder, "load_image", count_and_load_image)
    return counts


def convert_to_files(source, output, **options):
    directory = convert(source, output, on_bad_image="skip", image_size=8, **options)
    assert get_findings(open_dataset(directory))["sets of near duplicates"]
    return {path.name: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def report_no_free_space(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))


def fail_spool_writes(monkeypatch):
    def open_on_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(record_spool, "open", open_on_full_disk, raising=False)


def exceed_spool_limit(monkeypatch):
    monkeypatch.setattr(planner, "_MAX_SPOOL_BYTES", 0)


@pytest.mark.parametrize("encoding", ["raw", "compressed"])
@pytest.mark.parametrize("disable", [report_no_free_space, fail_spool_writes, exceed_spool_limit])
def test_output_is_identical_without_spool(source, tmp_path, monkeypatch, encoding, disable):
    expected = convert_to_files(source, tmp_path / "spooled", encoding=encoding)
    disable(monkeypatch)
    assert convert_to_files(source, tmp_path / "direct", encoding=encoding) == expected


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
@pytest.mark.parametrize("available_bytes, in_memory", [(10**6, True), (10**4, False)])
def test_large_spool_is_in_memory_if_it_fits(
    source, tmp_path, monkeypatch, available_bytes, in_memory
):
    expected = convert_to_files(source, tmp_path / "on_disk")
    are_links, remove_files = [], record_spool.SpooledRecords.remove_files

    def record_links_and_remove(spool, pool):
        are_links.extend(path.is_symlink() for path in Path(spool.directory).iterdir())
        remove_files(spool, pool)

    monkeypatch.setattr(record_spool.SpooledRecords, "remove_files", record_links_and_remove)
    monkeypatch.setattr(record_spool, "_MIN_MEMORY_SPOOL_BYTES", 0)
    monkeypatch.setattr(record_spool, "get_available_bytes", lambda: available_bytes)
    assert convert_to_files(source, tmp_path / "output", workers=2) == expected
    assert set(are_links) == {in_memory}


@pytest.mark.parametrize("options", [{}, {"encoding": "compressed"}, {"validation_fraction": 0}])
def test_each_image_is_decoded_once(source, tmp_path, decode_counts, options):
    convert_to_files(source, tmp_path / "output", **options)
    assert list(decode_counts.values()) == [1] * 32


def test_resumed_conversion_does_not_decode_finished_shards(source, tmp_path, decode_counts):
    expected = convert_to_files(source, tmp_path / "uninterrupted")
    with pytest.raises(UserError, match="1 image is bad"):
        convert(source, tmp_path / "output", image_size=8)
    next((tmp_path / "output").glob("validation-*")).unlink()
    decode_counts.clear()
    assert convert_to_files(source, tmp_path / "output") == expected
    assert 0 < decode_counts.total() <= 4


@pytest.mark.parametrize("name", ["output", "output/notes.txt"])
def test_invalid_output_is_rejected_before_decoding(source, tmp_path, decode_counts, name):
    write_files(tmp_path, {name: "text"})
    with pytest.raises(UserError, match="The output"):
        convert(source, tmp_path / "output")
    assert not decode_counts
