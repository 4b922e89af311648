"""A progress bar and curves that update in a notebook's cell."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from math import isfinite

from image_shards.utils.console import logger
from pipeline.reporting.html import render_row
from pipeline.reporting.page import render_container, render_curves
from pipeline.training.callbacks.base import TrainState
from pipeline.training.callbacks.progress import ProgressLogger

UPDATE_INTERVAL_SECONDS = 1.0


def create_progress_callback() -> ProgressLogger:
    """`NotebookProgress` in a Jupyter kernel whose logger shows progress."""
    ipython = sys.modules.get("IPython")  # A kernel has imported it.
    is_notebook = ipython and getattr(ipython.get_ipython(), "kernel", None)
    is_displayed = is_notebook and logger.isEnabledFor(logging.INFO)
    return NotebookProgress() if is_displayed else ProgressLogger()


class NotebookProgress(ProgressLogger):
    """Replaces the text bar. The epochs' log lines remain, for the logs of a batch session."""

    @contextmanager
    def wrap_training(self, state: TrainState) -> Iterator[None]:
        from IPython.display import DisplayHandle

        self._handle, self._update_time = DisplayHandle(), time.monotonic()
        self._handle.display(_render_progress(state), raw=True)
        try:
            yield
        finally:
            self._handle.update(_render_progress(state), raw=True)

    def on_steps_end(self, state: TrainState) -> None:
        if time.monotonic() - self._update_time >= UPDATE_INTERVAL_SECONDS:
            self._handle.update(_render_progress(state), raw=True)
            self._update_time = time.monotonic()


def _render_progress(state: TrainState) -> dict[str, str]:
    """The display's content by MIME type."""
    step, total_steps = state.progress.step, state.progress.total_steps
    status = f"Step {step:,} of {total_steps:,}"
    if state.step_seconds > 0 and isfinite(state.step_seconds):
        status += f", {state.plan.batch.size / state.step_seconds:,.0f} images/s"
        if step < total_steps:
            status += (
                f", {timedelta(seconds=round((total_steps - step) * state.step_seconds))} left"
            )
    fragments = [f"<p><progress value={step} max={total_steps}></progress> {status}</p>"]
    if history := state.progress.history:
        names = ("loss", state.train_step.task.training_metric, state.plan.settings.metric)
        fragments.append(render_row(render_curves(history, names)))
    return {"text/plain": status, "text/html": render_container(fragments)}
