"""Conversion settings that a run stores and applies to later data."""

import csv

import numpy as np
import pytest

from image_shards.convert import convert
from image_shards.errors import UserError
from pipeline.evaluate import evaluate
from pipeline.predict import predict
from pipeline.runs.directory import read_config
from pipeline.train import train
from tests.image_shards.helpers import create_noise, write_files


def create_ten_bit_image(index):
    return create_noise(index, (8, 24)).astype(np.uint16) + 768 * (index % 2)


def test_predict_and_evaluate_apply_the_runs_intensity_range(tmp_path):
    files = {f"{n % 2}/{n}.png": create_ten_bit_image(n) for n in range(40)}
    run = tmp_path / "run"
    options = {"model": "quicknet_tiny", "steps": 30, "batch_size": 8}
    train(write_files(tmp_path / "source", files), run, **options)
    assert read_config(str(run)).image.intensity_range == (0, 1023)
    # On their own, these dark images would be stretched to full brightness.
    dark = {f"images/{n}.png": create_ten_bit_image(n) for n in range(100, 112, 2)}
    table = "id,label\n" + "".join(f"{name},0\n" for name in dark)
    data = write_files(tmp_path / "dark", dark | {"train.csv": table})
    assert evaluate(run, data)["accuracy"] == 1
    bright = write_files(tmp_path / "bright", {"1.png": create_ten_bit_image(101)})
    with open(predict(run, bright, tmp_path / "out.csv"), newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["1"]


def test_resize_applies_to_a_source_and_must_match_shards(tmp_path):
    source = write_files(
        tmp_path, {f"{n % 2}/{n}.png": create_noise(n, (8, 24 + n, 3)) for n in range(10)}
    )
    assert train(source, dry_run=True)["image"] == [8, 28, 3]
    assert train(source, dry_run=True, resize="crop")["image"] == [8, 8, 3]
    with pytest.raises(UserError, match="converted with --resize=stretch"):
        train(convert(source), dry_run=True, resize="crop")
