import shutil
from pathlib import Path

import pytest

from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.loading import get_fold_count, is_tfrecord_data, open_dataset
from image_shards.sample import get_sample_path
from tests.image_shards.helpers import read_labels, write_files


def create_source(directory, classes=("cat", "dog")):
    return write_files(
        directory, [f"{label}/{directory.name}{n}.png" for label in classes for n in range(10)]
    )


def test_bundled_sample_is_small_and_gets_validation_split():
    dataset = open_dataset(get_sample_path())
    assert Path(get_sample_path()).stat().st_size <= 2_000_000
    assert dataset.classes[:2] == ("T-shirt/top", "Trouser")
    assert {name: split.example_count for name, split in dataset.splits.items()} == {
        "train": 4680,
        "validation": 520,
    }


def test_source_is_converted_once_for_each_image_size(tmp_path):
    source = create_source(tmp_path)
    small = open_dataset(source, image_size=4)
    shard = Path(small.splits["train"].shards[0].path)
    mtime = shard.stat().st_mtime_ns
    assert (small.image.height, open_dataset(source).image.height) == (4, 8)
    assert open_dataset(source, image_size=4) == small
    assert shard.stat().st_mtime_ns == mtime
    assert is_tfrecord_data(str(shard.parent))
    assert not is_tfrecord_data(source)


def test_copy_in_subdirectory_has_same_fingerprint(tmp_path):
    directory = convert(create_source(tmp_path / "a"))
    shutil.copytree(directory, tmp_path / "kaggle/input/shards")
    assert open_dataset(str(tmp_path / "kaggle")).fingerprint == open_dataset(directory).fingerprint


def test_non_image_files_do_not_change_fingerprint(tmp_path):
    fingerprint = open_dataset(create_source(tmp_path)).fingerprint
    write_files(tmp_path, {"notes.ipynb": "{}", "dataset_info.json": "{}"})
    assert open_dataset(str(tmp_path)).fingerprint == fingerprint


def test_open_dataset_reports_missing_shard(tmp_path):
    directory = convert(create_source(tmp_path))
    next(Path(directory).glob("train-*")).unlink()
    with pytest.raises(UserError, match=r"train-.* is missing"):
        open_dataset(directory)


@pytest.mark.parametrize("is_converted", [True, False])
def test_each_example_is_held_out_by_exactly_one_fold(tmp_path, is_converted):
    data = convert(create_source(tmp_path), folds=5) if is_converted else create_source(tmp_path)
    validation_ids = []
    for fold in range(get_fold_count(data)):
        labels = read_labels(open_dataset(data, fold=fold))
        assert sorted(labels["validation"].values()) == ["cat", "cat", "dog", "dog"]
        assert len(labels["train"].keys() - labels["validation"].keys()) == 16
        validation_ids += labels["validation"]
    assert len(set(validation_ids)) == 20
    with pytest.raises(UserError, match="folds 0 to 4"):
        open_dataset(data, fold=5)


def test_fold_is_rejected_for_shards_converted_without_folds(tmp_path):
    with pytest.raises(UserError, match="--folds=5"):
        open_dataset(convert(create_source(tmp_path)), fold=0)


def test_datasets_merge_only_with_equal_classes_and_image_spec(tmp_path):
    first, second = create_source(tmp_path / "a"), create_source(tmp_path / "b")
    assert open_dataset([first, second]).splits["train"].example_count == 36
    with pytest.raises(UserError, match="has the classes cat, fox"):
        open_dataset([first, create_source(tmp_path / "c", ("cat", "fox"))])
    with pytest.raises(UserError, match="stored at 4x4x3"):
        open_dataset([first, convert(second, image_size=4)])
    with pytest.raises(UserError, match="listed twice"):
        open_dataset([first, first])
