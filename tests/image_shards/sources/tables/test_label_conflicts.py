import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import convert_and_open, read_labels, write_files

FILES = ["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]


def create_table(files, cells):
    return "id,label\n" + "".join(f"{n},{c}\n" for n, c in zip(files, cells.split(), strict=True))


@pytest.mark.parametrize("table", ["predictions.csv", "train.csv", "cat/out.tsv"])
@pytest.mark.parametrize(
    "cells", ["cat dog dog dog", "dog dog cat cat", "cat cat cat cat", "0 1 0 1", "x x x x"]
)
def test_table_that_contradicts_class_directories_requires_labels_option(tmp_path, table, cells):
    write_files(tmp_path, FILES)
    with pytest.raises(UserError, match=f"{table} disagrees .*--labels=folders"):
        convert_and_open(write_files(tmp_path, {table: create_table(FILES, cells)}))
    for flag in (table, "tables"):
        expected = dict(zip(FILES, cells.split(), strict=True))
        assert read_labels(convert_and_open(tmp_path, labels=flag)) == {"train": expected}
    assert read_labels(convert_and_open(tmp_path, labels="folders"))["train"]["cat/b.png"] == "cat"


@pytest.mark.parametrize(
    "files",
    [
        [f"{split}/{name}" for split in ("test", "train") for name in FILES],
        ["cat.0.png", "cat.1.png", "dog.0.png", "dog.1.png"],
    ],
)
def test_table_that_contradicts_test_directories_or_file_names_is_rejected(tmp_path, files):
    write_files(tmp_path, files)
    with pytest.raises(UserError, match="about 1 of"):
        convert_and_open(
            write_files(tmp_path, {"out.csv": create_table(files[:4], "cat dog dog dog")})
        )


def test_predictions_table_does_not_label_an_unlabeled_split(tmp_path):
    unlabeled = ["test/e.png", "test/f.png"]
    write_files(tmp_path, [*unlabeled, *(f"train/{name}" for name in FILES)])
    with pytest.raises(UserError, match=r"predictions\.csv may contain predictions"):
        convert_and_open(
            write_files(tmp_path, {"predictions.csv": create_table(unlabeled, "cat dog")})
        )


@pytest.mark.parametrize("cells", ["cat cat dog dog", "Cat Cat Dog Dog", "1 1 0 0"])
def test_table_that_agrees_with_class_directories_is_used(tmp_path, cells):
    write_files(tmp_path, FILES)
    dataset = convert_and_open(write_files(tmp_path, {"train.csv": create_table(FILES, cells)}))
    assert read_labels(dataset) == {"train": dict(zip(FILES, cells.split(), strict=True))}


def test_numbered_part_directories_are_not_classes(tmp_path):
    files = [f"images_part_{n // 2}/{name}.png" for n, name in enumerate("abcd")]
    write_files(tmp_path, files)
    assert convert_and_open(
        write_files(tmp_path, {"meta.csv": create_table(files, "x y x y")})
    ).classes == (
        "x",
        "y",
    )
