"""Writes a trace for TensorBoard's profiler."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from image_shards import storage
from pipeline.runs.history import TENSORBOARD_DIRECTORY
from pipeline.training.callbacks.base import Callback, TrainState

PROFILED_CALL_INDEX = 2  # The first call of full length.


class Profiler(Callback):
    """Traces one call to the devices; in a very short run, the last."""

    def __init__(self, run: str) -> None:
        self._directory = storage.join(run, TENSORBOARD_DIRECTORY)

    @contextmanager
    def wrap_steps(self, state: TrainState) -> Iterator[None]:
        is_last = state.progress.step == state.progress.total_steps - 1
        if state.call_count != PROFILED_CALL_INDEX and not (
            is_last and state.call_count < PROFILED_CALL_INDEX
        ):
            yield
            return
        with tempfile.TemporaryDirectory() as local_directory:
            with state.train_step.engine.profile(local_directory):
                yield
            for file in storage.list_files(local_directory):
                source = storage.join(local_directory, file.name)
                storage.copy(source, storage.join(self._directory, file.name))
