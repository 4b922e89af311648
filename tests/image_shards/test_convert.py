import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from image_shards.conversion import shard_plan
from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.loading import open_dataset
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    get_findings,
    read_labels,
    read_split,
    write_files,
)

NAMES = [f"{label}/{n}.png" for label in ("cat", "dog") for n in range(20)]


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "source", NAMES)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shard_plan, "SHARD_BYTES", 2000)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.integers(0, 30), st.integers(0, 40)), min_size=12
    ),
    st.sampled_from([(5, 7), (6, 3, 3)]),
    st.sampled_from(["raw", "compressed"]),
    st.sampled_from([{}, {"folds": 2}]),
)
def test_round_trip_preserves_examples_and_keeps_groups_in_one_split(
    tmp_path_factory, rows, shape, encoding, folds
):
    rows = [*rows, ("a", -1, -1), ("a", -2, -2)]  # Ungrouped, so that a split is possible.
    table = "id,label,patient\n" + "".join(f"{n},{c},p{g}\n" for n, (c, _, g) in enumerate(rows))
    files = {
        f"{n}.png": create_noise(image_seed, shape) for n, (_, image_seed, _) in enumerate(rows)
    }
    source = write_files(tmp_path_factory.mktemp("source"), {**files, "train.csv": table})
    directory = convert(source, group_column="patient", encoding=encoding, **folds)
    dataset = open_dataset(directory, fold=0 if folds else None)
    splits = [read_split(dataset, split) for split in dataset.splits]
    assert sorted(int(name) for split in splits for name in split) == list(range(len(rows)))
    for name, (pixels, label) in (item for split in splits for item in split.items()):
        assert (pixels.reshape(shape) == files[f"{name}.png"]).all()
        assert label == rows[int(name)][0]
    for column in (1, 2):  # Duplicates, then groups.
        values = [{rows[int(name)][column] for name in split} for split in splits]
        assert sum(map(len, values)) == len(set().union(*values))


