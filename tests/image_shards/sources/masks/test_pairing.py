import shutil

import numpy as np
import pytest
from PIL import Image

from image_shards.errors import UserError
from image_shards.imaging.rle import encode_run_length
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    encode_image,
    get_findings,
    read_labels,
    write_files,
)

INDICES = np.tile(np.uint8([0, 0, 0, 1, 1, 1, 2, 2]), (8, 1))
COLORS = np.uint8([[0, 0, 0], [0, 0, 2], [128, 64, 0]])


def create_mask(*values):
    return np.uint8(values)[INDICES]


def encode_palette_image(indices):
    image = Image.fromarray(indices)
    image.putpalette([*COLORS.ravel().tolist(), *range(256 - 3)] + [7] * 506)
    return encode_image(image)


def get_stripe_classes(dataset, split="train"):
    """Returns the classes of the mask's three stripes."""
    return next(iter(read_labels(dataset)[split].values()))[0, [0, 3, 6]].tolist()


@pytest.mark.parametrize(
    ("content", "classes", "expected"),
    [
        (create_mask(0, 3, 255), ("0", "1", "2", "3"), [0, 3, 255]),
        (encode_palette_image(INDICES), ("0", "1", "2"), [0, 1, 2]),
        (create_mask(0, 255, 0), ("background", "foreground"), [0, 1, 0]),
        (create_mask(0, 127, 255), ("0", "127", "255"), [0, 1, 2]),
        (INDICES.astype(np.uint16), ("0", "1", "2"), [0, 1, 2]),
        (np.dstack([INDICES] * 3), ("0", "1", "2"), [0, 1, 2]),
        (COLORS[INDICES], ("#000000", "#000002", "#804000"), [0, 1, 2]),
    ],
    ids=["indices", "palette", "binary", "gray levels", "16-bit", "gray as RGB", "colors"],
)
def test_mask_values_are_mapped_to_classes(tmp_path, content, classes, expected):
    dataset = convert_and_open(
        write_files(tmp_path, {"images/a.jpg": create_noise(0), "masks/a_mask.png": content})
    )
    assert (dataset.classes, get_stripe_classes(dataset)) == (classes, expected)


@pytest.mark.parametrize(
    "content", [COLORS[INDICES], encode_palette_image(INDICES)], ids=["RGB", "palette"]
)
@pytest.mark.parametrize(
    "table",
    [
        {"class_dict.csv": "name, r, g, b\nroad,128,64,0\nsky,0,0,2\nVoid,0,0,0\n"},
        {"label_colors.txt": "128 64 0\troad\n0 0 2\tsky\n0 0 0\tVoid\n"},
    ],
)
def test_color_table_names_the_classes(tmp_path, content, table):
    dataset = convert_and_open(
        write_files(
            tmp_path, {"train/a.png": create_noise(0), "train_labels/a_L.png": content} | table
        )
    )
    assert (dataset.classes, get_stripe_classes(dataset)) == (("road", "sky"), [255, 1, 0])


def test_masks_option_pairs_files_and_reports_unpaired_ones(tmp_path):
    write_files(tmp_path, ["x/a.png", "x/b.png"])
    write_files(tmp_path, {"y/a.png": INDICES, "y/c.png": INDICES})
    for source in (tmp_path, tmp_path / "x"):
        dataset = convert_and_open(source, masks=str(tmp_path / "y"), mask_void=2)
        assert (dataset.classes, get_stripe_classes(dataset)) == (("0", "1"), [0, 1, 255])
        assert get_findings(dataset)["masks with no image"] == ["c.png"]
        assert len(get_findings(dataset)["images with no mask"]) == 1


def test_colliding_stems_are_paired_within_their_split(tmp_path):
    write_files(tmp_path, ["train/images/1.png", "val/images/1.png", "test/images/1.png"])
    dataset = convert_and_open(
        write_files(tmp_path, {"train/masks/1.png": INDICES, "val/masks/1.png": 2 - INDICES})
    )
    assert [get_stripe_classes(dataset, split) for split in dataset.splits] == [
        [0, 1, 2],
        [2, 1, 0],
        [255] * 3,
    ]
    assert not dataset.splits["test"].is_labeled


