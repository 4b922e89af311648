"""Reads the converter's output with TFDS and TensorFlow, as independent references."""

import pickle

import numpy as np
import pytest

from image_shards.convert import convert
from image_shards.loading import open_dataset
from tests.image_shards.helpers import create_noise, encode_image, read_split, write_files

NAMES = [f"{label}/{n}.png" for label in ("cat", "dog") for n in range(50)]
TABLE = "id,labels\n" + "".join(f"{n},{['a', 'b', 'a b'][n % 3]}\n" for n in range(6))
SOURCES = {
    "single_label": {name: create_noise(name) for name in NAMES[45:55]}
    | {
        "test/x.webp": encode_image(create_noise(0), "WEBP"),
        "test/y.gif": encode_image(create_noise(1), "GIF"),
    },
    "multi_label": {f"{n}.png": create_noise(n, (8, 8)) for n in range(6)} | {"train.csv": TABLE},
    "segmentation": {f"images/{n}.png": create_noise(n) for n in range(6)}
    | {f"masks/{n}.png": create_noise(n, (8, 8)) % 3 for n in range(6)},
}


@pytest.fixture
def tfds():
    import tensorflow_datasets

    return tensorflow_datasets


def test_builder_supports_conversion_split_slicing_and_pickling(tfds, tmp_path, monkeypatch):
    from image_shards.builder import ImageShards

    monkeypatch.setenv("HOME", str(tmp_path))
    builder = ImageShards(
        data_dir="~/out", source=write_files(tmp_path / "in", NAMES), image_size=4
    )
    assert isinstance(builder, tfds.core.GeneratorBasedBuilder)
    builder.download_and_prepare()
    for instance in (
        builder,
        ImageShards(data_dir=tmp_path / "out"),
        pickle.loads(pickle.dumps(builder)),
    ):
        assert instance.info.features["label"].names == ["cat", "dog"]
        assert instance.info.splits["validation"].num_examples == 10
    pairs = list(builder.as_dataset(split="train[:10%]", as_supervised=True))
    assert [image.shape for image, _ in pairs] == [(4, 4, 3)] * 9
    write_files(tmp_path / "in", ["cat/new.png"])
    builder.download_and_prepare()
    assert len(list(builder.as_dataset(split="all"))) == 101


@pytest.mark.parametrize("encoding", ["raw", "compressed"])
@pytest.mark.parametrize("task", SOURCES)
def test_stock_tfds_reads_the_same_examples(tfds, tmp_path, task, encoding):
    directory = convert(
        write_files(tmp_path, SOURCES[task]), encoding=encoding, validation_fraction=0
    )
    dataset = open_dataset(directory)
    assert dataset.task == task
    expected = {k: v for split in dataset.splits for k, v in read_split(dataset, split).items()}
    for example in (
        tfds.builder_from_directory(directory).as_dataset(split="all").as_numpy_iterator()
    ):
        pixels, target = expected.pop(example["id"].decode())
        assert np.array_equal(example["image"], pixels)
        if task == "segmentation":
            assert np.array_equal(example["mask"][..., 0], target)
        elif task == "multi_label":
            assert example["label"].tolist() == [name in target for name in dataset.classes]
        else:
            assert example["label"] == (dataset.classes.index(target) if target else -1)
    assert not expected


@pytest.mark.parametrize("label", ["label", "image/class/label"])
def test_open_dataset_reads_dataset_prepared_by_tfds(tfds, tmp_path, label):
    def create_examples(labels):
        return [
            (n, {"photo": create_noise(n), label: y, "file_name": f"{n}"})
            for n, y in enumerate(labels)
        ]

    features = {
        "photo": tfds.features.Image(),
        label: tfds.features.ClassLabel(names=["cat", "dog"]),
        "file_name": tfds.features.Text(),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name="pets",
        version="1.0.0",
        data_dir=tmp_path,
        features=tfds.features.FeaturesDict(features),
        split_datasets={
            "train": create_examples([0, 1, 1]),
            "val": create_examples([1]),
            "test": create_examples([-1]),
        },
    )
    dataset = open_dataset(str(tmp_path), image_size=6)
    assert (dataset.classes, dataset.image.height) == (("cat", "dog"), 6)
    assert dataset.splits["train"].shards[0].layout.id_key == "file_name"
    assert {name: (s.example_count, s.is_labeled) for name, s in dataset.splits.items()} == {
        "train": (3, True),
        "validation": (1, True),
        "test": (1, False),
    }
