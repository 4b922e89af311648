import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from image_shards.convert import convert
from image_shards.errors import UserError
from image_shards.imaging.decode import load_image
from image_shards.loading import open_dataset
from image_shards.options import get_image_options
from image_shards.sources.detection import read_unlabeled
from image_shards.sources.file_listing import Workspace
from image_shards.storage.byte_ranges import read_range
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    read_split,
    write_files,
)

RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)


def encode_deep_image(values, extension="png"):
    bgr_values = values[..., ::-1] if values.ndim == 3 else values
    return cv2.imencode(f".{extension}", bgr_values)[1].tobytes()


def read_pixels(dataset):
    return {name: pixels.astype(int) for name, (pixels, _) in read_split(dataset, "train").items()}


@pytest.mark.parametrize("is_color", [False, True])
@pytest.mark.parametrize(
    ("dtype", "low", "high", "extension"),
    [
        (np.uint16, 0, 255, "png"),
        (np.uint16, 0, 1023, "png"),
        (np.uint16, 0, 4095, "tif"),
        (np.uint16, 0, 16383, "png"),
        (np.uint16, 29000, 31000, "png"),
        (np.float32, 0, 0.01, "tif"),
        (np.float32, 0, 255, "tif"),
        (np.float32, -1000, 3000, "tif"),
    ],
)
def test_one_range_scales_all_images_and_prediction(
    tmp_path, dtype, low, high, extension, is_color
):
    bright = np.dstack([RAMP, RAMP.T, 1 - RAMP]) if is_color else RAMP[..., None]
    fractions = {f"a/bright.{extension}": bright, f"b/dark.{extension}": bright / 4}
    files = {
        name: encode_deep_image((low + (high - low) * fraction).astype(dtype), extension)
        for name, fraction in fractions.items()
    }
    dataset = convert_and_open(write_files(tmp_path, files))
    stored = read_pixels(dataset)
    for name, fraction in fractions.items():
        assert np.abs(stored[name] - 255 * fraction).max() <= 1
        assert (load_image(files[name], dataset.image).pixels == stored[name].squeeze()).all()
    reconverted = convert_and_open(tmp_path / "b", **get_image_options(dataset.image))
    assert reconverted.image == dataset.image


@pytest.mark.parametrize(("dtype", "high"), [(np.uint16, 1023), (np.int32, 4095), (np.float64, 20)])
def test_arrays_share_one_range_with_prediction(tmp_path, dtype, high):
    images = (np.stack([RAMP, RAMP.T]) * high).astype(dtype)
    dark = (images / 8).astype(dtype)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=[0, 1], x_test=dark)
    dataset = convert_and_open(tmp_path / "data.npz")
    assert np.abs(read_pixels(dataset)["data.npz/x_train/1"][..., 0] - 255 * RAMP).max() <= 1
    stored, _ = read_split(dataset, "test")["data.npz/x_test/1"]
    assert np.abs(stored[..., 0] - 255 * RAMP / 8).max() <= 1
    np.savez(tmp_path / "new.npz", images=dark)
    with Workspace() as workspace:
        data = read_range(read_unlabeled(str(tmp_path / "new.npz"), workspace)[0].image)
    assert (load_image(data, dataset.image).pixels == stored[..., 0]).all()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_deep_image_outside_the_sample_is_scaled(tmp_path, dtype):
    files = {f"{n % 2}/{n}.png": create_noise(n, (64, 64)) for n in range(300)}
    files["0/deep.tif"] = encode_deep_image((RAMP * 1023).astype(dtype), "tif")
    stored = read_pixels(convert_and_open(write_files(tmp_path, files)))
    assert np.abs(stored["0/deep.tif"][..., 0] - 255 * RAMP).max() <= 1
    assert (stored["0/0.png"][..., 0] == files["0/0.png"]).all()


def test_hot_pixel_does_not_darken_the_dataset(tmp_path):
    values = (RAMP * 1023).astype(np.uint16)
    values[0, 0] = 65535
    dataset = convert_and_open(write_files(tmp_path, {"a/1.png": values, "b/2.png": values.T}))
    assert dataset.image.intensity_range == (0, 1023)


@pytest.mark.parametrize("row_count", [8, 64])
@pytest.mark.parametrize(
    ("dtype", "high", "sentinel"), [(np.uint16, 1023, 65535), (np.float32, 1, -9999)]
)
def test_saturated_or_missing_rows_do_not_flatten_the_dataset(
    tmp_path, dtype, high, sentinel, row_count
):
    values = (RAMP * high).astype(dtype)
    damaged = values.T.copy()
    damaged[:row_count] = sentinel
    files = {
        "a/1.tif": encode_deep_image(values, "tif"),
        "b/2.tif": encode_deep_image(damaged, "tif"),
    }
    stored = read_pixels(convert_and_open(write_files(tmp_path, files)))
    assert np.abs(stored["a/1.tif"][..., 0] - 255 * RAMP).max() <= 1


def test_sample_types_with_incompatible_ranges_are_rejected(tmp_path):
    files = {
        "a/1.png": (RAMP * 4095).astype(np.uint16),
        "b/2.tif": encode_image(RAMP.astype(np.float32), "TIFF"),
    }
    with pytest.raises(UserError, match=r"0 to 1 and 0 to 4095.*--intensity_range"):
        convert_and_open(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("high", "options", "expected_maximum", "expected_version"),
    [
        (65535, {}, 255, 1),
        (1023, {}, 255, 2),
        (1023, {"intensity_range": "full"}, 4, 1),
        (1023, {"intensity_range": "0,4095"}, 64, 2),
    ],
)
def test_only_a_stored_range_raises_the_format_version(
    tmp_path, high, options, expected_maximum, expected_version
):
    values = (RAMP * high).astype(np.uint16)
    directory = convert(write_files(tmp_path, {"a/1.png": values, "b/2.png": values.T}), **options)
    manifest = json.loads(next(Path(directory).glob("shardline-*")).read_text())
    assert manifest["format_version"] == expected_version
    assert ("intensity_range" in manifest["image"]) == (expected_version == 2)
    assert read_pixels(open_dataset(directory))["a/1.png"].max() == expected_maximum
