import gzip
import struct

import numpy as np
import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import convert_and_open, create_noise, read_split, write_files

GRAY, COLOR, LABELS = (
    create_noise(0, (6, 4, 4)),
    create_noise(1, (6, 32, 32, 3)),
    np.uint8([0, 1, 2, 2, 1, 0]),
)


def encode_idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def assert_split_equals(dataset, split, images, names="012"):
    stored = sorted(read_split(dataset, split).items())
    assert np.array_equal(np.reshape([pixels for _, (pixels, _) in stored], images.shape), images)
    assert [label for _, (_, label) in stored] == [names and names[n] for n in LABELS]


def test_compressed_and_uncompressed_idx_files_are_read_once(tmp_path):
    files = {
        "train-images-idx3-ubyte.gz": gzip.compress(encode_idx(GRAY)),
        "train-images-idx3-ubyte": encode_idx(GRAY),
        "train-labels-idx1-ubyte.gz": gzip.compress(encode_idx(LABELS)),
        "t10k-images.idx3-ubyte": encode_idx(255 - GRAY),
        "t10k-labels.idx1-ubyte": encode_idx(LABELS),
    }
    dataset = convert_and_open(write_files(tmp_path, files))
    assert_split_equals(dataset, "train", GRAY)
    assert_split_equals(dataset, "test", 255 - GRAY)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (encode_idx(GRAY)[:-1], encode_idx(LABELS), "truncated"),
        (encode_idx(GRAY), encode_idx(LABELS[1:]), "6 images but 5"),
    ],
    ids=["truncated", "length mismatch"],
)
def test_invalid_idx_files_are_rejected(tmp_path, images, labels, message):
    files = {"train-images-idx3-ubyte": images, "train-labels-idx1-ubyte": labels}
    with pytest.raises(UserError, match=message):
        convert_and_open(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "listing", "coarse"),
    [
        ("data_batch_1.bin", "batches.meta.txt", []),
        ("train.bin", "fine_label_names.txt", [LABELS * 0]),
    ],
)
def test_cifar_batches_are_read_with_class_names(tmp_path, name, listing, coarse):
    rows = np.column_stack([*coarse, LABELS, COLOR.transpose(0, 3, 1, 2).reshape(6, -1)])
    dataset = convert_and_open(
        write_files(tmp_path / "cifar", {name: rows.tobytes(), listing: "z\ny\nx\n\n"})
    )
    assert dataset.classes == ("z", "y", "x")
    assert_split_equals(dataset, "train", COLOR, "zyx")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (GRAY.reshape(6, 16), GRAY),
        (GRAY / 255, GRAY),
        (GRAY.astype(int), GRAY),
        (GRAY.astype(np.uint16) * 257, GRAY),
        (np.asfortranarray(COLOR), COLOR),
        (COLOR.transpose(0, 3, 1, 2), COLOR),
    ],
)
def test_npz_dtypes_and_layouts_give_the_same_pixels(tmp_path, stored, expected):
    np.savez_compressed(
        tmp_path / "d.npz", x_train=stored, y_train=np.eye(3)[LABELS], x_test=stored
    )
    dataset = convert_and_open(tmp_path / "d.npz")
    assert_split_equals(dataset, "train", expected)
    assert_split_equals(dataset, "test", expected, None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": GRAY * np.nan}, "NaN or infinite"),
        ({"a": GRAY}, "Name them images and labels"),
        (
            {"images": GRAY, "labels": LABELS, "classes": ["cat", "dog", "cat "]},
            "several classes named 'cat'",
        ),
    ],
)
def test_invalid_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(UserError, match=message):
        convert_and_open(tmp_path / "d.npz")


@pytest.mark.parametrize("header", [[], [["label", *(f"pixel{n}" for n in range(16))]]])
@pytest.mark.parametrize("separator", ",;")
def test_pixel_columns_are_read_with_or_without_header(tmp_path, header, separator):
    rows = [*header, *np.column_stack([LABELS, GRAY.reshape(6, 16)]).tolist()]
    files = {
        f"{split}.csv": "".join(separator.join(map(str, row[start:])) + "\r\n" for row in rows)
        for split, start in (("train", 0), ("test", 1))
    }
    dataset = convert_and_open(
        write_files(tmp_path, files | {"sample_submission.csv": "ImageId,Label\n1,0\n"})
    )
    assert_split_equals(dataset, "train", GRAY)
    assert_split_equals(dataset, "test", GRAY, None)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["interleaved", "planar"])
def test_flat_color_rows_are_read_interleaved_or_planar(tmp_path, axes):
    smooth = COLOR[:, :1] // 2 + np.arange(32, dtype=np.uint8)[:, None, None] * 3
    rows = np.column_stack([LABELS, smooth.transpose(axes).reshape(6, -1)])
    header = ",".join(["label", *(f"pixel_{n}" for n in range(3072))])
    np.savetxt(tmp_path / "d.csv", rows, "%d", ",", header=header, comments="")
    np.savez(tmp_path / "d.npz", data=rows[:, 1:], labels=LABELS)
    for name in ("d.csv", "d.npz"):
        assert_split_equals(convert_and_open(tmp_path / name), "train", smooth)


