import math
import re

import numpy as np
import pytest

from image_shards.errors import UserError
from image_shards.loading import get_fold_count, open_dataset
from image_shards.utils.console import logger
from pipeline.data.loader import Loader
from tests.image_shards.helpers import create_noise, encode_image, write_files
from tests.image_shards.readers.external.helpers import encode_records

JPEG = encode_image(create_noise(0, (16, 16, 3)), "JPEG")


def get_layout(dataset, split="train"):
    return dataset.splits[split].shards[0].layout


def test_petals_layout_gives_splits_keys_and_image_size(tmp_path):
    labeled_records = encode_records({"image": JPEG, "id": b"x", "class": n} for n in (0, 3, 1))
    files = {
        "train/00-16x16-3.tfrec": labeled_records,
        "val/00-16x16-3.tfrec": labeled_records,
        "test/00-16x16-1.tfrec": encode_records([{"image": JPEG, "id": b"y"}]),
    }
    dataset = open_dataset(write_files(tmp_path / "jpeg-16", files))
    assert dataset.classes == ("0", "1", "2", "3")
    assert {name: (s.example_count, s.is_labeled) for name, s in dataset.splits.items()} == {
        "train": (3, True),
        "validation": (3, True),
        "test": (1, False),
    }
    assert (get_layout(dataset).id_key, get_layout(dataset).label_keys) == ("id", ("class",))
    assert dataset.image.height == 16
    assert open_dataset(str(tmp_path), image_size=8).image.height == 8
    write_files(tmp_path / "jpeg-32", files)
    with pytest.raises(UserError, match="jpeg-16, jpeg-32"):
        open_dataset(str(tmp_path))


def test_melanoma_has_whole_shard_folds_and_placeholder_labels(tmp_path):
    def encode_shard(*targets):
        return encode_records(
            {"image": JPEG, "image_name": b"x", "sex": 1, "target": t} for t in targets
        )

    files = {f"train{n:02d}-2.tfrec": encode_shard(0, 1) for n in range(15)}
    data = write_files(tmp_path, files | {"test00-2.tfrec": encode_shard(0, 0)})
    assert not open_dataset(data).splits["test"].is_labeled
    assert (get_fold_count(data), get_fold_count(data, folds=3)) == (5, 3)
    validation_paths = [
        s.path for k in range(5) for s in open_dataset(data, fold=k).splits["validation"].shards
    ]
    assert len(validation_paths) == len(set(validation_paths)) == 15
    assert open_dataset(data, fold=0).splits["train"].example_count == 24


def test_ranzcr_has_a_key_for_each_label(tmp_path):
    rows = ({"image": JPEG, "StudyInstanceUID": b"1.2", "CVC": n, "ETT": 1} for n in (0, 1))
    dataset = open_dataset(write_files(tmp_path, {"00-2.tfrec": encode_records(rows)}))
    assert (dataset.task, dataset.classes) == ("multi_label", ("CVC", "ETT"))
    assert get_layout(dataset).id_key == "StudyInstanceUID"


def test_imagenet_counts_from_one_and_slim_from_zero(tmp_path):
    rows = [
        {
            "image/encoded": JPEG,
            "image/class/label": n,
            "image/class/text": text,
            "image/height": 16,
        }
        for n, text in ((1, b"tench"), (2, b"goldfish"))
    ]
    data = write_files(tmp_path, {"train-00000-of-00001": encode_records(rows)})
    dataset = open_dataset(data)
    assert (dataset.classes, get_layout(dataset).label_base) == (("tench", "goldfish"), 1)
    assert open_dataset(data, label_base=0).classes == ("0", "tench", "goldfish")
    dataset = open_dataset(write_files(tmp_path, {"labels.txt": "0:daisy\n1:rose\n2:tulip\n"}))
    assert (dataset.classes, get_layout(dataset).label_base) == (("daisy", "rose", "tulip"), 0)


def test_ambiguous_label_error_names_the_candidates_and_the_flag(tmp_path):
    rows = ({"jpeg": JPEG, "age": 40 + n, "grade": n} for n in range(3))
    data = write_files(tmp_path, {"data.tfrecord": encode_records(rows)})
    with pytest.raises(UserError, match=r"age, grade.*--label_key"):
        open_dataset(data)
    assert open_dataset(f"{data}/data.tfrecord", label_key=["grade"]).classes == ("0", "1", "2")
    with pytest.raises(UserError, match="No record"):
        open_dataset(data, label_key=["typo"])


def test_truncated_file_raises_on_opening(tmp_path):
    data = write_files(
        tmp_path, {"00-2.tfrec": encode_records([{"image": JPEG, "class": 0}] * 2)[:-9]}
    )
    with pytest.raises(UserError, match=r"record 2 is (cut short|truncated)"):
        open_dataset(data)


@pytest.mark.parametrize(
    ("name", "indices", "expected"),
    [
        ("plants_validation_{:05}-of-00005.tfrecord", [0, 1], "3 of the 5 .*_00002-of-00005"),
        ("train-{}-of-3", [1, 3], "1 of the 3 .*train-2-of-3"),
        ("train-{}-of-3", [1, 2, 3], None),
    ],
)
def test_missing_shards_are_reported_once(tmp_path, monkeypatch, name, indices, expected):
    monkeypatch.setattr(logger, "warning", (warnings := []).append)
    shard = encode_records([{"image": JPEG, "label": 0}])
    data = write_files(tmp_path, {name.format(index): shard for index in indices})
    for _ in range(2):
        (split,) = open_dataset(data).splits.values()
    assert split.example_count == len(indices)
    assert [bool(re.match(expected, text)) for text in warnings] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("rows", "options", "task", "classes"),
    [
        ([{"target": -1.5}, {"target": 2.25}], {}, "regression", ("target",)),
        ([{"label": [0.5, 7.0]}, {"label": [math.nan, 1.0]}], {}, "regression", ("0", "1")),
        ([{"x": 0.5, "y": 3}], {"label_key": ["x", "y"]}, "regression", ("x", "y")),
        (
            [{"age": -3}, {"age": 40}],
            {"conversion": {"task": "regression"}},
            "regression",
            ("age",),
        ),
        ([{"label": 0.0}, {"label": 1.0}], {}, "single_label", ("0", "1")),
    ],
)
def test_numeric_targets_are_read_in_their_own_units(tmp_path, rows, options, task, classes):
    records = encode_records({"image": JPEG} | row for row in rows)
    dataset = open_dataset(write_files(tmp_path, {"train.tfrec": records}), **options)
    assert (dataset.task, dataset.classes) == (task, classes)
    (batch,) = Loader(dataset, "train", dataset.image).iterate_in_order(8, ["label"])
    assert batch["label"].dtype == (np.float32 if task == "regression" else np.int32)
    expected = np.ravel([list(row.values()) for row in rows])
    np.testing.assert_equal(batch["label"].ravel(), expected)


def test_fractional_labels_are_refused_as_classes(tmp_path):
    data = write_files(tmp_path, {"a.tfrec": encode_records([{"image": JPEG, "label": 0.5}])})
    with pytest.raises(UserError, match=r"--task is single_label, but .* are regression"):
        open_dataset(data, conversion={"task": "single_label"})
