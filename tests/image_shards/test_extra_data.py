import numpy as np
import pytest

from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.extra_data import add_training_data
from image_shards.loading import open_dataset
from pipeline.planning.datasets import open_training_data
from pipeline.predict import predict
from pipeline.runs.directory import read_config
from pipeline.train import train
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    read_labels,
    read_split,
    write_files,
)

NAMES = [f"{label}/{n}.png" for label in ("cat", "dog", "label") for n in range(6)]


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "main", NAMES)


def read_added_targets(dataset, path):
    extended = add_training_data(dataset, [str(path)])
    assert extended.fingerprint != dataset.fingerprint
    original_ids = read_labels(dataset)["train"]
    return {k: v for k, v in read_labels(extended)["train"].items() if k not in original_ids}


def write_table(directory, text, table_name="photos/predictions.csv"):
    write_files(directory, ["photos/a.png", "photos/b.png"])
    return write_files(directory, {table_name: text}) + "/" + table_name


@pytest.mark.parametrize("table_name", ["photos/predictions.csv", "test_predictions.csv"])
def test_table_with_subset_of_classes_is_added_to_train(source, tmp_path, table_name):
    table = write_table(tmp_path, "id,label\na.png,label\nb.png,dog\n", table_name)
    assert read_added_targets(open_dataset(source), table) == {"a.png": "label", "b.png": "dog"}


def test_probability_columns_are_reordered_into_soft_labels(source, tmp_path):
    text = "id,label,probability_label,cat\na.png,cat,0.25,0.75\nb.png,label,1,0\n"
    targets = read_added_targets(open_dataset(source), write_table(tmp_path, text))
    assert targets == {"a.png": (0.75, 0, 0.25), "b.png": (0, 0, 1)}


def test_multi_label_table_keeps_empty_label_set(source, tmp_path):
    table = write_table(tmp_path, "id,label\na.png,dog cat\nb.png,\n")
    targets = read_added_targets(open_dataset(convert(source, task="multi_label")), table)
    assert targets == {"a.png": {"cat", "dog"}, "b.png": set()}


def test_missing_regression_target_is_nan(source, tmp_path):
    rows = "".join(f"{name},{n}.5,{n}\n" for n, name in enumerate(NAMES))
    write_files(source, {"train.csv": "id,price,age\n" + rows})
    dataset = convert_and_open(source, task="regression", label_column=["price", "age"])
    targets = read_added_targets(dataset, write_table(tmp_path, "id,age\na.png,7.5\nb.png,-1\n"))
    np.testing.assert_array_equal(
        [targets["a.png"], targets["b.png"]], [[np.nan, 7.5], [np.nan, -1]]
    )


def test_run_lengths_and_mask_files_use_class_indices_of_dataset(tmp_path):
    files = {f"images/{n}.png": create_noise(n) for n in range(3)}
    files |= {f"masks/{n}.png": np.full((8, 8), 85 * n, np.uint8) for n in range(3)}
    dataset = convert_and_open(write_files(tmp_path / "main", files))
    assert dataset.classes == ("0", "85", "170")
    expected = np.zeros((8, 8), np.uint8)
    expected[:, 1] = 2
    table = write_table(tmp_path, "id,label,rle\na.png,170,9 8\nb.png,170,\n")
    masks = read_added_targets(dataset, table)
    np.testing.assert_array_equal([masks["a.png"], masks["b.png"]], [expected, expected * 0])
    files = {"images/x.png": create_noise("x"), "masks/x.png": expected}
    (mask,) = read_added_targets(dataset, write_files(tmp_path / "indices", files)).values()
    np.testing.assert_array_equal(mask, expected)


def test_source_is_converted_to_size_and_channels_of_dataset(tmp_path):
    gray = {name: create_noise(name, (6, 6)) for name in NAMES}
    dataset = convert_and_open(write_files(tmp_path / "gray", gray))
    extra = write_files(tmp_path / "extra", ["train/dog/a.png", "train/cat/c.png", "val/cat/b.png"])
    examples = read_split(add_training_data(dataset, [extra]), "train")
    assert len(examples) == len(NAMES) + 3
    assert (examples["val/cat/b.png"][0].shape, examples["val/cat/b.png"][1]) == ((6, 6, 1), "cat")


def test_shards_are_added_only_with_equal_classes_and_size(source, tmp_path):
    dataset = open_dataset(source)
    extra = write_files(tmp_path / "extra", [name.replace("/", "/x") for name in NAMES])
    assert len(read_added_targets(dataset, convert(extra))) == len(NAMES)
    with pytest.raises(UserError, match="stored at 4x4x3"):
        add_training_data(dataset, [convert(extra, image_size=4)])
    with pytest.raises(UserError, match="pass their source instead"):
        add_training_data(dataset, [convert(write_files(tmp_path / "two", NAMES[:12]))])


def test_unknown_class_unlabeled_images_and_ambiguous_directory_are_rejected(source, tmp_path):
    dataset = open_dataset(source)
    with pytest.raises(UserError, match="has fox, but the main data has only cat, dog, label"):
        add_training_data(dataset, [write_table(tmp_path, "id,label\na.png,fox\nb.png,cat\n")])
    with pytest.raises(UserError, match=r"No image in .* has a label"):
        add_training_data(dataset, [write_files(tmp_path / "other", ["a.png", "b.png"])])
    with pytest.raises(UserError, match="each of other/, photos/"):
        add_training_data(dataset, [write_table(tmp_path, "id,label\na.png,cat\n", "p.csv")])


def test_predicted_probabilities_train_a_fold_without_entering_validation(source, tmp_path):
    options = {"model": "tests.pipeline.helpers:build_linear_model", "steps": 2, "batch_size": 4}
    train(source, tmp_path / "teacher", fold=0, **options)
    photos = write_files(tmp_path / "photos", [f"p{n}.png" for n in range(7)])
    table = predict(tmp_path / "teacher", photos, tmp_path / "predictions.csv", probabilities=True)
    train(source, tmp_path / "student", fold=0, extra_train_data=table, **options)
    teacher, student = (read_config(str(tmp_path / name)) for name in ("teacher", "student"))
    plain, extended = (
        open_training_data([source], config.settings.to_options(), config)
        for config in (teacher, student)
    )
    assert extended.fingerprint == student.data_fingerprint
    assert extended.splits["validation"] == plain.splits["validation"]
    assert extended.splits["train"].example_count == plain.splits["train"].example_count + 7
    assert extended.splits["train"].has_soft_labels