def test_second_pixel_table_without_split_requires_labels_option(tmp_path):
    rows = np.column_stack([LABELS, GRAY.reshape(6, 16)])
    for name, table in (("train", rows), ("held_out", rows), ("test", rows[:, 1:])):
        np.savetxt(tmp_path / f"{name}.csv", table, "%d", ",")
    with pytest.raises(UserError, match=r"held_out\.csv, train\.csv.*--labels"):
        convert_and_open(tmp_path)
    dataset = convert_and_open(tmp_path, labels="train.csv")
    assert_split_equals(dataset, "train", GRAY)
    assert_split_equals(dataset, "test", GRAY, None)


@pytest.mark.parametrize("scale", [1, 255], ids=["integers", "floats"])
def test_pixel_columns_between_id_and_label_are_read(tmp_path, scale):
    lines = [",".join(["id", *(f"pixel{n}" for n in range(16)), "label"])]
    for n, row in enumerate(GRAY.reshape(6, 16) / scale):
        lines.append(",".join([f'"#é,{n}"', *(f"{value:g}" for value in row), str(LABELS[n])]))
    dataset = convert_and_open(write_files(tmp_path, {"train.csv": "\n".join(lines)}))
    assert_split_equals(dataset, "train", GRAY)
    assert min(read_split(dataset, "train")) == "#é,0"
    for row, message in ((",256" * 16, "from 0 to 255"), (",1" * 17, "Expected 18 columns")):
        with pytest.raises(UserError, match=message):
            convert_and_open(write_files(tmp_path, {"train.csv": "\n".join([*lines, f"x{row},1"])}))


def test_pixel_table_keeps_its_splits_and_groups(tmp_path):
    lines = [",".join(["label,patient_id,split", *(f"pixel{n}" for n in range(16))])]
    for n, row in enumerate(create_noise(0, (24, 16))):
        lines.append(",".join(map(str, [n % 2, n // 4, "train" if n < 20 else "test", *row])))
    dataset = convert_and_open(
        write_files(tmp_path, {"d.csv": "\n".join(lines)}), validation_fraction=0.4
    )
    train, validation, test = (
        {(int(name.removeprefix("d.csv/")) - 1) // 4 for name in read_split(dataset, split)}
        for split in dataset.splits
    )
    assert (len(train), len(validation), test) == (3, 2, {5})


def test_npy_pairs_are_read_with_labels_or_masks(tmp_path):
    for name, array in {"X_train": COLOR, "y_train": LABELS, "Xtest": 255 - COLOR}.items():
        np.save(tmp_path / name, array)
    dataset = convert_and_open(tmp_path)
    assert_split_equals(dataset, "train", COLOR)
    assert_split_equals(dataset, "test", 255 - COLOR, None)
    np.save(tmp_path / "y_train", masks := COLOR[..., :1] % 3)
    _, mask = read_split(convert_and_open(tmp_path), "train")["X_train.npy/2"]
    assert np.array_equal(mask, masks[1, ..., 0])


def test_pixels_packed_in_one_cell_are_read_with_usage_splits(tmp_path):
    rows = [
        f"{label},{' '.join(map(str, pixels.ravel()))},{usage}"
        for usage in ("Training", "PublicTest", "PrivateTest")
        for label, pixels in zip(LABELS, GRAY, strict=True)
    ]
    write_files(tmp_path, {"faces.csv": "\n".join(["emotion,pixels,Usage", *rows])})
    dataset = convert_and_open(tmp_path)
    assert_split_equals(dataset, "train", GRAY)
    assert [split.example_count for split in dataset.splits.values()] == [6, 6, 6]


def test_task_chooses_between_label_and_mask_arrays(tmp_path):
    np.savez(tmp_path / "d.npz", images=GRAY, image_ids=LABELS, labels=LABELS, masks=GRAY % 2)
    with pytest.raises(UserError, match="labels and masks, set --task"):
        convert_and_open(tmp_path)
    assert_split_equals(convert_and_open(tmp_path, task="single_label"), "train", GRAY)
    assert convert_and_open(tmp_path, task="segmentation").classes == ("0", "1")


def test_pixel_columns_are_ordered_by_their_numbers(tmp_path):
    order = sorted(range(16), key=str)
    header = ",".join(["label", *(f"pixel{n}" for n in order)])
    rows = np.column_stack([LABELS, GRAY.reshape(6, 16)[:, order]])
    np.savetxt(tmp_path / "train.csv", rows, "%d", ",", header=header, comments="")
    assert_split_equals(convert_and_open(tmp_path), "train", GRAY)
