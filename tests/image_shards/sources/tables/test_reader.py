import io
import json
import unicodedata
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from image_shards.errors import UserError
from tests.image_shards.helpers import (
    convert_and_open,
    create_noise,
    get_findings,
    read_labels,
    read_split,
    write_files,
)

PLAIN_CSV = "id,label\n007,NA\n7,café au lait\nb,NA\nc,dog\n"
EXPECTED = {"007": "NA", "7": "café au lait", "b": "NA", "c": "dog"}
CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + PLAIN_CSV,
    "semicolons": PLAIN_CSV.replace(",", ";"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "CRLF": PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "title": "Labels, second round, final\n\n" + PLAIN_CSV,
    "padded title": "\ufeffLabels;\r\nExported;today\r\n;\r\n" + PLAIN_CSV.replace(",", ";"),
    "blank rows": "\n" + PLAIN_CSV.replace("\n", "\n\n,\n  \n"),
    "letter case": PLAIN_CSV.replace("id,label", "ID,Label"),
    "stray spaces": PLAIN_CSV.replace(",", " , ").replace("\n", "\u00a0\n"),
    "decomposed accents": unicodedata.normalize("NFD", PLAIN_CSV),
    "quotes": '"' + PLAIN_CSV.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "no header": PLAIN_CSV.removeprefix("id,label\n"),
    "unusual header": PLAIN_CSV.replace("id,label", "Bild,Tier"),
    "other order": "label,id\ndog,c\nNA,b\ncafé au lait,7\nNA,007",
    "index column": ",id,label\n0,007,NA\n1,7,café au lait\n2,b,NA\n3,c,dog\n",
    "empty columns": PLAIN_CSV.replace("\n", ",,\n"),
    "comment below": PLAIN_CSV + "4 images in all\n",
    "cp1252": PLAIN_CSV.encode("cp1252"),
    "UTF-16": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "repeated row": PLAIN_CSV + "c,dog\n",
}


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path, [f"images/{name}.png" for name in EXPECTED])


def convert_with_table(source, table, **options):
    return convert_and_open(write_files(source, {"train.csv": table}), **options)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_fingerprint(source, variant):
    clean, saved = (
        convert_with_table(source, PLAIN_CSV),
        convert_with_table(source, CSV_VARIANTS[variant]),
    )
    assert read_labels(saved) == {"train": EXPECTED}
    assert saved.fingerprint == clean.fingerprint


