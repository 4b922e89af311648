import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import convert_and_open, get_findings, read_labels, write_files

TRAIN, VALIDATION, TEST = "train", "validation", "test"
LAYOUTS = {
    "wrapper": {"pets/all/cat/1.png": (TRAIN, "cat"), "pets/all/dog/x/1.JPEG": (TRAIN, "dog")},
    "split spellings": {
        "Training/cat/1.png": (TRAIN, "cat"),
        "Training/dog/1.png": (TRAIN, "dog"),
        "valid/Dog/1.png": (VALIDATION, "dog"),
        "Testing/cat/1.png": (TEST, "cat"),
        "Testing/fox/1.png": (TEST, "fox"),
    },
    "doubled split directories": {
        "seg_train/seg_train/sea/1.png": (TRAIN, "sea"),
        "seg_train/seg_train/street/1.png": (TRAIN, "street"),
        "seg_test/seg_test/sea/1.png": (TEST, "sea"),
    },
    "prediction directory": {
        "seg_train/seg_train/sea/1.png": (TRAIN, "sea"),
        "seg_train/seg_train/street/1.png": (TRAIN, "street"),
        "seg_pred/seg_pred/1.png": (TEST, None),
    },
    "unlabeled directory": {
        "a/1.png": (TRAIN, "a"),
        "b/1.png": (TRAIN, "b"),
        "Unlabeled/1.png": (TEST, None),
    },
    "control and test": {"Control/1.png": (TRAIN, "Control"), "Test/1.png": (TRAIN, "Test")},
    "flat test": {
        "train/a/1.png": (TRAIN, "a"),
        "train/b/1.png": (TRAIN, "b"),
        "test/unknown/1.png": (TEST, None),
    },
    "test beside classes": {
        "a/1.png": (TRAIN, "a"),
        "b/1.png": (TRAIN, "b"),
        "test/1.png": (TEST, None),
    },
    "only the held-out images have a split directory": {
        "a/1.png": (TRAIN, "a"),
        "b/1.png": (TRAIN, "b"),
        "val/a/1.png": (VALIDATION, "a"),
        "val/b/1.png": (VALIDATION, "b"),
    },
    "classes named like splits": {
        "bus/1.png": (TRAIN, "bus"),
        "train/1.png": (TRAIN, "train"),
        "test_tube/1.png": (TRAIN, "test_tube"),
    },
    "a train among the classes of a split": {
        "train/bus/1.png": (TRAIN, "bus"),
        "train/train/1.png": (TRAIN, "train"),
        "val/train/1.png": (VALIDATION, "train"),
    },
    "splits inside classes": {
        "a/train/1.png": (TRAIN, "a"),
        "a/test/1.png": (TEST, "a"),
        "b/train/1.png": (TRAIN, "b"),
        "b/test/1.png": (TEST, "b"),
    },
    "label in the name": {f"train/{c}.{n}.jpg": (TRAIN, c) for c in ("cat", "dog") for n in (0, 1)}
    | {"test1/1.jpg": (TEST, None)},
    "camera names": {f"{c}_{n}.jpg": (TEST, None) for c in ("IMG", "DSC") for n in (0, 1)},
    "mask is a class": {"mask/1.png": (TRAIN, "mask"), "no_mask/1.png": (TRAIN, "no_mask")},
    "mask is a class of JPEG files": {
        f"{split}/images/{c}/1.jpg": (split, c) for split in (TRAIN, TEST) for c in ("mask", "bare")
    },
    "no extension": {"a/1": (TRAIN, "a"), "b/2": (TRAIN, "b")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_directory_layout_gives_splits_and_classes(tmp_path, layout):
    actual = read_labels(convert_and_open(write_files(tmp_path, list(LAYOUTS[layout]))))
    assert {name: (s, label) for s in actual for name, label in actual[s].items()} == LAYOUTS[
        layout
    ]


def test_hidden_files_are_ignored_and_unassigned_files_are_reported(tmp_path):
    ignored_files = [
        ".ipynb_checkpoints/1.png",
        "__MACOSX/a/1.png",
        "a/._1.png",
        "a/Thumbs.db",
        ".DS_Store",
    ]
    write_files(tmp_path, {"a/notes.odt": "x", "README": "x"})
    dataset = convert_and_open(
        write_files(tmp_path, ["a/1.png", "b/1.png", "cover.png", *ignored_files])
    )
    assert read_labels(dataset) == {TRAIN: {"a/1.png": "a", "b/1.png": "b"}}
    assert get_findings(dataset) == {
        "files that are not images": ["a/notes.odt"],
        "images outside the class folders": ["cover.png"],
    }


def test_prediction_directory_does_not_replace_a_labeled_test_split(tmp_path):
    write_files(tmp_path, [f"seg_{s}/seg_{s}/{c}/1.png" for s in (TRAIN, TEST) for c in "ab"])
    dataset = convert_and_open(write_files(tmp_path, ["seg_pred/seg_pred/1.png"]))
    assert sorted(read_labels(dataset)[TEST].values()) == ["a", "b"]
    ((heading, omitted),) = get_findings(dataset).items()
    assert "to predict them" in heading
    assert omitted == ["seg_pred/seg_pred/1.png"]


def test_numeric_classes_are_sorted_numerically(tmp_path):
    dataset = convert_and_open(write_files(tmp_path, [f"{n}/x.png" for n in range(11)]))
    assert dataset.classes == tuple(map(str, range(11)))


def test_invalid_utf8_in_a_class_name_is_escaped(tmp_path):
    dataset = convert_and_open(write_files(tmp_path, ["caf\udce9/1.png", "b/1.png"]))
    assert dataset.classes == ("b", "caf\\xe9")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([f"{s}/{c}/1.png" for s in ("colour", "grey") for c in "ab"], "could be colour, grey or"),
        (
            [f"{v}/train/{c}/1.png" for v in ("v1", "v2") for c in "ab"],
            "more than one dataset: v1, v2",
        ),
        (["train/1.png", "test/2.png"], "have no labels.*--labels"),
        (["placebo/1.png", "test/2.png"], "only placebo for training. If both are classes"),
    ],
)
def test_ambiguous_layout_is_rejected_with_the_alternatives(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        convert_and_open(write_files(tmp_path, files))


def test_nested_copy_of_the_dataset_is_not_a_class(tmp_path):
    copies = ["flowers/rose/1.png", "flowers/tulip/1.png"]
    dataset = convert_and_open(write_files(tmp_path, ["rose/1.png", "tulip/1.png", *copies]))
    assert dataset.classes == ("rose", "tulip")
    assert get_findings(dataset) == {"images outside the class folders": copies}


def test_initial_directories_are_skipped_and_other_levels_are_reported(tmp_path, capsys):
    places = write_files(tmp_path / "places", ["f/fern/1.png", "f/flax/1.png", "m/mall/in/1.png"])
    assert convert_and_open(places).classes == ("fern", "flax", "mall/in")
    assert convert_and_open(places, class_level=1).classes == ("f", "m")
    taxa = write_files(tmp_path / "taxa", ["pet/cat/1.png", "pet/dog/1.png", "tree/oak/1.png"])
    assert convert_and_open(taxa).classes == ("pet", "tree")
    assert "--class_level=2" in capsys.readouterr().err
    assert convert_and_open(taxa, class_level=2).classes == ("cat", "dog", "oak")


def test_photographs_in_a_directory_named_mask_are_a_class(tmp_path):
    dataset = convert_and_open(write_files(tmp_path, ["mask/1.png", "bare/1.png"]))
    assert dataset.classes == ("bare", "mask")
