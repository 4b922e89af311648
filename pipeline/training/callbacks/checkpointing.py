"""Decides when a checkpoint is written."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from pipeline.runs.async_writer import AsyncWriter
from pipeline.runs.checkpoints import Checkpoint, CheckpointManager
from pipeline.training.callbacks.base import Callback, TrainState

CHECKPOINT_INTERVAL_SECONDS = 180


class Checkpointing(Callback):
    """Saves periodically, at each `--checkpoint_every` steps, on a stop request, and at the end."""

    def __init__(self, manager: CheckpointManager, verify_lock: Callable[[], None]) -> None:
        self._manager, self._writer = manager, AsyncWriter(verify_lock)
        self._last_save_time = time.monotonic()

    @contextmanager
    def wrap_training(self, state: TrainState) -> Iterator[None]:
        with closing(self._writer):
            yield
            self._writer.wait()

    def on_steps_end(self, state: TrainState) -> None:
        if self._writer.is_idle():
            self._writer.wait()  # Reports a failed write before the next one is due.
        is_due = time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS
        if not (is_due or state.is_stopping or state.is_period_end(state.plan.checkpoint_every)):
            return
        with state.timer.measure_phase("saving"):
            checkpoint = Checkpoint(
                replace(state.progress, history=list(state.progress.history)),
                state.copy_to_host(state.train_step.checkpoint_variables),
                state.best_weights,
            )
            if state.train_step.engine.is_chief:
                self._writer.submit(partial(self._manager.save, checkpoint))
        self._last_save_time = time.monotonic()
