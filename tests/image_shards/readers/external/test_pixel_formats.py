"""Compressed files, raw pixels and masks in external TFRecords."""

import csv
import gzip
import zlib

import numpy as np
import pytest
from PIL import Image

import shardline
from image_shards import storage
from image_shards.dataset import VOID
from image_shards.errors import UserError
from image_shards.loading import open_dataset
from pipeline.data.loader import Loader
from tests.image_shards.helpers import create_noise, encode_image, write_files
from tests.image_shards.readers.external.helpers import encode_records
from tests.pipeline import helpers
from tools.describe import describe

MASK_KEY = "image/segmentation/class/encoded"
# Smooth, so that the channel order can be inferred.
IMAGES = np.stack(
    [Image.fromarray(create_noise(seed, (3, 3, 3))).resize((16, 16)) for seed in range(6)]
)
MASKS = IMAGES[..., 0] // 86
SHAPE = {"height": 16, "width": 16, "depth": 3}


def write_records(directory, rows, name="train.tfrecord"):
    return write_files(directory, {name: encode_records(rows)})


def load_batch(data, split="train", **options):
    return next(shardline.load_batches(data, split, shuffle=False, **options))


def serialize_tensor(pixels):
    import tensorflow as tf

    return tf.io.serialize_tensor(pixels).numpy()


def compress_in_two_members(data):
    return gzip.compress(data[:100]) + gzip.compress(data[100:])


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress, compress_in_two_members])
def test_compressed_records_equal_uncompressed_ones(tmp_path, compress):
    records = encode_records({"image": encode_image(x), "label": 1} for x in IMAGES)
    uncompressed = write_files(tmp_path / "a", {"train.tfrecord": records})
    compressed = write_files(tmp_path / "b", {"train.tfrecord": compress(records)})
    np.testing.assert_equal(load_batch(compressed)["image"], IMAGES)
    assert open_dataset(compressed).fingerprint == open_dataset(uncompressed).fingerprint
    write_files(tmp_path / "b", {"train.tfrecord": compress(records)[:-30]})
    with pytest.raises(UserError, match=r"b/train.tfrecord is damaged: .*truncated"):
        open_dataset(compressed)


def test_copy_of_a_changed_remote_file_is_replaced(tmp_path, gcs, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE", str(tmp_path / "cache"))
    for label in (0, 1):
        records = encode_records([{"image": encode_image(IMAGES[0]), "label": label}])
        storage.write_bytes("gs://bucket/records/train.tfrec", gzip.compress(records))
        assert load_batch("gs://bucket/records")["label"].tolist() == [label]
    assert len(list(tmp_path.glob("cache/converted/*/[!.]*"))) == 1


def test_record_length_that_resembles_a_gzip_header_is_not_decompressed(tmp_path):
    rows = (
        {"image": encode_image(IMAGES[0]), "label": 0, "id": bytes(size)}
        for size in range(0x8B1F - 1000, 0x8B1F)
    )
    row = next(row for row in rows if encode_records([row]).startswith(b"\x1f\x8b"))
    np.testing.assert_equal(load_batch(write_records(tmp_path, [row]))["image"], IMAGES[:1])


RAW_ENCODERS = {
    "bytes": lambda x: {"image_raw": x.tobytes(), **SHAPE},
    "square without shape": lambda x: {"image": x.tobytes()},
    "planar": lambda x: {"image": x.transpose(2, 0, 1).tobytes()},
    "shape vector": lambda x: {"pixels": x.tobytes(), "shape": x.shape},
    "float32 bytes": lambda x: {"image": (x / 255).astype("<f4").tobytes(), "rows": 16, "cols": 16},
    "int64 bytes": lambda x: {"image": x.astype("<i8").tobytes(), **SHAPE},
    "uint16 bytes": lambda x: {"image": (x.astype("<u2") * 257).tobytes(), **SHAPE},
    "rgba": lambda x: {"image": np.insert(x, 3, 255, 2).tobytes(), "height": 16, "width": 16},
    "int64 list": lambda x: {"image": x},
    "float list": lambda x: {"image": x / 255, **SHAPE},
    "tensor": lambda x: {"image": serialize_tensor(x)},
}


@pytest.mark.parametrize("encode", RAW_ENCODERS.values(), ids=RAW_ENCODERS)
def test_raw_pixels_are_read_exactly(tmp_path, encode):
    images = np.concatenate([IMAGES[:1] * 0, IMAGES])
    rows = (encode(x) | {"grade": index % 3} for index, x in enumerate(images))
    batch = load_batch(write_records(tmp_path, rows))
    np.testing.assert_equal(batch, {"image": images, "label": np.arange(7) % 3})


def test_uniform_raw_pixels_are_read_in_place_and_others_are_resized(tmp_path):
    rows = [{"image": bytes([9] * 8 * w), "height": 8, "width": w, "label": 0} for w in (8, 12)]
    dataset = open_dataset(write_records(tmp_path, rows[1:]))
    assert dataset.splits["train"].shards[0].path == str(tmp_path / "train.tfrecord")
    assert (dataset.image.height, dataset.image.width, dataset.image.channels) == (8, 12, 1)
    images = load_batch(write_records(tmp_path, rows), image_size=4)["image"]
    np.testing.assert_equal(images, np.full((2, 4, 4, 1), 9))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": bytes(70)}, "70 bytes do not fit a square image.*`height` and `width`"),
        ({"image": bytes(16 * 16 * 13), **SHAPE, "depth": 13}, "13 channels; at most 4"),
    ],
)
def test_unreadable_raw_pixels_are_refused_with_the_cause(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write_records(tmp_path, [row]))


