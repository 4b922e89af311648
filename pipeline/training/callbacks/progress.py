"""Shows and records the progress of training."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from image_shards.utils.console import create_progress_bar, logger
from pipeline.runs.async_writer import AsyncWriter
from pipeline.runs.history import write_history
from pipeline.training.callbacks.base import Callback, TrainState
from pipeline.types import EpochRecord


class ProgressLogger(Callback):
    """A progress bar, and a log line for each epoch."""

    @contextmanager
    def wrap_training(self, state: TrainState) -> Iterator[None]:
        progress, batch_size = state.progress, state.plan.batch.size
        total, initial = progress.total_steps * batch_size, progress.step * batch_size
        with create_progress_bar("Training", total, initial=initial) as self._bar:
            yield

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        task, metric = state.train_step.task, state.plan.settings.metric
        names = dict.fromkeys(("loss", task.training_metric, "val_loss", f"val_{metric}"))
        values = [f"{name} {record[name]:.4f}" for name in names if record.get(name) is not None]
        logger.info(f"Epoch {record['epoch']} (step {record['step']}): {', '.join(values)}")

    def on_steps_end(self, state: TrainState) -> None:
        self._bar.total = state.progress.total_steps * state.plan.batch.size
        self._bar.update(state.progress.step * state.plan.batch.size - self._bar.n)


class HistoryWriter(Callback):
    """Writes history.csv and TensorBoard events. Epochs that end during a write join the next."""

    def __init__(self, run: str, verify_lock: Callable[[], None]) -> None:
        self._run, self._writer, self._written_count = run, AsyncWriter(verify_lock), 0

    @contextmanager
    def wrap_training(self, state: TrainState) -> Iterator[None]:
        with closing(self._writer):
            yield
            self._submit_history(state)
            self._writer.wait()

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        if self._writer.is_idle():
            self._submit_history(state)

    def _submit_history(self, state: TrainState) -> None:
        if len(history := list(state.progress.history)) > self._written_count:
            self._writer.submit(partial(write_history, self._run, history, self._written_count))
            self._written_count = len(history)
