"""Checkpoints: plain arrays in one file, so that any engine and replica count can resume them."""

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from image_shards import storage
from image_shards.utils.console import logger
from pipeline.runs.persistence import remove_permanently
from pipeline.types import EpochRecord, StepSums

CHECKPOINT_DIRECTORY = "checkpoints"


@dataclass
class Progress:
    """How far a run has come. The data position and all randomness follow from `step`."""

    total_steps: int  # The length of the schedule, which a time budget may shorten.
    step: int = 0
    epoch_sums: StepSums = field(default_factory=lambda: StepSums(0.0, 0.0, 0.0))
    history: list[EpochRecord] = field(default_factory=list)
    best_epoch: int | None = None
    seconds: float = 0.0
    data_order: str | None = None  # The kind of shuffle, and the host count.
    has_order_changed: bool = False  # Whether earlier steps had another `data_order`.

    def to_json(self) -> dict[str, Any]:
        return {
            "steps": self.total_steps,
            "step": self.step,
            "epoch_sums": self.epoch_sums,
            "history": self.history,
            "best_epoch": self.best_epoch,
            "seconds": self.seconds,
            "data_order": self.data_order,
            "order_changed": self.has_order_changed,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            total_steps=stored["steps"],
            step=stored["step"],
            epoch_sums=StepSums(*stored["epoch_sums"]),
            history=stored["history"],
            best_epoch=stored["best_epoch"],
            seconds=stored["seconds"],
            data_order=stored.get("data_order"),
            has_order_changed=stored.get("order_changed", False),
        )


@dataclass
class Checkpoint:
    progress: Progress
    state: list[np.ndarray]  # Model weights, optimizer variables, then weight averages.
    best_weights: list[np.ndarray]


class CheckpointManager:
    """Saves and restores checkpoints, and keeps the latest two."""

    def __init__(self, run: str) -> None:
        self.directory = storage.join(run, CHECKPOINT_DIRECTORY)
        self.latest_valid_name: str | None = None

    def list_names(self) -> list[str]:
        """The checkpoints' file names, latest first."""
        names = (file.name for file in storage.list_files(self.directory))
        return sorted((n for n in names if re.fullmatch(r"step-\d{9}\.npz", n)), reverse=True)

    def restore(self) -> Checkpoint | None:
        """Returns the latest checkpoint that is not damaged."""
        for name in self.list_names():
            data = storage.read_bytes(path := storage.join(self.directory, name))
            try:
                checkpoint = _decode_checkpoint(data)
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
                logger.warning(f"{path} is damaged, and is skipped.")
                continue
            self.latest_valid_name = name
            return checkpoint
        self.latest_valid_name = None
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        name = f"step-{checkpoint.progress.step:09d}.npz"
        if name == self.latest_valid_name:
            return
        groups = {"state": checkpoint.state, "best_weights": checkpoint.best_weights}
        arrays: dict[str, Any] = {
            f"{group}/{index}": array
            for group in groups
            for index, array in enumerate(groups[group])
        }
        sizes = {group: len(groups[group]) for group in groups}
        header = json.dumps({"progress": checkpoint.progress.to_json(), "sizes": sizes}).encode()
        with storage.write_atomically(storage.join(self.directory, name)) as local_path:
            np.savez(local_path, header=np.frombuffer(header, np.uint8), **arrays)
        for stale_name in set(self.list_names()) - {name, self.latest_valid_name}:
            remove_permanently(storage.join(self.directory, stale_name))
        self.latest_valid_name = name


def _decode_checkpoint(data: bytes) -> Checkpoint:
    if zipfile.ZipFile(io.BytesIO(data)).testzip():  # NumPy may not read a member's checksum.
        raise zipfile.BadZipFile
    with np.load(io.BytesIO(data)) as arrays:
        header = json.loads(arrays["header"].tobytes())
        state, best_weights = (
            [arrays[f"{group}/{index}"] for index in range(header["sizes"][group])]
            for group in ("state", "best_weights")
        )
    return Checkpoint(Progress.from_json(header["progress"]), state, best_weights)
