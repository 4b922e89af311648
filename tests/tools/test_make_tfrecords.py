import subprocess
import sys

import pytest

from image_shards.errors import UserError
from tests.image_shards.helpers import write_files
from tools.make_tfrecords import make_tfrecords

NAMES = [f"{label}/{n}.png" for label in ("cat", "dog") for n in range(5)]


def run_command(*flags):
    arguments = [sys.executable, "-m", "tools.make_tfrecords", *flags]
    return subprocess.run(arguments, capture_output=True, text=True)


def test_command_prints_inferred_settings(tmp_path):
    source = write_files(tmp_path / "in", NAMES)
    process = run_command(
        f"--source={source}", f"--output={tmp_path}/out", "--validation_fraction=0.2"
    )
    assert "class directories" in process.stderr
    for line in (
        "8x8x3, stored as raw pixels",
        "validation: 2 examples in 1 shard",
        "cat 4, dog 4",
    ):
        assert line in process.stdout


def test_user_error_prints_one_line_and_exits_with_status_1(tmp_path):
    process = run_command(f"--source={tmp_path}/typo", f"--output={tmp_path}/out")
    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr == f"Error: {tmp_path}/typo does not exist. Check the path.\n"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ([], {}, "is empty"),
        ({"notes.txt": "x"}, {}, "no image file or known container, only notes.txt"),
        (NAMES, {"image_size": 0}, "--image_size must be at least 1 .*not 0"),
        (NAMES, {"label_separator": ""}, "--label_separator is empty"),
        (NAMES, {"folds": 50}, "too few images"),
        (NAMES, {"labels": ["typo.csv"]}, "--labels=typo.csv exists neither"),
        (NAMES, {"group_column": "patient"}, "--group_column needs a table"),
    ],
)
def test_invalid_source_or_flag_creates_no_output(tmp_path, files, options, message):
    (tmp_path / "in").mkdir()
    with pytest.raises(UserError, match=message):
        make_tfrecords(write_files(tmp_path / "in", files), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_output_directory_with_unrelated_files_is_not_modified(tmp_path):
    output = write_files(tmp_path / "out", {"dataset_info.json": "mine"})
    with pytest.raises(UserError, match=r"contains dataset_info\.json"):
        make_tfrecords(write_files(tmp_path / "in", NAMES), output)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_paths_accept_tilde_and_path_objects(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(write_files(tmp_path / "in", NAMES))
    write_files(tmp_path, {"t.csv": "id,label\ncat/0.png,x\ndog/0.png,y\n"})
    assert "x, y" in make_tfrecords("~/in", "~/out", labels=tmp_path / "t.csv")
    assert (tmp_path / "out/dataset_info.json").exists()


def test_summary_is_printed_in_an_ascii_locale(tmp_path, monkeypatch):
    source = write_files(
        tmp_path / "in", [f"{label}/{n}.png" for label in ("café", "猫") for n in "12"]
    )
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    process = run_command(f"--source={source}", f"--output={tmp_path}/out")
    assert (process.returncode, "Classes (2): caf\\xe9, \\u732b" in process.stdout) == (0, True)
    assert (tmp_path / "out/label.labels.txt").read_bytes() == "café\n猫\n".encode()
