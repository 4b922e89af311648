"""Evaluation of a finished run on its own data and on other data."""

import json
import shutil

import pytest

from image_shards import convert
from image_shards.errors import UserError
from pipeline.evaluate import evaluate
from pipeline.train import train
from tests.pipeline import helpers


def test_evaluate_command_on_jax_reproduces_the_stored_metrics(finished_run, shards):
    arguments = (f"--run={finished_run}", f"--data={shards}", "--backend=jax")
    process = helpers.start_python("-m", "pipeline.evaluate", *arguments)
    output, stderr = process.communicate()
    metrics, stored = (
        json.loads(output),
        json.loads((finished_run / "metrics.json").read_text())["test"],
    )
    assert (metrics["examples"], metrics["accuracy"]) == (21, stored["accuracy"])
    assert metrics["loss"] == pytest.approx(stored["loss"], rel=1e-4)
    assert stderr.startswith("CPU (") and "oneDNN" not in stderr


def test_evaluate_matches_classes_by_name(finished_run, tmp_path):
    source = helpers.write_class_directories(tmp_path / "some", seed=1, test=9)
    for path in (source / "test/blue").iterdir():
        path.unlink()
    metrics = evaluate(finished_run, source)
    assert (metrics["examples"], metrics["accuracy"], metrics["per_class"]["blue"]["support"]) == (
        6,
        1,
        0,
    )
    with pytest.raises(UserError, match="not trained on: cat"):
        evaluate(
            finished_run,
            helpers.write_class_directories(tmp_path / "other", classes=("cat", "red"), test=4),
        )


def test_evaluate_converts_other_images_once_without_splitting(tmp_path, monkeypatch):
    own, other = (
        helpers.write_class_directories(tmp_path / str(count), seed=count, images=count) / "images"
        for count in (30, 33)
    )
    metrics = train(own, tmp_path / "run", model=helpers.LINEAR_MODEL, steps=1)
    assert evaluate(tmp_path / "run", own)["examples"] == metrics["validation"]["examples"] == 3
    calls, original = [], convert.convert
    monkeypatch.setattr(convert, "convert", lambda *a, **k: calls.append(a) or original(*a, **k))
    assert (evaluate(tmp_path / "run", other)["examples"], len(calls)) == (33, 1)


def test_evaluate_reads_the_label_key_of_the_run(tmp_path):
    directory = helpers.write_external_records(tmp_path / "records", 1)
    train(
        directory, tmp_path / "run", model=helpers.LINEAR_MODEL, steps=100, label_key=["diagnosis"]
    )
    assert evaluate(tmp_path / "run", directory, "train")["accuracy"] == 1


def test_evaluate_reports_the_corrupt_shard(finished_run, shards, tmp_path):
    shutil.copytree(shards, tmp_path / "data")
    data = bytearray((path := next((tmp_path / "data").glob("test-*"))).read_bytes())
    data[100] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(UserError, match=f"{path.name} is damaged"):
        evaluate(finished_run, tmp_path / "data")
