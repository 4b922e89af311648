import os
from pathlib import Path

import numpy as np
import pytest

from pipeline.runs.checkpoints import Checkpoint, CheckpointManager, Progress
from pipeline.runs.persistence import warn_if_output_is_ephemeral


@pytest.mark.parametrize(
    ("variable", "run", "is_mounted", "expected_remedy"),
    [
        (
            "COLAB_RELEASE_TAG",
            "/content/runs/a",
            True,
            "it, set --output to a directory below /content/drive",
        ),
        ("COLAB_RELEASE_TAG", "/content/drive/MyDrive/a", False, "mount Drive"),
        ("COLAB_RELEASE_TAG", "/content/drive/MyDrive/a", True, ""),
        ("COLAB_RELEASE_TAG", "gs://bucket/a", False, ""),
        ("KAGGLE_KERNEL_RUN_TYPE", "/tmp/a", False, "below /kaggle/working"),
        ("KAGGLE_KERNEL_RUN_TYPE", "/kaggle/working/a", False, ""),
        ("ELSEWHERE", "/tmp/a", False, ""),
    ],
)
def test_ephemeral_output_logs_warning(
    monkeypatch, capsys, variable, run, is_mounted, expected_remedy
):
    monkeypatch.setenv(variable, "1")
    monkeypatch.setattr(Path, "is_mount", lambda _: is_mounted)
    warn_if_output_is_ephemeral(run)
    log = capsys.readouterr().err
    assert expected_remedy in log and bool(log) == bool(expected_remedy)


@pytest.fixture
def trashed_sizes(monkeypatch):
    """Colab's Drive mount moves a deleted file to the Trash, where it still uses the quota."""
    sizes, original_unlink = [], os.unlink

    def move_to_trash(path, **options):
        sizes.append(os.stat(path, **options).st_size)
        original_unlink(path, **options)

    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setattr(os, "unlink", move_to_trash)
    return sizes


def save_checkpoints(run, steps):
    manager = CheckpointManager(str(run))
    manager.restore()
    for step in steps:
        manager.save(Checkpoint(Progress(total_steps=9, step=step), [np.full(1000, step)], []))
    return manager


def test_old_checkpoints_use_no_space_in_drive_trash(tmp_path, trashed_sizes):
    manager = save_checkpoints(tmp_path, range(5))
    assert trashed_sizes == [0, 0, 0]
    latest, previous = manager.list_names()
    assert manager.restore().state[0][0] == 4
    Path(manager.directory, latest).write_bytes(b"corrupt")
    assert manager.restore().state[0][0] == 3 and manager.latest_valid_name == previous


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_linked_copy_of_old_checkpoint_is_not_truncated(tmp_path, trashed_sizes, create_link):
    manager = save_checkpoints(tmp_path / "run", [0])
    path = Path(manager.directory, *manager.list_names())
    content = (backup := path.rename(tmp_path / "backup.npz")).read_bytes()
    create_link(backup, path)
    save_checkpoints(tmp_path / "run", [1, 2])
    assert not path.exists() and backup.read_bytes() == content