def test_cityscapes_ids_are_mapped_to_19_classes(tmp_path):
    for split in ("train", "test"):
        base = f"gtFine/{split}/ulm/{split}_01_gtFine"
        write_files(
            tmp_path, [f"leftImg8bit/{split}/ulm/{split}_01_leftImg8bit.png", f"{base}_color.png"]
        )
        write_files(
            tmp_path,
            {f"{base}_labelIds.png": create_mask(7, 33, 4), f"{base}_instanceIds.png": INDICES},
        )
    dataset = convert_and_open(tmp_path)
    assert (len(dataset.classes), dataset.classes[18], get_stripe_classes(dataset)) == (
        19,
        "bicycle",
        [0, 18, 255],
    )
    assert (dataset.splits["test"].example_count, dataset.splits["test"].is_labeled) == (1, False)


def test_pascal_voc_has_class_names_and_listed_splits(tmp_path):
    stems = [f"2007_00000{n}" for n in range(5)]
    files = {f"JPEGImages/{stem}.jpg": create_noise(stem) for stem in stems}
    for kind in ("Class", "Object"):
        files |= {
            f"Segmentation{kind}/{stem}.png": encode_palette_image(create_mask(0, 20, 255))
            for stem in stems[:2]
        }
    lists = {"train": stems[:1], "val": stems[1:2], "trainval": stems[:2]}
    files |= {
        f"ImageSets/Segmentation/{name}.txt": "\n".join(actual) for name, actual in lists.items()
    }
    files["ImageSets/Main/val.txt"] = "\n".join(stems)
    write_files(tmp_path / "VOCdevkit/VOC2012", files)
    dataset = convert_and_open(tmp_path)
    assert (dataset.classes[20], get_stripe_classes(dataset, "validation")) == (
        "tvmonitor",
        [0, 20, 255],
    )
    assert [split.example_count for split in dataset.splits.values()] == [1, 1]
    assert len(get_findings(dataset)["images with no mask"]) == 3


@pytest.mark.parametrize(
    "line",
    [
        "{0}",
        " {0} 1 1",
        "my images/{0}.jpg my masks/{0}_mask.png",
        "{0} {0}_mask.png",
        "{0}\tmasks/{0}_mask.png",
    ],
)
def test_split_lists_may_contain_names_with_spaces(tmp_path, line):
    lists = {"train": ["scan", "scan 3"], "val": ["scan 2", "scan 2 copy"]}
    for name, stems in lists.items():
        write_files(tmp_path, {f"{name}.txt": "\n".join(line.format(s) for s in stems)})
        for stem in stems:
            write_files(
                tmp_path,
                {f"images/{stem}.jpg": create_noise(stem), f"masks/{stem}_mask.png": INDICES},
            )
    actual = {
        split: sorted(split_labels)
        for split, split_labels in read_labels(convert_and_open(tmp_path)).items()
    }
    assert actual == {
        "train": ["images/scan 3.jpg", "images/scan.jpg"],
        "validation": ["images/scan 2 copy.jpg", "images/scan 2.jpg"],
    }


def test_missing_listed_file_does_not_match_a_prefix(tmp_path):
    for stem in ("scan", "other"):
        write_files(
            tmp_path, {f"images/{stem}.jpg": create_noise(stem), f"masks/{stem}.png": INDICES}
        )
    write_files(tmp_path, {"train.txt": "scan.jpg", "val.txt": "scan 2.jpg\nother.jpg"})
    assert list(read_labels(convert_and_open(tmp_path))["train"]) == ["images/scan.jpg"]


def test_oxford_pet_trimaps_have_class_names(tmp_path):
    for stem, listing in (("pug_1", "trainval"), ("pug_2", "test")):
        write_files(
            tmp_path,
            {
                f"images/{stem}.jpg": create_noise(stem),
                f"annotations/trimaps/{stem}.png": INDICES + 1,
            },
        )
        write_files(tmp_path, {f"annotations/{listing}.txt": f"{stem} 1 1 1\n"})
    dataset = convert_and_open(tmp_path)
    assert (dataset.classes, get_stripe_classes(dataset, "test")) == (
        ("pet", "background", "border"),
        [0, 1, 2],
    )


