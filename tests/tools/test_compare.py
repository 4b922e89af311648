import json

import pytest

from image_shards.errors import UserError
from pipeline.runs.history import write_history
from pipeline.runs.summary import read_summary
from pipeline.utils.cli import run_command
from tests.pipeline import helpers
from tests.pipeline.reporting.pages import get_section, parse_table
from tools.compare import compare


def write_run(directory, losses, metrics=None, fingerprint="0", **settings):
    directory.mkdir(parents=True)
    config = {
        "shardline_run_format": 2,
        "settings": helpers.create_settings(metric="accuracy", **settings).to_options(),
        "image": {"height": 8, "width": 8, "channels": 3, "resize": "crop"},
        "task": "single_label",
        "classes": helpers.CLASSES,
        "data_fingerprint": fingerprint,
    }
    config |= {"given": {}, "versions": {}, "hardware": "CPU", "runs_follow_rows": False}
    (directory / "config.json").write_text(json.dumps(config))
    history = [
        {"epoch": i, "step": i, "loss": x, "val_loss": None} for i, x in enumerate(losses, 1)
    ]
    write_history(str(directory), history, len(history))
    if metrics:
        metrics = {"steps": 50, "training_seconds": 1.5} | metrics
        (directory / "metrics.json").write_text(json.dumps(metrics))


@pytest.fixture(autouse=True)
def write_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    validation = {"validation": {"accuracy": 0.5, "quadratic_kappa": 0.1}}
    write_run(tmp_path / "<a>", [3, 2], validation | {"test": {"accuracy": 0.25}})
    write_run(tmp_path / "unfinished", [4], learning_rate=0.00005)
    write_run(tmp_path / "folds/fold-0", [2, 1], validation, "1", fold=0)
    write_run(tmp_path / "folds/fold-1", [4], validation, "2", fold=1)
    (tmp_path / "folds/metrics.json").write_text('{"cross_validation": {"accuracy": 0.75}}')


def test_compare_tabulates_scores_and_differing_settings(tmp_path):
    text = compare("<a>", "unfinished", "folds")
    scores, settings, note = text.split("\n\n")
    assert [line.split() for line in scores.splitlines()] == [
        ["run", "val_accuracy", "test_accuracy", "steps", "seconds"],
        ["<a>", "0.5000", "0.2500", "50", "1.5"],
        ["unfinished", "-", "-", "unfinished", "-"],
        ["folds", "0.7500", "-", "100", "3.0"],
    ]
    assert [line.split() for line in settings.splitlines()] == [
        ["run", "learning_rate", "fold"],
        ["<a>", "0.01", "-"],
        ["unfinished", "5e-05", "-"],
        ["folds", "0.01", "all"],
    ]
    assert "different examples" in note
    assert "different examples" not in compare("<a>", "unfinished", output="other.html")
    for page in ((tmp_path / "comparison.html").read_text(), text._repr_html_()):
        assert [row["val_accuracy"] for row in parse_table(page)] == ["0.5000", "", "0.7500"]
        assert get_section(page, "Training").count("<polyline") == 3
        assert "<a>" not in page


def test_history_of_folds_is_the_mean_of_those_that_reached_each_epoch():
    assert [row["loss"] for row in read_summary("folds").history] == [3, 1]


def test_command_takes_runs_as_positional_arguments(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["compare", "<a>", "--output", "x.html", "folds"])
    with pytest.raises(SystemExit, match="0"):
        run_command(compare)
    assert (tmp_path / "x.html").exists()
    assert capsys.readouterr().out == compare("<a>", "folds") + "\n"


def test_compare_replaces_only_its_own_output(tmp_path):
    assert compare("<a>", "folds") == compare("<a>", "folds")
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(UserError, match="exists and is not a comparison"):
        compare("<a>", "folds", output="mine.html")
    assert (tmp_path / "mine.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("runs", "output", "message"),
    [
        (["folds", "folds"], "a.html", "at least 2 run directories, but got 1"),
        (["folds", "typo"], "a.html", "typo is not a Shardline run"),
        (["folds", "<a>"], "a.csv", r"ending in \.html, not a\.csv"),
    ],
)
def test_compare_rejects_invalid_arguments(tmp_path, runs, output, message):
    with pytest.raises(UserError, match=message):
        compare(*runs, output=output)
    assert not (tmp_path / output).exists()
