"""With default settings, `predict` and `evaluate` lose no image and overwrite no file."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from image_shards.convert import convert
from image_shards.errors import UserError
from pipeline.evaluate import evaluate
from pipeline.predict import predict
from pipeline.train import train
from tests.image_shards.helpers import create_noise, encode_image, write_files
from tests.pipeline import helpers


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def train_run(directory, classes, **options):
    source = helpers.write_class_directories(
        directory / "source", classes, train=40, validation=8, test=6
    )
    convert(str(source), str(directory / "shards"))
    train(directory / "shards", directory / "run", model=helpers.LINEAR_MODEL, steps=60, **options)
    return directory


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    """Holds `source`, `shards`, and a `run` whose metric is AUC."""
    return train_run(tmp_path_factory.mktemp("binary"), ("0", "1"), metric="auc")


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    """Holds `source` with 10x30 images, and a `run` on padded 16x16 squares."""
    directory, mask = tmp_path_factory.mktemp("masks"), np.zeros((10, 30), np.uint8)
    mask[:5, :15] = 1
    for index in range(12):
        image = mask[..., None] * 200 + create_noise(index, (10, 30, 3)) // 8
        write_files(
            directory / "source", {f"images/{index}.png": image, f"masks/{index}.png": mask}
        )
    convert(str(directory / "source"), str(directory / "shards"), image_size=16, resize="pad")
    options = {"steps": 100, "learning_rate": 0.1, "augment": "none"}
    train(
        directory / "shards",
        directory / "run",
        model="tests.pipeline.helpers:build_per_pixel_model",
        **options,
    )
    return directory


def predict_submission(run, data, directory, sample, **options):
    write_files(directory, {"sample.csv": sample})
    options["sample_submission"] = directory / "sample.csv"
    return read_rows(predict(run, data, directory / "out.csv", **options))[1:]


def test_predict_names_every_unreadable_image_and_writes_nothing(binary, tmp_path):
    bad_files = {f"{index}.png": b"\x89PNG" for index in range(0, 600, 50)}
    data = write_files(
        tmp_path / "data", {f"{index}.png": create_noise(0) for index in range(600)} | bad_files
    )
    with pytest.raises(UserError, match=r"(?s)12 of the images.*--on_bad_image=skip") as raised:
        predict(binary / "run", data, tmp_path / "p.csv")
    assert all(f"\n  {name}: " in str(raised.value) for name in bad_files)
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.parametrize(("data", "on_bad_image"), [("source", "skip"), ("shards", None)])
def test_skipped_image_has_no_label_except_in_a_submission(
    binary, tmp_path, capsys, data, on_bad_image
):
    source = shutil.copytree(binary / "source", tmp_path / "source")
    write_files(source, {"test/1/test3.png": b""})
    convert(str(source), str(tmp_path / "shards"), on_bad_image="skip")
    run, data, options = binary / "run", tmp_path / data, {"on_bad_image": on_bad_image}
    capsys.readouterr()
    output = predict(run, data, tmp_path / "p.csv", "test", probabilities=True, **options)
    rows = {row[0]: row[1:] for row in read_rows(output)[1:]}
    assert rows.pop("test/1/test3.png") == ["", "", ""]
    assert [row[0] for row in rows.values()] == [name.split("/")[1] for name in rows]
    assert "label is empty:\n  test/1/test3.png: " in capsys.readouterr().err

    sample = "id,target\n" + "".join(f"test{index},0.5\n" for index in range(6))
    cells = dict(predict_submission(run, data, tmp_path, sample, **options))
    fallback = float(cells.pop("test3"))
    assert fallback == pytest.approx(np.mean([float(cell) for cell in cells.values()]))
    assert "mean prediction of the other images" in capsys.readouterr().err


def test_undecodable_images_in_external_records_are_named_or_skipped(binary, tmp_path):
    image = (binary / "source/test/1/test1.png").read_bytes()
    contents = [image[:60] if index in (290, 295) else image for index in range(300)]
    records = [{"image": data, "id": b"r%d" % index} for index, data in enumerate(contents)]
    helpers.write_shard(data := tmp_path / "test.tfrec", records)
    with pytest.raises(UserError, match=r"(?s)r290: .*r295: "):
        predict(binary / "run", data, tmp_path / "p.csv")
    rows = read_rows(predict(binary / "run", data, tmp_path / "p.csv", on_bad_image="skip"))
    assert rows[1:] == [[f"r{i}", "" if i in (290, 295) else "1"] for i in range(300)]


def test_unreadable_image_gets_no_mask(masks, tmp_path):
    data = write_files(
        tmp_path / "data", {"a.png": create_noise(0), "b.png": b"", "c.png": create_noise(1)}
    )
    with pytest.raises(UserError, match=r"b\.png"):
        predict(masks / "run", data, tmp_path / "masks")
    assert not (tmp_path / "masks").exists()
    predict(masks / "run", data, tmp_path / "masks", on_bad_image="skip")
    assert sorted(os.listdir(tmp_path / "masks")) == ["a.png", "c.png"]
    rows = read_rows(predict(masks / "run", data, tmp_path / "p.csv", on_bad_image="skip"))
    assert [row for row in rows if row[0] == "b.png"] == [["b.png", "", ""]]
    rows = predict_submission(masks / "run", data, tmp_path, "id,rle\na,\nb,", on_bad_image="skip")
    assert rows[1] == ["b", ""]


def test_evaluate_counts_the_images_that_it_skips(binary, tmp_path):
    data = shutil.copytree(binary / "source/validation", tmp_path / "data")
    write_files(data, {"1/bad.png": b""})
    with pytest.raises(UserError, match=r"bad\.png"):
        evaluate(binary / "run", data)
    metrics = evaluate(binary / "run", data, on_bad_image="skip")
    assert (metrics["examples"], metrics["unreadable_images"]) == (8, 1)


def test_predict_reads_every_image_unless_split_is_set(binary, tmp_path):
    names = [f"{day}/{index}.png" for day in ("monday", "tuesday") for index in range(20)]
    names += ["test/0.png", "top.png", "to_predict/0.png"]
    data = write_files(tmp_path / "data", names)
    rows = read_rows(predict(binary / "run", data, tmp_path / "p.csv"))
    assert sorted(name for name, _ in rows[1:]) == sorted(names)
    rows = read_rows(predict(binary / "run", data, tmp_path / "p.csv", split="test"))
    assert [name for name, _ in rows[1:]] == ["test/0.png"]


def test_splits_with_equal_ids_get_distinct_rows_and_a_submission_takes_test(binary, tmp_path):
    zero, one = ((binary / f"source/test/{i}/test{i}.png").read_bytes() for i in range(2))
    files = {"train/7.png": zero, "train/8.png": zero, "test/7.png": one, "test/8.png": one}
    tables = {"train.csv": "id,label\n7,a\n8,b\n", "test.csv": "id\n7\n8\n"}
    data = write_files(tmp_path / "data", files | tables)
    rows = read_rows(predict(binary / "run", data, tmp_path / "p.csv"))
    assert dict(rows[1:]) == {"train/7": "0", "train/8": "0", "test/7": "1", "test/8": "1"}
    rows = predict_submission(binary / "run", data, tmp_path, "id,y\n8,0\n7,0", probabilities=False)
    assert rows == [["8", "1"], ["7", "1"]]


def test_predict_states_which_split_of_shards_it_reads(binary, tmp_path, capsys):
    predict(binary / "run", binary / "shards", tmp_path / "p.csv")
    messages = capsys.readouterr().err
    assert "the test split" in messages
    assert "--split selects another: train, validation" in messages


@pytest.mark.parametrize(
    ("metric", "probabilities", "cell", "content"),
    [
        ("auc", None, "0", "the probability of 1, because the run's metric is auc"),
        ("loss", None, "", "the probability of 1, because the run's metric is loss"),
        ("accuracy", None, "0.5", "the probability of 1, because the sample holds fractions"),
        ("accuracy", True, "0", "the probability of 1, because --probabilities is set"),
        ("accuracy", None, "0", "labels"),
        ("auc", False, "0", "labels"),
        ("auc", None, "unknown", "labels"),
    ],
)
def test_submission_content_follows_the_metric_and_is_stated(
    binary, tmp_path, capsys, metric, probabilities, cell, content
):
    run = shutil.copytree(binary / "run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["settings"]["metric"] = metric
    (run / "config.json").write_text(json.dumps(config))
    sample, options = f"id,target\ntest0,{cell}\ntest1,{cell}\n", {"probabilities": probabilities}
    cells = [
        row[1] for row in predict_submission(run, binary / "shards", tmp_path, sample, **options)
    ]
    assert [round(float(cell)) for cell in cells] == [0, 1]
    assert (cells == ["0", "1"]) == (content == "labels")
    assert f"out.csv holds {content}" in capsys.readouterr().err


def test_one_image_does_not_fill_two_rows_of_a_submission(binary, tmp_path):
    data = write_files(tmp_path / "data", ["a/1.png", "b/2.png"])
    with pytest.raises(UserError, match=r"no image in --data: b/1\.png"):
        predict_submission(binary / "run", data, tmp_path, "id,y\nb/1.png,0\na/1.png,0\n")


def test_predict_replaces_only_its_unchanged_output_or_a_submission(binary, tmp_path):
    run, data, labels = binary / "run", binary / "shards", "id,label\ntest/0/test0.png,1\n"
    write_files(tmp_path, {"train.csv": labels, "submission.csv": labels})
    with pytest.raises(UserError, match=r"train\.csv already exists.*--overwrite"):
        predict(run, data, tmp_path / "train.csv")
    assert (tmp_path / "train.csv").read_text() == labels
    assert len(read_rows(predict(run, data, tmp_path / "submission.csv"))) == 7
    for name in ("sample_submission.csv", "submission_labels.csv"):
        (tmp_path / name).write_text(labels)
        with pytest.raises(UserError, match="--overwrite"):
            predict(run, data, tmp_path / name)
    assert len(read_rows(predict(run, data, tmp_path / "train.csv", overwrite=True))) == 7
    assert len(read_rows(predict(run, data, tmp_path / "train.csv", "validation"))) == 9
    corrected = (tmp_path / "train.csv").read_text().replace(",0\n", ",1\n", 1)
    write_files(tmp_path, {"train.csv": corrected})
    with pytest.raises(UserError, match="--overwrite"):
        predict(run, data, tmp_path / "train.csv")


def test_predict_replaces_only_its_own_masks(masks, tmp_path):
    data, output = write_files(tmp_path / "data", ["a.png", "b.png"]), tmp_path / "masks"
    predict(masks / "run", data, output)
    predict(masks / "run", f"{data}/a.png", output)
    assert os.listdir(output) == ["a.png"]
    write_files(output, ["drawn.png"])
    for _ in range(2):  # Writing beside a file does not make it an output.
        with pytest.raises(UserError, match=r"drawn\.png.*--overwrite"):
            predict(masks / "run", data, output)
        predict(masks / "run", data, output, overwrite=True)
        assert sorted(os.listdir(output)) == ["a.png", "b.png", "drawn.png"]


def test_mask_file_keeps_the_dots_of_its_id(masks, tmp_path):
    data = write_files(tmp_path / "data", ["scan.1.png", "scan.2.png"])
    write_files(data, {"test.csv": "id\nscan.1\nscan.2\n"})
    predict(masks / "run", data, tmp_path / "masks")
    assert sorted(os.listdir(tmp_path / "masks")) == ["scan.1.png", "scan.2.png"]


def test_masks_from_shards_of_another_shape_have_the_original_size(masks, tmp_path):
    shards = convert(str(masks / "source"), str(tmp_path / "shards"), image_size=32, resize="pad")
    native = convert(str(masks / "source"), str(tmp_path / "native"))
    expected = np.array(Image.open(masks / "source/masks/0.png"))
    for data in (shards, native):
        predict(masks / "run", data, tmp_path / "masks", "validation")
        actual = np.array(Image.open(next((tmp_path / "masks").rglob("*.png"))))
        assert (actual == expected).mean() > 0.85


def test_class_names_do_not_duplicate_columns(tmp_path):
    classes = ("fold", "id", "label")
    data = helpers.create_shards(tmp_path, {"folds": 2}, classes=classes, train=30, test=3)
    train(data, run := tmp_path / "run", fold="all", model=helpers.LINEAR_MODEL, steps=30)
    header = read_rows(predict(run, data, tmp_path / "p.csv", probabilities=True))[0]
    assert header == ["id", "label", "fold", "probability_id", "probability_label"]
    header = read_rows(run / "oof_predictions.csv")[0]
    assert header == ["id", "fold", "label", *(f"probability_{name}" for name in classes)]
    rows = predict_submission(run, data, tmp_path, "image,label\ntest0,id\ntest2,id\n")
    assert rows == [["test0", "fold"], ["test2", "label"]]


def test_class_names_with_spaces_stay_separable(tmp_path):
    table = "id,leaf rust,scab\n" + "".join(f"{i},1,{int(i > 0)}\n" for i in range(20))
    data = write_files(
        tmp_path / "data", {f"{i}.png": create_noise(i) for i in range(20)} | {"train.csv": table}
    )
    train(data, tmp_path / "run", model=helpers.LINEAR_MODEL, steps=30, augment="none")
    rows = read_rows(predict(tmp_path / "run", f"{data}/5.png", tmp_path / "p.csv"))
    assert rows[1] == ["5.png", "leaf rust|scab"]


def test_each_averaged_run_keeps_its_own_test_augment(binary, tmp_path):
    train(
        binary / "shards",
        tmp_path / "run",
        model=helpers.LINEAR_MODEL,
        steps=1,
        test_augment="flip",
    )

    def predict_probabilities(*runs):
        output = predict(list(runs), binary / "shards", tmp_path / "p.csv", probabilities=True)
        return np.array(read_rows(output))[1:, 2:].astype(float)

    runs = binary / "run", tmp_path / "run"
    expected = np.mean([predict_probabilities(run) for run in runs], axis=0)
    np.testing.assert_allclose(predict_probabilities(*runs), expected, atol=1e-5)


@pytest.fixture(scope="module")
def wide_run(tmp_path_factory):
    """A run on 32x96 images."""
    directory = tmp_path_factory.mktemp("wide")
    source = helpers.write_class_directories(
        directory / "source", shape=(32, 96), train=12, validation=3
    )
    shards = convert(str(source), str(directory / "shards"), resize="crop")
    train(shards, directory / "run", model=helpers.LINEAR_MODEL, steps=1, learning_rate=1e-4)
    return directory / "run"


def write_mixed_sizes(directory):
    shapes = [(64, 192, 3), (50, 100, 3), (200, 90, 3)]
    files = {
        f"{helpers.CLASSES[i % 3]}/{i}.jpg": create_noise(i, shapes[i // 4]) for i in range(12)
    }
    return write_files(
        directory, {name: encode_image(pixels, "JPEG") for name, pixels in files.items()}
    )


def compute_predicted_loss(run, class_directories, output):
    header, *rows = read_rows(predict(run, class_directories, output, probabilities=True))
    return np.mean([-np.log(float(row[header.index(row[0].split("/")[0])])) for row in rows])


def test_evaluate_and_predict_resize_images_identically(wide_run, tmp_path):
    data = write_mixed_sizes(tmp_path / "data")
    expected_loss = compute_predicted_loss(wide_run, data, tmp_path / "p.csv")
    assert evaluate(wide_run, data)["loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_shards_with_another_resize_mode_are_rejected(wide_run, tmp_path):
    data = write_mixed_sizes(tmp_path / "data")
    shards = convert(data, str(tmp_path / "shards"), resize="pad")
    with pytest.raises(UserError, match=r"--resize=pad.*--resize=crop"):
        predict(wide_run, shards, tmp_path / "p.csv")
    with pytest.raises(UserError, match=r"--resize=pad.*--resize=crop"):
        evaluate(wide_run, shards)


def test_16_bit_images_get_the_runs_intensity_range(tmp_path):
    def write_images(name, peak):
        arrays = [create_noise((name, i), (8, 8)).astype(np.uint16) * peak // 256 for i in range(8)]
        files = {f"{'ab'[i % 2]}/{i}.png": array * 16 for i, array in enumerate(arrays)}
        return write_files(tmp_path / name, files)

    run, dim = tmp_path / "run", write_images("dim", 64)
    train(write_images("bright", 256), run, model=helpers.LINEAR_MODEL, steps=1, learning_rate=1e-4)
    expected_loss = compute_predicted_loss(run, dim, tmp_path / "p.csv")
    assert evaluate(run, dim)["loss"] == pytest.approx(expected_loss, rel=1e-5)
    with pytest.raises(UserError, match=r"--intensity_range=.*the run needs.*--intensity_range="):
        evaluate(run, convert(dim, str(tmp_path / "shards")))


def test_evaluate_counts_copies_of_train_images(binary, tmp_path):
    data = helpers.write_class_directories(tmp_path / "data", ("0", "1"), seed=1, train=6, test=4)
    for name in ("0/train0.png", "1/train1.png"):
        shutil.copy(data / "train" / name, data / "test" / name)
    metrics = evaluate(binary / "run", data)
    assert (metrics["examples"], metrics["copies_of_train_images"]) == (6, 2)