def test_parquet_list_column_is_multi_label(source):
    table = pa.table({"id": ["b", "c"], "labels": [["x", "y"], ["x"]]})
    parquet.write_table(table, f"{source}/labels.parquet")
    assert read_labels(convert_and_open(source)) == {"train": {"b": {"x", "y"}, "c": {"x"}}}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("id,x,y\nb,1,0\nc,0,1.0\n", {"b": "x", "c": "y"}),
        ("id,x,y,PatientID\nb,1,1,p\nc,0,0,q\n", {"b": {"x", "y"}, "c": set()}),
        ("id,x,y,Remarks\nb,1,0,blurred\nc,0,1,\n", {"b": "x", "c": "y"}),
        ("id,x,y,kfold\nb,1,0,0\nc,0,1,1\n", {"b": "x", "c": "y"}),
        ("id,tags\nb,x y\nc,y\n7,x\n", {"b": {"x", "y"}, "c": {"y"}, "7": {"x"}}),
        ("id,target\nb,3 12\nc,5\n", {"b": {"3", "12"}, "c": {"5"}}),
        ("id,labels\nb,red maple\nc,maple\n", {"b": "red maple", "c": "maple"}),
        ("id,label\nb,Dog\nc,dog\n7,dog\n", {"b": "dog", "c": "dog", "7": "dog"}),
        ("id,label\nb,A\nc,a\n", {"b": "A", "c": "a"}),
        ("id,label\nb,1.0\nc,2\n", {"b": "1", "c": "2"}),
        (
            "file,label\nB.JPG,x\nC:\\data\\images\\c.png,y\n",
            {"B.JPG": "x", "C:\\data\\images\\c.png": "y"},
        ),
        ("images/b.png 0\nimages/c.png 1\n", {"images/b.png": "0", "images/c.png": "1"}),
    ],
)
def test_label_formats_are_parsed(source, table, expected):
    assert read_labels(convert_with_table(source, table)) == {"train": expected}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,colour,shape\nb,red,round\nc,blue,flat\n", "could be colour, shape.*--label_column"),
        ("left,right,label\nb,7,x\nc,007,y\n", "could be left, right.*--id_column"),
        ("id,label\nb,x\nb,y\n", "different labels"),
        ("id,label\nb,x\nc,y,z\n7,x\n", "Expected 2 columns, got 3: c,y,z"),
        ("id,x,y\nb,1,0\nc,0,1\n7,#N/A,0\n", "x contains '#N/A'"),
        ("id,label,split\nb,x,train\nc,y,holdout\n", "split contains 'holdout'"),
        ("id,label,site\nb,,x\nc,,y\n", "no image with a label"),
        ("id,label\nb,x y\nc,x\n7,y\n007,x z\n", "--label_separator"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected_with_its_cause(source, table, message):
    with pytest.raises(UserError, match=message):
        convert_with_table(source, table)


@pytest.mark.parametrize("column_name", ["Patient ID", "subject", "participant_no", "video_id"])
def test_group_column_is_detected_and_keeps_groups_in_one_split(tmp_path, column_name):
    write_files(tmp_path, [f"{n}.png" for n in range(40)])
    table = f"id,label,lesion_id,{column_name}\n"
    table += "".join(f"{n},{n % 2},l{n},p{n // 4}\n" for n in range(40))
    actual = read_labels(convert_with_table(tmp_path, table, validation_fraction=0.3))
    train, validation = ({int(name) // 4 for name in split} for split in actual.values())
    assert (len(train), len(validation), len(train | validation)) == (7, 3, 10)


def test_table_with_only_patient_ids_groups_class_directories(tmp_path):
    classes = ("cat", "dog", "cat dog")
    expected = {f"{classes[n % 3]}/{n}.png": classes[n % 3] for n in range(40)}
    write_files(tmp_path, [*expected, "cat/unlisted.png"])
    table = "id,patient_id\n" + "".join(f"{n},p{n // 4}\n" for n in range(40))
    dataset = convert_with_table(tmp_path, table, validation_fraction=0.3)
    actual = read_labels(dataset)
    assert actual["train"] | actual["validation"] == expected
    train, validation = (
        {int(Path(name).stem) // 4 for name in split_labels} for split_labels in actual.values()
    )
    assert (len(train), len(validation), len(train | validation)) == (7, 3, 10)
    assert get_findings(dataset)["files with no row"] == ["cat/unlisted.png"]


def test_train_group_table_does_not_change_other_splits(tmp_path):
    splits = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    write_files(tmp_path, [f"{split}/{'xy'[n % 2]}/{n}.png" for n, split in enumerate(splits)])
    expected = read_labels(convert_and_open(tmp_path))
    table = "id,patient_id,Remarks\n" + "".join(f"{n},p{n // 2},fine\n" for n in range(8))
    assert read_labels(convert_with_table(tmp_path, table)) == expected


def test_patient_directories_are_not_classes(tmp_path):
    write_files(tmp_path, [f"p{n // 4}/{n}.png" for n in range(12)])
    table = "id,lesion_id,patient_id\n" + "".join(f"{n},l{n},p{n // 4}\n" for n in range(11))
    with pytest.raises(UserError, match="no column of labels"):
        convert_with_table(tmp_path, table + "11,l11,\n")


@pytest.mark.parametrize("columns", ["id,subject", "id,subject,label"])
def test_subject_column_equal_to_the_label_is_not_a_group(tmp_path, columns):
    write_files(tmp_path, [f"{n}.png" for n in range(8)])
    rows = [str(n) + f",{'xy'[n % 2]}" * columns.count(",") for n in range(8)]
    actual = read_labels(
        convert_with_table(tmp_path, "\n".join([columns, *rows]), validation_fraction=0.25)
    )
    assert sorted(actual["validation"].values()) == ["x", "y"]


@pytest.mark.parametrize("form", ["{0}/{1}.png", "{1}"])
def test_single_table_takes_splits_from_directories(tmp_path, form):
    rows = [("train", "a", "x"), ("train", "b", "y"), ("val", "c", "x")]
    rows += [("test", "d", "x"), ("test", "e", "y")]
    write_files(tmp_path, [f"{directory}/{name}.png" for directory, name, _ in rows])
    table = "id,label\n" + "".join(f"{form.format(*row)},{row[2]}\n" for row in rows)
    write_files(tmp_path, {"labels.csv": table, "sample_submission.csv": "id,label\nd,x\ne,x\n"})
    actual = {
        split: sorted(split_labels.values())
        for split, split_labels in read_labels(convert_and_open(tmp_path)).items()
    }
    assert actual == {"train": ["x", "y"], "validation": ["x"], "test": ["x", "y"]}


def test_column_options_override_detection(source):
    table = "left,right,colour,Shape Name\nb,7,red,very round\nc,007,blue,flat\n"
    dataset = convert_with_table(
        source, table, id_column="right", label_column="shape_name", label_separator=" "
    )
    assert read_labels(dataset) == {"train": {"7": {"very", "round"}, "007": {"flat"}}}
    with pytest.raises(UserError, match="--group_column is 'patient', but"):
        convert_with_table(source, PLAIN_CSV, group_column="patient")


def test_unmatched_rows_and_files_are_reported_and_ids_stay_inside_the_source(tmp_path):
    write_files(tmp_path, ["secret.png", *(f"source/{name}.png" for name in "abcd")])
    outside = ["../secret.png", f"{tmp_path}/secret.png"]
    table = "id,label\na,x\nb,y\nc,\n" + "".join(f"{name},z\n" for name in outside)
    dataset = convert_with_table(tmp_path / "source", table)
    assert dataset.classes == ("x", "y")
    assert get_findings(dataset) == {
        "rows with no file": outside,
        "rows with no label": ["c"],
        "files with no row": ["d.png"],
    }


@pytest.mark.parametrize("table", ["train.csv", "labels.csv"])
@pytest.mark.parametrize("listing", ["test.csv", "sample_submission.csv"])
def test_colliding_file_names_are_resolved_by_split(tmp_path, listing, table):
    write_files(tmp_path, ["train/1.png", "train/2.png", "test/1.png", "test/2.png", "test/3.png"])
    write_files(tmp_path, {listing: "id,label\n1,x\n2,x\n3,x\n"})
    dataset = convert_and_open(write_files(tmp_path, {table: "id,label\n1,x\n2,y\n3,y\n"}))
    assert read_labels(dataset) == {"train": {"1": "x", "2": "y"}, "test": dict.fromkeys("123")}
    assert not dataset.splits["test"].is_labeled
    for split in ("train", "test"):
        assert (read_split(dataset, split)["1"][0] == create_noise(f"{split}/1.png")).all()


def test_external_table_with_split_column_is_read(source, tmp_path_factory):
    table = write_files(
        tmp_path_factory.mktemp("elsewhere"), {"t.csv": "id,kind,split\nb,x,Train\nc,y,val\n"}
    )
    dataset = convert_and_open(source, labels=f"{table}/t.csv")
    assert read_labels(dataset) == {"train": {"b": "x"}, "validation": {"c": "y"}}


def test_table_takes_precedence_unless_labels_is_folders(tmp_path):
    write_files(tmp_path, ["part1/a.png", "part2/b.png"])
    assert convert_with_table(tmp_path, "id,label\na,x\nb,y\n").classes == ("x", "y")
    assert convert_and_open(tmp_path, labels="folders").classes == ("part1", "part2")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,label\na,blurred\n", "only 1 of its 4 images"),
        ("id,photographer\na,Ann\nb,Bo\nc,Ann\nd,Bo\n", "could be photographer"),
    ],
)
def test_metadata_table_does_not_replace_class_directories(tmp_path, table, message):
    write_files(tmp_path, ["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"])
    with pytest.raises(UserError, match=message):
        convert_and_open(write_files(tmp_path, {"notes.csv": table}))


def test_train_table_without_matching_rows_is_rejected(source):
    with pytest.raises(UserError, match=r"No row of train\.csv"):
        convert_with_table(source, "id,label\nx,1\ny,2\n")


@pytest.mark.parametrize("header", ["id,target", "My entry\n\nID,Target"])
def test_sample_submission_selects_the_label_column(source, header):
    write_files(source, {"sample_submission.csv": f"{header}\n7,0\n", "test.csv": "id\n7\n"})
    dataset = convert_with_table(source, "id,diagnosis,target\nb,nevus,0\nc,melanoma,1\n")
    assert read_labels(dataset) == {"train": {"b": "0", "c": "1"}, "test": {"7": None}}


@pytest.mark.parametrize("options", [{}, {"labels": "val/val_annotations.txt"}])
def test_train_directories_combine_with_a_validation_table(tmp_path, options):
    train = {f"train/{c}/images/{c}_0.JPEG": c for c in ("n01", "n02", "n03")}
    write_files(
        tmp_path, [*train, "val/images/v0.JPEG", "val/images/v1.JPEG", "test/images/t.JPEG"]
    )
    write_files(tmp_path, {"val/val_annotations.txt": "v0.JPEG\tn02\t0\t32\nv1.JPEG\tn01\t5\t60\n"})
    dataset = convert_and_open(tmp_path, **options)
    assert read_labels(dataset) == {
        "train": train,
        "validation": {"v0.JPEG": "n02", "v1.JPEG": "n01"},
        "test": {"test/images/t.JPEG": None},
    }
    assert not get_findings(dataset)


def test_test_table_must_match_class_directory_names(tmp_path):
    write_files(tmp_path, ["train/cat/a.png", "train/dog/b.png", "test/c.png", "test/d.png"])
    with pytest.raises(UserError, match="0, 1, but the class directories are cat, dog"):
        convert_and_open(write_files(tmp_path, {"test.csv": "id,label\nc,0\nd,1\n"}))


def encode_workbook(rows):
    """Returns a minimal OpenDocument spreadsheet."""
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    body = "".join(
        f"<table:table-row>{''.join(map(cell.format, r))}</table:table-row>" for r in rows
    )
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet">{body}</table:table>')
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.ods", encode_workbook([("id", "label"), *EXPECTED.items()])),
        ("labels.json", json.dumps(EXPECTED)),
        ("metadata.jsonl", "\n".join(json.dumps({"id": k, "y": v}) for k, v in EXPECTED.items())),
    ],
    ids=["workbook", "JSON", "JSON Lines"],
)
def test_other_table_formats_give_the_same_labels(source, name, content):
    assert read_labels(convert_and_open(write_files(source, {name: content}))) == {
        "train": EXPECTED
    }


