"""The types that pass between the packages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Tensor = Any  # Of whichever framework Keras runs on.
Batch = dict[str, Tensor]
Metrics = dict[str, Any]  # One split's entry in metrics.json.
EpochRecord = dict[str, Any]  # One row of history.csv.


class StepSums(NamedTuple):
    """The order of the vector that a training step returns. Each is a sum over the targets."""

    loss: Tensor
    metric: Tensor  # Of the task's `training_metric`.
    target_count: Tensor


class HardExample(NamedTuple):
    """An example that the model gets wrong, for the report."""

    error_score: float
    id: str
    image: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    heat_map: np.ndarray | None = None  # At the resolution of the model's last feature map.


@dataclass(frozen=True)
class TrainingInput:
    """One host's training examples, in order.

    Attributes:
        iterate: Takes a row count and yields NumPy batches of that size; the last may be shorter.
            The sequence of examples does not depend on the row count.
        row_bytes: The size of one row of such a batch.
        resident: Examples to store on every device. If set, a batch is an int32 vector of indices
            into them.
    """

    iterate: Callable[[int], Iterator[Any]]
    row_bytes: int
    resident: dict[str, np.ndarray] | None = None


# For a TensorFlow pod: from host index, host count and row count to an endless `tf.data.Dataset`.
RemoteInput = Callable[[int, int, int], Any]
