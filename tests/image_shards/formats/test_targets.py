"""Converts float targets and masks, and reads them with TFDS, the record index and the loader."""

import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from image_shards.conversion import converter
from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.formats.targets import create_target_codec, get_target_codec
from image_shards.imaging.overlay import PALETTE
from image_shards.loading import open_dataset
from image_shards.readers.record_index import load_index
from pipeline.data.loader import Loader
from tests.image_shards.helpers import convert_and_open, create_noise, read_labels, write_files
from tools.describe import describe


@pytest.fixture
def convert_vectors(tmp_path, monkeypatch):
    """Converts one image for each row of targets, independently of how tables are parsed."""

    def convert_rows(rows, classes, task="regression", has_soft_labels=False, **options):
        def set_targets(source, _):
            source.task, source.classes, source.has_soft_labels = task, classes, has_soft_labels
            source.examples = [
                e._replace(target=row, split="train" if row else "test")
                for e, row in zip(sorted(source.examples), rows, strict=True)
            ]

        source = write_files(tmp_path / "vectors", [f"{n:03}.png" for n in range(len(rows))])
        with monkeypatch.context() as patch:
            patch.setattr(converter, "apply_task", set_targets)
            return convert(source, **options)

    return convert_rows


def load_labels(dataset, split_name):
    batch = next(Loader(dataset, split_name, dataset.image).iterate_in_order(999, ["id", "label"]))
    return batch["label"][np.argsort(batch["id"])]


def test_regression_targets_reach_tfds_and_loader_as_float32(convert_vectors):
    import tensorflow_datasets as tfds

    rows = [(-1.0, 0.1), (2e9, math.nan), (0.0, -3.5), None]
    directory = convert_vectors(rows, ("price", "age"), validation_fraction=0)
    expected = np.array([row or (math.nan,) * 2 for row in rows], np.float32)
    examples = tfds.builder_from_directory(directory).as_dataset(split="all").as_numpy_iterator()
    tfds_labels = np.stack([e["label"] for e in sorted(examples, key=lambda e: e["id"])])
    np.testing.assert_array_equal(tfds_labels, expected, strict=True)
    dataset = open_dataset(directory)
    assert (dataset.task, dataset.classes) == ("regression", ("price", "age"))
    assert [split.is_labeled for split in dataset.splits.values()] == [True, False]
    np.testing.assert_array_equal(load_labels(dataset, "train"), expected[:3], strict=True)


def test_regression_folds_are_stratified_by_quantile(convert_vectors):
    values = np.random.default_rng(0).lognormal(0, 2, 200).astype(np.float32)
    directory = convert_vectors(list(zip(values.tolist())), ("price",), folds=5)
    deciles = np.quantile(values, np.linspace(0, 1, 11)[1:-1])
    for fold in range(5):
        labels = list(read_labels(open_dataset(directory, fold=fold))["validation"].values())
        assert np.bincount(np.digitize(np.ravel(labels), deciles)).tolist() == [4] * 10


def test_regression_strata_keep_equal_grades_together_and_separate_unknown_values():
    rows = [(0.0,)] * 70 + [(1.0,)] * 20 + [(math.nan,)] * 10
    strata = create_target_codec("regression", ("grade",)).compute_strata(rows)
    assert [len(set(strata[a:b])) for a, b in [(0, 70), (70, 90), (90, 100), (0, 100)]] == [
        1,
        1,
        1,
        3,
    ]


def test_describe_reports_range_mean_and_standard_deviation(convert_vectors, tmp_path):
    rows = [(2.0, 1.0), (4.0, math.nan), (9.0, 3.0)]
    directory = convert_vectors(rows, ("price", "age"), validation_fraction=0)
    lines = describe(directory, preview=str(tmp_path / "grid.png")).splitlines()
    assert "Targets (2): price, age" in lines
    assert "Target price in train: 2 to 9, mean 5, standard deviation 2.944 (3 values)" in lines
    assert "Target age in train: 1 to 3, mean 2, standard deviation 1 (2 values)" in lines


def test_target_outside_float32_range_is_rejected(convert_vectors):
    with pytest.raises(UserError, match=r"'price' has the value 1e\+39"):
        convert_vectors([(1.0,), (1e39,)], ("price",))


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_split_with_soft_labels_delivers_hard_labels_as_one_hot(convert_vectors, tmp_path, task):
    rows = [(0.25, 0.75), (0.5, 0.5)]
    soft = convert_vectors(rows, ("a", "b"), task, has_soft_labels=True, validation_fraction=0)
    names = ["train/a/1.png", "train/b/2.png", "val/a/3.png", "val/b/4.png"]
    dataset = open_dataset([convert(write_files(tmp_path / "hard", names), task=task), soft])
    expected = np.array([*rows, (1, 0), (0, 1)], np.float32)
    np.testing.assert_array_equal(load_labels(dataset, "train"), expected, strict=True)
    assert load_labels(dataset, "validation").dtype == np.int32


def test_integer_features_decode_as_regression_targets():
    codec = create_target_codec("regression", ("grade",))
    layout = replace(codec.create_layout(is_raw=True), label_dtype="int64")
    np.testing.assert_array_equal(
        codec.decode_labels([[-1], [], [4]], layout), [[-1], [np.nan], [4]]
    )
    with pytest.raises(ValueError, match="record 2 has 2 labels, expected 1"):
        codec.decode_labels([[1], [1, 2]], layout)


@pytest.mark.parametrize("encoding", ["raw", "compressed"])
def test_segmentation_records_keep_original_image_size(tmp_path, encoding):
    sizes = {"0": (20, 300), "1": (31, 17), "2": (8, 8)}
    files = {f"images/{name}.png": create_noise(name, size) for name, size in sizes.items()}
    files |= {f"masks/{name}.png": create_noise(name, size) % 2 for name, size in sizes.items()}
    dataset = convert_and_open(write_files(tmp_path, files), image_size=8, encoding=encoding)
    (shard,) = dataset.splits["train"].shards
    index = load_index(shard, shard.path, get_target_codec(dataset, "train"), use_cache=True)
    names = [example_id.removesuffix(".png")[-1] for example_id in index.decode_ids()]
    assert dict(zip(names, map(tuple, index.source_sizes.tolist()), strict=True)) == sizes


def test_preview_blends_mask_with_class_color(tmp_path):
    files = {f"images/{n}.png": np.full((8, 8), 100 + n, np.uint8) for n in range(2)}
    files |= {f"masks/{n}.png": np.full((8, 8), n, np.uint8) for n in range(2)}
    directory = convert(write_files(tmp_path / "source", files), validation_fraction=0)
    describe(directory, preview=str(tmp_path / "grid.png"))
    with Image.open(tmp_path / "grid.png") as grid:
        cell_colors = {grid.getpixel((64 + 128 * column, 64)) for column in range(2)}
    assert cell_colors == {tuple(50 + color // 2) for color in PALETTE[:2]}