def test_shift_jis_table_is_decoded(source):
    table = "ファイル,ラベル\nb,ネコ\nc,いぬ\n".encode("cp932")
    assert read_labels(convert_with_table(source, table)) == {"train": {"b": "ネコ", "c": "いぬ"}}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('id,y\nb,"[""x"", ""y, z""]"\nc,[]\n', {"b": {"x", "y, z"}, "c": set()}),
        ("id;y\nb;['x' 'y']\nc;['x']\n", {"b": {"x", "y"}, "c": {"x"}}),
        ("id;y\nb;[0, 1, 1]\nc;[1, 0, 0]\n", {"b": {"1", "2"}, "c": {"0"}}),
        ("id,y\nb,x\nb,y\nc,x\nc,z\n7,z\n", {"b": {"x", "y"}, "c": {"x", "z"}, "7": {"z"}}),
        ("id,x,y\nb,1,1\nc,-1,1\n", {"b": {"x", "y"}, "c": {"y"}}),
    ],
    ids=["JSON list", "NumPy list", "multi-hot list", "long format", "signed columns"],
)
def test_multi_label_formats_are_parsed(source, table, expected):
    assert read_labels(convert_with_table(source, table)) == {"train": expected}


def test_uncertain_labels_require_a_rule(source):
    table = "id,x,y\nb,1.0,1.0\nc,-1.0,\n7,0.0,1.0\n"
    with pytest.raises(UserError, match="--uncertain_labels"):
        convert_with_table(source, table)
    for rule, expected in (("positive", {"x"}), ("negative", set())):
        labels = read_labels(convert_with_table(source, table, uncertain_labels=rule))
        assert labels["train"]["c"] == expected


