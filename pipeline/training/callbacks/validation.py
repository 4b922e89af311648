"""Validation after each epoch, the best weights, and early stopping."""

import math
import time

from image_shards.utils.console import logger
from pipeline.inference.evaluator import Evaluator
from pipeline.training.callbacks.base import Callback, TrainState
from pipeline.types import EpochRecord


class Validation(Callback):
    """Adds the validation metrics to each epoch's record, with the prefix `val_`."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._is_compiled = evaluator, False

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        start_time = time.monotonic()
        with state.timer.measure_phase("scoring"):
            metrics = self._evaluator.evaluate(use_cache=True).accumulator.compute_metrics()
        if self._is_compiled:
            state.validation_seconds = time.monotonic() - start_time
        self._is_compiled = True
        record |= {f"val_{k}": v for k, v in metrics.items() if k not in ("examples", "per_class")}


class BestWeights(Callback):
    """Keeps the weights of the best epoch by `--metric`; of equal epochs, the latest."""

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        values = _get_monitored_values(state)
        if values[-1] == max(values):
            state.best_weights = state.copy_to_host(state.train_step.evaluation_weights)
            state.progress.best_epoch = record["epoch"]


class EarlyStopping(Callback):
    """Ends the schedule after `--patience` epochs with no better `--metric`."""

    def on_epoch_end(self, state: TrainState, record: EpochRecord) -> None:
        settings, values = state.plan.settings, _get_monitored_values(state)
        if 0 < settings.patience < len(values) - values.index(max(values)):
            logger.info(f"No better {settings.metric} for {settings.patience} epochs.")
            state.progress.total_steps = state.progress.step


def _get_monitored_values(state: TrainState) -> list[float]:
    """Each epoch's `--metric`, signed so that higher is better; -inf where it is undefined."""
    metric = state.plan.settings.metric
    sign = 1 if state.train_step.task.get_metric_directions()[metric] == "max" else -1
    values = (record.get(f"val_{metric}") for record in state.progress.history)
    return [-math.inf if x is None or math.isnan(x) else sign * x for x in values]