def test_camvid_has_11_classes_and_void(tmp_path):
    files = {
        "train/0001TP_1.png": create_noise(0),
        "trainannot/0001TP_1.png": create_mask(0, 10, 11),
    }
    dataset = convert_and_open(write_files(tmp_path, files))
    assert (len(dataset.classes), get_stripe_classes(dataset)) == (11, [0, 10, 255])


@pytest.mark.parametrize(
    ("header", "delimiter"), [("ImageId,ClassId", ","), ("ImageId_ClassId", "_")]
)
def test_run_length_table_gives_masks(tmp_path, header, delimiter):
    rows = [f"a.jpg{delimiter}{n},{encode_run_length(n == INDICES)}" for n in (1, 2)] + [
        f"b.jpg{delimiter}1,"
    ]
    write_files(tmp_path, {"train.csv": "\n".join([f"{header},EncodedPixels", *rows])})
    dataset = convert_and_open(
        write_files(tmp_path, ["train_images/a.jpg", "train_images/b.jpg", "test_images/c.jpg"])
    )
    masks = read_labels(dataset)["train"]
    assert dataset.classes == ("background", "1", "2")
    assert (masks["a.jpg"] == INDICES).all()
    assert not masks["b.jpg"].any()
    assert (dataset.splits["test"].example_count, dataset.source_size) == (1, (8, 8))


@pytest.mark.parametrize(
    "content",
    [
        create_noise(0, (32, 32, 3)),
        create_mask(0, 250, 255) - (create_noise(0, (8, 8)) % 40 * (INDICES == 1)),
    ],
)
def test_masks_with_too_many_values_are_rejected(tmp_path, content):
    files = {"images/a.png": create_noise(0), "masks/a.png": content}
    with pytest.raises(UserError, match="distinct pixel values"):
        convert_and_open(write_files(tmp_path, files))


def test_masks_option_resolves_inside_an_archive(tmp_path):
    directory = write_files(
        tmp_path / "source", {"set/x/a.png": create_noise(0), "set/y/a.png": INDICES}
    )
    dataset = convert_and_open(shutil.make_archive(tmp_path / "set", "zip", directory), masks="y")
    assert list(read_labels(dataset)["train"]) == ["set/x/a.png"]


def test_jpeg_masks_next_to_an_images_directory_are_masks(tmp_path):
    files = {
        "images/a.jpg": create_noise(0),
        "masks/a.jpg": encode_image(create_mask(0, 255, 0), "JPEG"),
    }
    dataset = convert_and_open(write_files(tmp_path, files))
    assert (dataset.classes, get_stripe_classes(dataset)) == (
        ("background", "foreground"),
        [0, 1, 0],
    )


def test_images_missing_from_a_run_length_table_get_empty_masks(tmp_path):
    write_files(tmp_path, ["train/a.png", "train/b.png", "unlabelled/c.png"])
    dataset = convert_and_open(write_files(tmp_path, {"train.csv": "id,EncodedPixels\na,1 8\n"}))
    masks = read_labels(dataset)["train"]
    assert {name: actual.sum() for name, actual in masks.items()} == {"a": 8, "train/b.png": 0}
    assert get_findings(dataset)["files with no row"] == ["unlabelled/c.png"]


@pytest.mark.parametrize("is_row_major", [False, True])
def test_run_length_order_is_inferred_from_the_stride(tmp_path, is_row_major):
    shape = np.zeros((20, 30), np.uint8)
    shape[4:15, 6:18] = 1
    table = f"id,rle_mask\na,{encode_run_length(shape.T if is_row_major else shape)}\n"
    dataset = convert_and_open(
        write_files(tmp_path, {"a.png": create_noise(0, (20, 30)), "train.csv": table})
    )
    assert (read_labels(dataset)["train"]["a"] == shape).all()


