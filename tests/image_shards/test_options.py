import numpy as np
import pytest

from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.loading import open_dataset
from tests.image_shards.helpers import write_files


@pytest.fixture
def source(tmp_path):
    return write_files(
        tmp_path / "source", [f"{label}/{n}.png" for label in "ab" for n in range(5)]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": "centre"}, "--resize 'centre'. Choose from: crop, pad, stretch"),
        ({"encoding": "RAW"}, "--encoding 'RAW'. Choose from: raw, compressed"),
        ({"on_bad_image": "ignore"}, "--on_bad_image 'ignore'. Choose from: fail, skip"),
        ({"task": "detection"}, "--task 'detection'"),
        ({"imagesize": 8}, "Unknown option 'imagesize'"),
        ({"image_size": 8.5}, r"image_size must be of type str \| int, not 8.5"),
        ({"image_size": "8,8"}, "must be N or HxW"),
        ({"image_size": "8x0"}, "at least 1 and at most 8192, not 0"),
        ({"folds": "2"}, "folds must be of type int"),
        ({"seed": True}, "seed must be of type int"),
        ({"validation_fraction": float("nan")}, "not nan"),
        ({"label_column": ["a", 1]}, "label_column must be of type"),
        ({"intensity_range": "9,3"}, "LOW below HIGH"),
        ({"beam_options": "--flag"}, "beam_options must be of type"),
        ({"workers": -1}, "--workers must be at least 1"),
    ],
)
def test_convert_rejects_invalid_options_without_creating_output(
    source, tmp_path, options, message
):
    with pytest.raises(UserError, match=message):
        convert(source, str(tmp_path / "output"), **options)
    assert not (tmp_path / "output").exists()


def test_open_dataset_rejects_invalid_resize(source):
    with pytest.raises(UserError, match="--resize 'centre'"):
        open_dataset(convert(source), resize="centre")


def test_convert_accepts_paths_numpy_numbers_and_none(source, tmp_path):
    output = convert(tmp_path / "source", tmp_path / "output", image_size=np.int64(4), folds=None)
    assert open_dataset(output).fingerprint == open_dataset(source, image_size=4).fingerprint
