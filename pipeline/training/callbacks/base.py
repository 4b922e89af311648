"""The interface of a callback, and the state that callbacks share."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from image_shards.errors import UserError
from pipeline.planning.plan import TrainingPlan
from pipeline.runs.checkpoints import Progress
from pipeline.training.step.train_step import TrainStep
from pipeline.training.timing import PhaseTimer
from pipeline.types import EpochRecord


class TrainingStoppedError(UserError):
    """Training ended early, and its checkpoints are valid."""


@dataclass
class TrainState:
    plan: TrainingPlan
    train_step: TrainStep
    progress: Progress
    timer: PhaseTimer
    best_weights: list[np.ndarray] = field(default_factory=list)
    is_stopping: bool = False  # The loop ends after this iteration, and the run can be resumed.
    call_count: int = 0  # Calls to the devices in this process.
    # These exclude the first call and the first validation, which compile.
    step_seconds: float = math.inf
    validation_seconds: float = 0.0

    def is_period_end(self, period: int | None) -> bool:
        """Whether the step count is a multiple of `period`, or the schedule has ended."""
        step = self.progress.step
        return step == self.progress.total_steps or bool(period and step % period == 0)

    def copy_to_host(self, variables: list[Any]) -> list[np.ndarray]:
        """Raises TrainingStoppedError if a value is not finite."""
        arrays = [np.array(variable.numpy()) for variable in variables]
        if not all(np.isfinite(array).all() for array in arrays):
            raise create_divergence_error(self.progress.step)
        return arrays


class LoopRequest(NamedTuple):
    """What one callback on one host needs from the loop."""

    should_stop: bool = False
    total_steps: int | None = None  # A new length for the schedule.


class Callback:
    """Hooks of the training loop, in the order of their calls. They run on every host."""

    def wrap_training(self, state: TrainState) -> AbstractContextManager[Any]:
        """A context around the whole loop."""
        return nullcontext()

    def wrap_steps(self, state: TrainState) -> AbstractContextManager[Any]:
        """A context around one call to the devices, which runs one or more steps."""
        return nullcontext()

    def get_request(self, state: TrainState) -> LoopRequest:
        """The loop applies the strictest request of any callback on any host."""
        return LoopRequest()

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        """`record` is the last row of `state.progress.history`, and may be extended."""

    def on_steps_end(self, state: TrainState) -> None:
        """Called after each call to the devices, and after any `on_epoch_end`."""


def create_divergence_error(step: int) -> TrainingStoppedError:
    return TrainingStoppedError(
        f"Training diverged at step {step}: the loss or the weights became NaN or infinite. "
        "Earlier weights are kept. Try a lower --learning_rate, with a new --output."
    )
