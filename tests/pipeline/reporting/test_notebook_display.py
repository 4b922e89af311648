"""What a notebook shows of a dataset, a training and predictions."""

import json
import os
import pickle
import re
import shutil
from html import escape, unescape
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import shardline
from image_shards.errors import UserError
from image_shards.imaging.overlay import PALETTE
from pipeline.training.callbacks import notebook
from tests.pipeline import helpers
from tests.pipeline.reporting.pages import decode_images, get_section, parse_table

MARKUP = "<img src=x onerror=alert(1)>"
OPTIONS = {"model": helpers.LINEAR_MODEL, "augment": "none"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("notebook")
    classes = (MARKUP, "NA", "red")
    source = helpers.write_class_directories(root / "source", classes, train=31, validation=6)
    data = shardline.convert(source, root / "shards")
    metrics = shardline.train(data, root / "run", steps=40, steps_per_epoch=20, **OPTIONS)
    return SimpleNamespace(source=source, data=data, metrics=metrics, run=root / "run")


def test_dataset_shows_its_images_and_class_balance(project):
    assert os.fspath(project.data) == str(project.source.parent / "shards")
    for html in (project.data._repr_html_(), shardline.describe(project.data)._repr_html_()):
        assert len(decode_images(html)) == 1
        counts = re.findall("<tr><td>(.*?)<td>(.*?)<", get_section(html, "Class balance"))
        assert counts[:3] == [(escape(MARKUP), "11"), ("NA", "10"), ("red", "10")]
        assert MARKUP not in html
    assert shardline.describe(project.data, json=True)["task"] == "single_label"


def test_training_result_is_a_dict_that_shows_the_report(project):
    assert json.loads(json.dumps(project.metrics))["steps"] == 40
    assert pickle.loads(pickle.dumps(project.metrics)) == project.metrics
    (content,) = re.fullmatch(
        '<iframe sandbox [^>]* srcdoc="([^"<]*)"></iframe>', project.metrics._repr_html_()
    ).groups()
    assert unescape(content) == (project.run / "report.html").read_text()
    assert shardline.train(project.data, dry_run=True)._repr_html_() is None


def test_training_in_a_kernel_updates_one_display(project, tmp_path, monkeypatch, capsys):
    from IPython import display

    contents = []
    handle = SimpleNamespace(display=lambda data, raw: contents.append(data["text/html"]))
    handle.update = handle.display
    monkeypatch.setattr(display, "DisplayHandle", lambda: handle)
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=object()))
    monkeypatch.setattr(notebook, "UPDATE_INTERVAL_SECONDS", 0)
    callback = notebook.create_progress_callback()
    monkeypatch.setattr("IPython.get_ipython", lambda: None)  # Keras also asks for the shell.
    monkeypatch.setattr("pipeline.training.trainer.create_progress_callback", lambda: callback)
    shardline.train(project.data, tmp_path, steps=3, steps_per_epoch=1, **OPTIONS)
    assert [re.search("value=(.) max=3", x)[1] for x in contents] == list("01233")
    # Each epoch adds a training and a validation point to each of two charts.
    assert [x.count("<circle") for x in contents] == [0, 4, 8, 12, 12]
    stderr = capsys.readouterr().err
    assert "Epoch 3" in stderr and "Training:" not in stderr


def test_predictions_show_each_row_beside_its_image(project, tmp_path, capsys):
    images = shutil.copytree(project.source / "validation", tmp_path / "images")
    path = shardline.predict(project.run, images, tmp_path / "labels.csv", probabilities=True)
    assert Path(path) == tmp_path / "labels.csv"
    assert pickle.loads(pickle.dumps(path)) == path
    capsys.readouterr()
    rows = parse_table(html := path._repr_html_())
    assert capsys.readouterr().err == ""
    assert MARKUP not in html
    assert [row["label"] for row in rows] == [row["id"].split("/")[0] for row in rows]
    expected = [np.asarray(Image.open(images / row["id"])) for row in rows]
    np.testing.assert_array_equal(decode_images(html), expected)

    frame = path.to_pandas()
    assert sorted(frame["label"]) == [MARKUP, MARKUP, "NA", "NA", "red", "red"]
    np.testing.assert_allclose(frame[[MARKUP, "NA", "red"]].sum(axis=1), 1, atol=1e-4)
    shutil.rmtree(images)
    assert parse_table(path._repr_html_()) == rows


def test_submission_rows_are_matched_to_images_by_stem(project, tmp_path):
    (sample := tmp_path / "sample.csv").write_text(
        "image,label\nvalidation5,red\nvalidation2,red\n"
    )
    path = shardline.predict(
        project.run, project.source, tmp_path / "a.csv", sample_submission=sample
    )
    expected = [Image.open(project.source / f"validation/red/validation{i}.png") for i in (5, 2)]
    np.testing.assert_array_equal(decode_images(path._repr_html_()), expected)


def test_masks_are_shown_from_run_lengths_and_from_files(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / "source" / name).mkdir(parents=True)
    for index, mask in enumerate(rng.integers(0, 3, (4, 6, 8), np.uint8)):
        image = helpers.create_labeled_images(mask, mask.shape, rng)
        Image.fromarray(image).save(tmp_path / f"source/images/{index}.png")
        Image.fromarray(mask).save(tmp_path / f"source/masks/{index}.png")
    model = "tests.pipeline.helpers:build_per_pixel_model"
    shardline.train(tmp_path / "source", run := tmp_path / "run", model=model, steps=1)
    assert len(decode_images(get_section((run / "report.html").read_text(), "A training"))) == 16
    files, table = (
        shardline.predict(run, tmp_path / "source/images", tmp_path / name)
        for name in ("masks", "masks.csv")
    )
    expected = PALETTE[[np.asarray(Image.open(f"{files}/{index}.png")) for index in range(4)]]
    for path in (files, table):
        np.testing.assert_array_equal(decode_images(path._repr_html_())[1::2], expected)
    with pytest.raises(UserError, match=r"ends in \.csv"):
        files.to_pandas()