def encode_palette_mask(mask):
    (image := Image.fromarray(mask)).putpalette([0, 0, 0, 200, 0, 0, 0, 90, 0])
    return encode_image(image)


COLORS = np.array([[0, 0, 0], [0, 90, 0], [200, 0, 0]], np.uint8)
WITH_VOID = np.where(IMAGES[..., 1] > 170, np.uint8(VOID), MASKS)


@pytest.mark.parametrize(
    ("masks", "encode", "classes"),
    [
        (WITH_VOID, encode_image, ("0", "1", "2")),
        (MASKS, encode_palette_mask, ("0", "1", "2")),
        (MASKS // 2, lambda x: encode_image(x * 255), ("background", "foreground")),
        (MASKS, lambda x: encode_image(COLORS[x]), ("#000000", "#005a00", "#c80000")),
        (MASKS, np.ndarray.tobytes, ("0", "1", "2")),
        (MASKS, lambda x: x.astype("<f4").tobytes(), ("0", "1", "2")),
    ],
    ids=["indices", "palette", "binary", "colors", "raw", "raw float32"],
)
def test_masks_become_class_indices(tmp_path, masks, encode, classes):
    rows = [
        {"image/encoded": encode_image(image), "image/height": 16, MASK_KEY: encode(mask)}
        for image, mask in zip(IMAGES, masks, strict=True)
    ]
    data = write_records(tmp_path, rows)
    write_records(tmp_path, [{"image/encoded": encode_image(IMAGES[0])}], "test.tfrecord")
    dataset = open_dataset(data)
    assert (dataset.task, dataset.classes) == ("segmentation", classes)
    np.testing.assert_equal(load_batch(data), {"image": IMAGES, "label": masks})
    assert (load_batch(data, "test")["label"] == VOID).all()


def test_masks_of_several_sizes_keep_their_source_size_and_listed_names(tmp_path):
    rows = [
        {"image": encode_image(IMAGES[0, :n]), "mask": encode_image(MASKS[0, :n]), "label": 0}
        for n in (8, 16)
    ]
    data = write_records(tmp_path, rows)
    assert open_dataset(data).task == "single_label"
    write_files(tmp_path, {"labels.txt": "sky\nroad\ncar\nbus\n"})
    dataset = open_dataset(data, label_key=["mask"])
    assert dataset.classes == ("sky", "road", "car", "bus")
    (batch,) = Loader(dataset, "train", dataset.image).iterate_in_order(2, ["source_size"])
    assert batch["source_size"].tolist() == [[8, 16], [16, 16]]


def test_mask_with_another_aspect_ratio_is_refused(tmp_path):
    row = {"image": encode_image(IMAGES[0]), "mask": encode_image(MASKS[0, :8])}
    with pytest.raises(UserError, match=r"Record 1 of .* mask is 16x8, but the image is 16x16"):
        open_dataset(write_records(tmp_path, [row]))


@pytest.mark.parametrize("has_masks", [False, True])
def test_commands_accept_gzipped_raw_records(tmp_path, has_masks):
    def encode_file(indices):
        rows = (
            {"image_raw": IMAGES[i].tobytes(), "id": b"f%d" % i, **SHAPE}
            | ({"mask_raw": MASKS[i].tobytes()} if has_masks else {"label": i % 3})
            for i in indices
        )
        return gzip.compress(encode_records(rows))

    files = {"train.tfrecords": encode_file(range(4)), "test.tfrecords": encode_file((4, 5))}
    data, run = write_files(tmp_path / "data", files), tmp_path / "run"
    describe(data, verify=True, preview=str(tmp_path / "preview.png"))
    model = "tests.pipeline.helpers:build_per_pixel_model" if has_masks else helpers.LINEAR_MODEL
    metrics = shardline.train(data, run, model=model, steps=1)["test"]
    assert metrics["examples"] == 2
    assert shardline.evaluate(run, data)["loss"] == pytest.approx(metrics["loss"])
    shardline.predict(run, data, tmp_path / "predictions.csv")
    with open(tmp_path / "predictions.csv") as file:
        assert {row["id"] for row in csv.DictReader(file)} == {"f4", "f5"}
