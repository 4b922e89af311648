import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import convert_and_open, read_labels, write_files


@pytest.mark.parametrize(
    ("codes", "name", "content"),
    [
        ("01", "classes.txt", "sea lion\nant\n"),
        ("12", "classes.txt", "sea lion\nant\n"),
        ("37", "labels.txt", "7 ant\n3 sea lion\n"),
        ("01", "signnames.csv", "ClassId,SignName\n0,sea lion\n1,ant\n"),
        ("01", "label_map.json", '{"0": "sea lion", "1": "ant"}'),
        ("01", "class_indices.json", '{"ant": 1, "sea lion": 0}'),
        ("01", "data.yaml", "nc: 2\nnames:\n  0: sea lion\n  1: 'ant'\n"),
    ],
)
def test_class_name_file_replaces_integer_classes(tmp_path, codes, name, content):
    files = [f"{code}/shot{code}.png" for code in codes]
    write_files(tmp_path, files)
    dataset = convert_and_open(write_files(tmp_path, {name: content}))
    assert read_labels(dataset)["train"] == dict(zip(files, ["sea lion", "ant"], strict=True))
    assert convert_and_open(tmp_path, class_names="none").classes == tuple(codes)


def test_codes_are_kept_for_a_sample_submission_unless_class_names_is_set(tmp_path):
    write_files(tmp_path, ["a.png", "b.png"])
    files = {"train.csv": "id,label\na,0\nb,1\n", "sample_submission.csv": "id,label\n"}
    write_files(tmp_path, files | {"labels.json": '["x", "y"]'})
    assert convert_and_open(tmp_path).classes == ("0", "1")
    assert convert_and_open(tmp_path, class_names="labels.json").classes == ("x", "y")


def test_incomplete_class_name_file_is_rejected(tmp_path):
    write_files(tmp_path, [f"{code}/a.png" for code in range(3)])
    with pytest.raises(UserError, match=r"unused files.*classes\.txt"):
        convert_and_open(write_files(tmp_path, {"classes.txt": "x\ny\n"}))
    with pytest.raises(UserError, match="distinct name to each of the classes 0, 1, 2"):
        convert_and_open(tmp_path, class_names="classes.txt")
