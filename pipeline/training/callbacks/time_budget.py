"""Fits the schedule to `--max_minutes`."""

import math
import time

from pipeline.training.callbacks.base import Callback, LoopRequest, TrainState

FINALIZATION_FRACTION = 0.05  # Of the remaining time, reserved for the final scores and files.


class TimeBudget(Callback):
    """Shortens the schedule, so that the learning rate has decayed by `deadline` (monotonic)."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline

    def get_request(self, state: TrainState) -> LoopRequest:
        progress, settings = state.progress, state.plan.settings
        if (
            math.inf in (self._deadline, state.step_seconds)
            or progress.step == progress.total_steps
        ):
            return LoopRequest()
        remaining_seconds = (self._deadline - time.monotonic()) * (1 - FINALIZATION_FRACTION)
        remaining_seconds -= 3 * state.validation_seconds
        step_seconds = state.step_seconds + state.validation_seconds / settings.steps_per_epoch
        step_count = max(0, int(remaining_seconds / step_seconds))
        return LoopRequest(total_steps=min(settings.steps, progress.step + step_count))
