import numpy as np
import pytest

from image_shards.errors import UserError
from image_shards.sources.detection import read_source
from image_shards.sources.file_listing import Workspace
from image_shards.sources.task_inference import apply_task
from image_shards.utils.process_pool import ProcessPool
from tests.image_shards.helpers import create_noise, write_files


def read_targets(directory, **options):
    """Returns the classes, and the target of each id."""
    with Workspace() as workspace:
        source = read_source(str(directory), options, workspace, ProcessPool(1))
    apply_task(source, options.get("task"))
    return source.classes, {example.id: example.target for example in source.examples}


def read_regression_table(directory, table, **options):
    write_files(directory, ["a.png", "b.png", "c.png"])
    return read_targets(write_files(directory, {"train.csv": table}), task="regression", **options)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "-2", "3e-2"], [1.5, -2, 0.03]),
        (["1,5", "-2", "1.234,25"], [1.5, -2, 1234.25]),
        (["0,125", "1,250", "3"], [0.125, 1.25, 3]),
        (["$1,200.50", "$3", "$1,000,000"], [1200.5, 3, 1e6]),
        (["15 kg", "2.5 kg", "1 200"], [15, 2.5, 1200]),
        (["1", "#N/A", "NA"], [1]),
    ],
)
def test_regression_cells_are_parsed(tmp_path, cells, expected):
    rows = "".join(f"{name};{cell}\n" for name, cell in zip("abc", cells, strict=True))
    classes, targets = read_regression_table(tmp_path, "id;weight\n" + rows)
    assert (classes, list(targets.values())) == (("weight",), [(value,) for value in expected])


def test_ambiguous_comma_requires_decimal_separator(tmp_path):
    table = "id;price\na;1,250\nb;3\n"
    with pytest.raises(UserError, match=r"'1,250'.*--decimal_separator"):
        read_regression_table(tmp_path, table)
    assert read_regression_table(tmp_path, table, decimal_separator=",")[1]["a"] == (1.25,)
    assert read_regression_table(tmp_path, table, decimal_separator=".")[1]["a"] == (1250,)


@pytest.mark.parametrize("cell", ["heavy", "inf", "1e39", "2 lb"])
def test_invalid_regression_cell_is_rejected(tmp_path, cell):
    with pytest.raises(UserError, match=f"weight of train.csv contains '{cell}'"):
        read_regression_table(tmp_path, f"id,weight\na,1 kg\nb,2 kg\nc,{cell}\n")


def test_regression_target_is_the_only_continuous_column(tmp_path):
    table = "Id,Eyes,Face,Site,Pawpularity\na,1,0,x,63\nb,0,1,y,42\n"
    assert read_regression_table(tmp_path, table) == (("Pawpularity",), {"a": (63,), "b": (42,)})


def test_several_regression_targets_come_from_options_or_submission(tmp_path):
    table = "id,x,age,y\na,1,30,2\nb,3,40,4\n"
    with pytest.raises(UserError, match=r"could be x, age, y.*--label_column"):
        read_regression_table(tmp_path, table)
    assert read_regression_table(tmp_path, table, label_column=["y", "x"])[1]["b"] == (4, 3)
    write_files(tmp_path, {"sample_submission.csv": "y,id,x\n0,c,0\n"})
    expected = {"a": (1, 2), "b": (3, 4), "c": None}
    assert read_regression_table(tmp_path, table) == (("x", "y"), expected)


def test_arrays_and_numeric_directories_give_regression_targets(tmp_path):
    labels = [[0.5, 1], [np.nan, 2], [3, 4]]
    np.savez(tmp_path / "d.npz", images=create_noise(0, (3, 4, 4)), labels=labels)
    classes, targets = read_targets(tmp_path / "d.npz", task="regression")
    assert (classes, list(targets.values())) == (("0", "1"), [(0.5, 1), None, (3, 4)])
    directory = write_files(tmp_path / "ages", ["7/a.png", "31/b.png"])
    assert read_targets(directory, task="regression")[1] == {"7/a.png": (7,), "31/b.png": (31,)}


def test_soft_labels_are_validated_probabilities(tmp_path):
    write_files(tmp_path, ["a.png", "b.png"])
    write_files(tmp_path, {"t.csv": "id,label,y,x\na,y,0.75,0.25\nb,x,0,1\n"})
    expected = {"a": (0.75, 0.25), "b": (0, 1)}
    assert read_targets(tmp_path, soft_labels=True) == (("y", "x"), expected)
    write_files(tmp_path, {"t.csv": "id,y,x\na,0.75,0.5\n"})
    assert read_targets(tmp_path, soft_labels=True, task="multi_label")[1] == {"a": (0.75, 0.5)}
    with pytest.raises(UserError, match=r"sum to 1\.25"):
        read_targets(tmp_path, soft_labels=True)
    with pytest.raises(UserError, match="from 0 to 1"):
        read_targets(write_files(tmp_path, {"t.csv": "id,y,x\na,1.5,-0.5\n"}), soft_labels=True)
