import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from image_shards.errors import UserError
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    read_labels,
    read_split,
)


def write_parquet(path, features=None, **columns):
    images = [{"bytes": encode_image(create_noise(n)), "path": f"{n}.png"} for n in range(2)]
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table({"image": images, **columns}, metadata=metadata), path)


def test_embedded_images_take_class_names_from_the_schema(tmp_path):
    features = {"kind": {"_type": "ClassLabel", "names": ["z", "unseen", "a"]}}
    write_parquet(tmp_path / "data/train-00000.parquet", features, kind=[2, 0], site=["p", "q"])
    write_parquet(tmp_path / "data/test-00000.parquet", features, kind=[-1, -1], site=["p", "q"])
    dataset = convert_and_open(tmp_path)
    assert dataset.classes == ("z", "unseen", "a")
    expected = {"train": {"0.png": "a", "1.png": "z"}, "test": {"0.png": None, "1.png": None}}
    assert read_labels(dataset) == expected
    assert np.array_equal(read_split(dataset, "train")["1.png"][0], create_noise(1))


def test_second_image_column_gives_masks(tmp_path):
    masks = create_noise(0, (2, 8, 8)) % 3
    write_parquet(tmp_path / "d.parquet", annotation=list(map(encode_image, masks)))
    assert np.array_equal(read_labels(convert_and_open(tmp_path))["train"]["1.png"], masks[1])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"objects": [{"bbox": [[1, 2, 3, 4]]}] * 2}, "object detection"),
        ({"text": ["a small cat", "a large dog"]}, "captions"),
    ],
)
def test_unsupported_targets_are_rejected_by_name(tmp_path, columns, message):
    write_parquet(tmp_path / "train.parquet", **columns)
    with pytest.raises(UserError, match=message):
        convert_and_open(tmp_path)


def test_several_subsets_are_not_merged(tmp_path):
    for subset in ("cropped", "full"):
        write_parquet(tmp_path / subset / "train.parquet", label=[0, 1])
    with pytest.raises(UserError, match="more than one dataset: cropped, full"):
        convert_and_open(tmp_path)