def create_square_source(directory, is_row_major, contrast):
    shape = np.zeros((32, 32), np.uint8)
    shape[3:12, 14:28] = 1
    table = f"id,rle_mask\na,{encode_run_length(shape.T if is_row_major else shape)}\n"
    image = create_noise(0, (32, 32)) // 4 + contrast * shape
    return write_files(directory, {"a.png": image, "train.csv": table}), shape


@pytest.mark.parametrize("is_row_major", [False, True])
def test_run_length_order_of_a_square_image_is_inferred_from_edges(tmp_path, is_row_major):
    source, shape = create_square_source(tmp_path, is_row_major, contrast=60)
    dataset = convert_and_open(source)
    assert (read_labels(dataset)["train"]["a"] == shape).all()
    assert dataset.rle_row_major == is_row_major


def test_undetermined_run_length_order_is_logged_and_can_be_set(tmp_path, capsys):
    source, shape = create_square_source(tmp_path, is_row_major=True, contrast=0)
    assert (read_labels(convert_and_open(source))["train"]["a"] == shape.T).all()
    assert "assumed to be counted by columns" in capsys.readouterr().err
    assert (read_labels(convert_and_open(source, run_order="rows"))["train"]["a"] == shape).all()


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("VOC2007/JPEGImages/000001.jpg", "VOC2007/SegmentationClass/000001.png"),
        ("images/rock_1.jpg", "trimaps/rock_1.png"),
        ("CamVid/train/1.png", "CamVid/trainannot/1.png"),
        ("leftImg8bit/a_leftImg8bit.png", "gtFine/a_gtFine_labelIds.png"),
    ],
)
def test_layout_of_a_known_dataset_does_not_apply_its_classes(tmp_path, image, mask):
    write_files(tmp_path, {image: create_noise(0), mask: INDICES + 1})
    assert convert_and_open(tmp_path).classes == ("0", "1", "2", "3")
    assert convert_and_open(tmp_path, class_names="pascal_voc").classes[1] == "aeroplane"


def test_masks_next_to_images_take_names_from_classes_csv(tmp_path):
    for split in ("train", "valid"):
        files = {"a.jpg": create_noise(split), "a_mask.png": INDICES}
        files["_classes.csv"] = "Pixel Value, Class\n0, background\n1, fern\n2, moss"
        write_files(tmp_path / split, files)
    dataset = convert_and_open(tmp_path)
    assert dataset.classes == ("background", "fern", "moss")
    assert get_stripe_classes(dataset, "validation") == [0, 1, 2]


def test_smoothed_binary_masks_are_thresholded(tmp_path):
    mask = np.tile(np.uint8([0] * 6 + [40, 100, 160, 220] + [255] * 6), (16, 1))
    write_files(tmp_path, {"images/a.png": create_noise(0, (16, 16)), "masks/a.png": mask})
    dataset = convert_and_open(tmp_path)
    assert dataset.classes == ("background", "foreground")
    assert np.array_equal(read_labels(dataset)["train"]["images/a.png"], mask > 127)


@pytest.mark.parametrize("defects", [["dent"], ["dent", "stain"]])
def test_anomaly_layout_is_rejected_and_its_test_directory_converts(tmp_path, defects):
    write_files(tmp_path, ["train/good/0.png", *(f"test/{d}/0.png" for d in ("good", *defects))])
    write_files(tmp_path, {f"ground_truth/{name}/0_mask.png": INDICES for name in defects})
    with pytest.raises(UserError, match=f"anomaly detection.*--source={tmp_path}/test"):
        convert_and_open(tmp_path)
    dataset = convert_and_open(tmp_path / "test", masks=str(tmp_path / "ground_truth"))
    assert sorted(read_labels(dataset)["train"]) == [f"{name}/0.png" for name in defects]


def test_masks_option_selects_one_of_two_mask_directories(tmp_path):
    files = {"annotations/1_annotation.png": INDICES, "masks/1_mask.png": create_mask(0, 255, 0)}
    write_files(tmp_path, files | {"images/1_image.png": create_noise(0)})
    assert convert_and_open(tmp_path, masks="annotations").classes == ("0", "1", "2")