def test_imagenet_solution_tables_give_classes_and_not_coordinates(tmp_path):
    train = {f"Data/train/{c}/{c}_{n}.JPEG": c for c in ("n01", "n02") for n in (1, 2)}
    write_files(tmp_path, [*train, "Data/val/v_1.JPEG", "Data/val/v_2.JPEG"])
    files = {
        "LOC_train_solution.csv": "ImageId,PredictionString\nn01_1,n01 1 2 3 4\n",
        "LOC_val_solution.csv": "ImageId,PredictionString\n"
        "v_1,n02 0 1 5 6 n02 1 1 7 7 \nv_2,n01 1 2 3 4\n",
        "LOC_synset_mapping.txt": "n01 tench\nn02 goldfish\n",
    }
    labels = read_labels(convert_and_open(write_files(tmp_path, files)))
    assert labels == {"train": train, "validation": {"v_1": "n02", "v_2": "n01"}}


def test_ids_without_leading_zeros_match_padded_file_names(tmp_path):
    write_files(tmp_path, ["007.png", "100.png"])
    labels = read_labels(convert_with_table(tmp_path, "id,label\n7,x\n100,y\n"))
    assert labels == {"train": {"7": "x", "100": "y"}}


@pytest.mark.parametrize(
    ("encoding", "labels"), [("cp932", "犬 猫"), ("cp932", "良品 不良品"), ("cp1252", "été Öl")]
)
def test_table_with_few_non_ascii_characters_is_decoded(source, encoding, labels):
    expected = dict(zip(EXPECTED, labels.split() * 2, strict=True))
    rows = "".join(f"{key},{label},{'no remark ' * 9}\n" for key, label in expected.items())
    dataset = convert_with_table(source, f"id,label,notes\n{rows}".encode(encoding))
    assert read_labels(dataset) == {"train": expected}