@pytest.mark.usefixtures("small_shards")
def test_output_is_independent_of_worker_count_path_and_mtime(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    first = read_files(convert(source, str(tmp_path / "a"), workers=1))
    assert read_files(convert(str(copy), str(tmp_path / "b"), workers=3)) == first
    assert read_files(convert(source, str(tmp_path / "c"), seed=1)).keys() != first.keys()


@pytest.mark.usefixtures("small_shards")
def test_sorted_source_is_shuffled_into_equal_shards_and_stratified(source):
    dataset = open_dataset(convert(source))
    sizes = [shard.example_count for shard in dataset.splits["train"].shards]
    assert len(sizes) == 4
    assert max(sizes) - min(sizes) <= 1
    labels = read_labels(dataset)
    assert set(list(labels["train"].values())[: sizes[0]]) == {"cat", "dog"}
    assert sorted(labels["validation"].values()) == ["cat", "cat", "dog", "dog"]


def test_rerun_writes_shards_only_if_source_or_shard_changed(source, tmp_path):
    output = tmp_path / "out"

    def convert_and_get_mtimes():
        convert(source, str(output))
        return {path.name: path.stat().st_mtime_ns for path in output.glob("*tfrecord*")}

    first = convert_and_get_mtimes()
    assert convert_and_get_mtimes() == first
    (output / min(first)).unlink()
    assert convert_and_get_mtimes().keys() == first.keys()
    write_files(source, {"cat/0.png": create_noise("changed")})
    assert convert_and_get_mtimes().keys().isdisjoint(first)


def test_bad_images_are_all_reported_and_skip_reuses_finished_shards(source, tmp_path):
    write_files(
        source,
        {"cat/empty.png": b"", "dog/partial.jpg": encode_image(create_noise(0), "JPEG")[:-40]},
    )
    write_files(source, {"test/good.png": create_noise(1), "test/text.jpg": "<html>"})
    Path(source, "cat/dangling.png").symlink_to(tmp_path / "missing")
    output = tmp_path / "out"
    with pytest.raises(UserError, match="4 images are bad") as error:
        convert(source, str(output))
    for line in (
        "cat/empty.png: empty file",
        "dog/partial.jpg: truncated",
        "cat/dangling.png: unreadable",
    ):
        assert line in str(error.value)
    with pytest.raises(UserError, match="part of a conversion"):
        open_dataset(str(output))
    mtimes = {path: path.stat().st_mtime_ns for path in output.glob("*tfrecord*")}
    dataset = open_dataset(convert(source, str(output), on_bad_image="skip"))
    assert {path: path.stat().st_mtime_ns for path in output.glob("*tfrecord*")} == mtimes
    assert sum(split.example_count for split in dataset.splits.values()) == 41
    assert dataset.splits["test"].skipped_ids == ("test/text.jpg",)
    with pytest.raises(UserError, match="4 images are bad"):
        convert(source, str(output))


def test_convert_rejects_source_with_only_bad_images(tmp_path):
    source = write_files(tmp_path / "source", {"a/1.png": b"x", "b/1.png": b"y"})
    with pytest.raises(UserError, match="train would be empty"):
        convert(source, on_bad_image="skip")


def test_single_color_image_makes_gray_dataset_rgb(tmp_path):
    files = {f"{n % 2}/{n}.png": create_noise(n, (8, 8)) for n in range(200)}
    assert convert_and_open(write_files(tmp_path, files)).image.channels == 1
    stored = read_split(convert_and_open(write_files(tmp_path, ["1/color.png"])), "train")
    assert (stored["1/color.png"][0] == create_noise("1/color.png")).all()
    assert (stored["0/0.png"][0] == create_noise(0, (8, 8))[..., None]).all()


def test_jpeg_of_stored_size_is_not_reencoded(tmp_path):
    unchanged, large = (encode_image(create_noise(0, (side, side, 3)), "JPEG") for side in (16, 32))
    source = write_files(tmp_path, {"a/unchanged.jpg": unchanged, "b/large.jpg": large})
    dataset = convert_and_open(source, image_size=16, encoding="compressed")
    stored = b"".join(Path(shard.path).read_bytes() for shard in dataset.splits["train"].shards)
    assert unchanged in stored
    assert read_split(dataset, "train")["b/large.jpg"][0].shape == (16, 16, 3)


def test_audit_reports_duplicates(tmp_path):
    files = {"train/a/1.png": 1, "train/b/2.png": 1, "train/a/3.png": 3, "val/a/4.png": 3}
    findings = get_findings(
        convert_and_open(
            write_files(tmp_path, {name: create_noise(n) for name, n in files.items()})
        )
    )
    assert len(findings["sets of exact duplicates"]) == 2
    assert findings["duplicates across splits"] == ["train/a/3.png = val/a/4.png"]
    assert findings["duplicates whose labels disagree"] == ["train/a/1.png = train/b/2.png"]


def test_output_inside_source_is_excluded_from_listing(source):
    first = read_files(convert(source, f"{source}/shards"))
    assert read_files(convert(source, f"{source}/shards")) == first


def test_open_dataset_rejects_newer_format_version(source):
    directory = Path(convert(source))
    (manifest,) = directory.glob("shardline-*.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="Upgrade Shardline"):
        open_dataset(str(directory))


@pytest.mark.parametrize("preamble", ["", "sys.modules['jax'] = sys"], ids=["fork", "fresh"])
def test_script_without_main_guard_converts_without_tensorflow(source, tmp_path, preamble):
    script = f"""import sys
{preamble}
from image_shards.convert import convert
print("ran")
convert({source!r}, {str(tmp_path / "out")!r}, workers=2)
assert "tensorflow" not in sys.modules"""
    write_files(tmp_path, {"script.py": script})
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"]) == b"ran\n"
    assert open_dataset(str(tmp_path / "out")).splits["train"].example_count == 36


def test_tiff_stack_is_rejected_unless_first_page_is_requested(source):
    pages = [Image.fromarray(create_noise(n)) for n in range(2)]
    preview = pages[0].resize((4, 4))
    write_files(
        source, {"cat/preview.tif": encode_image(pages[1], "TIFF", append_images=[preview])}
    )
    write_files(source, {"cat/stack.tif": encode_image(pages[0], "TIFF", append_images=pages[1:])})
    with pytest.raises(UserError, match=r"several pages: cat/stack\.tif.*--pages=first"):
        convert(source)
    stored = read_split(convert_and_open(source, pages="first"), "train")
    assert (stored["cat/stack.tif"][0] == create_noise(0)).all()