@pytest.mark.parametrize(("encoding", "label"), [("cp1251", "кошка"), ("gbk", "苹果")])
def test_table_in_unsupported_code_page_is_rejected(source, encoding, label):
    with pytest.raises(UserError, match="Save it as CSV UTF-8"):
        convert_with_table(source, f"id,label\nb,{label}\nc,x\n".encode(encoding))


def test_full_width_digit_is_the_same_class(source):
    dataset = convert_with_table(source, "id,label\n007,1\n7,1\nb,\uff11\nc,2\n")
    assert read_labels(dataset) == {"train": {"007": "1", "7": "1", "b": "1", "c": "2"}}


@pytest.mark.parametrize(
    ("column", "cells", "split"),
    [
        ("is_test", "0 0 1 1", "test"),
        ("is_valid", "False False True True", "validation"),
        ("is_training_image", "1 1 0 0", "test"),
        ("phase", "train train val val", "validation"),
        ("is_valid", "1 1 1 0", "train"),
    ],
)
def test_split_column_is_detected_by_content(source, column, cells, split):
    rows = zip(EXPECTED, "xyxy", cells.split(), strict=True)
    table = f"id,label,{column}\n" + "\n".join(map(",".join, rows))
    labels = read_labels(convert_with_table(source, table))
    splits = {key: name for name, examples in labels.items() for key in examples}
    assert splits == {"007": "train", "7": "train", "b": split, "c": split}


def test_label_column_named_like_a_split_flag_is_kept(source):
    dataset = convert_with_table(source, "id,is_car,is_train\nb,1,0\nc,0,1\n")
    assert read_labels(dataset) == {"train": {"b": "is_car", "c": "is_train"}}


def test_row_with_zero_confidence_marks_an_absent_label(source):
    table = "id,LabelName,Confidence\nb,x,1\nb,y,1\nc,x,0\nc,y,1\n7,x,0\n"
    dataset = convert_with_table(source, table, task="multi_label")
    assert read_labels(dataset) == {"train": {"b": {"x", "y"}, "c": {"y"}, "7": set()}}
