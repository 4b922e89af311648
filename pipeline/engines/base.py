"""Backend interface for placing variables on devices and running compiled steps."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipeline.types import Batch, RemoteInput, Tensor, TrainingInput

# For a batch of one image, TensorFlow does not let oneDNN reorder a convolution's kernel. On AVX2
# that leaves only the reference implementation, which is hundreds of times slower.
MIN_REPLICA_BATCH_SIZE = 2
T = TypeVar("T")


class ExecutionResult(NamedTuple):
    """The result of one call of a train function.

    Attributes:
        sums: A float32 vector with the fields of `StepSums`, summed over steps and replicas.
        finite_steps: The number of steps before the loss became NaN or infinite.
        input_wait_seconds: The time for which the devices were idle, waiting for input.
    """

    sums: np.ndarray
    finite_steps: int
    input_wait_seconds: float


TrainFunction = Callable[[int], ExecutionResult]
PredictFunction = Callable[[Any], Callable[[], Batch]]


class Engine(ABC):
    """Runs data-parallel steps: variables are replicated, and batches are split along axis 0.

    Step functions use `keras.ops` and the methods from `compute_gradients` on. With TensorFlow a
    step receives one replica's batch, and with JAX the global batch as a sharded array.

    Attributes:
        replica_count: The number of devices on all hosts.
        host_count: The number of processes that run the same program.
        host_index: This process's index, from 0. Host 0 is the chief, which writes the run.
    """

    replica_count: int
    host_count: int
    host_index: int

    @property
    def is_chief(self) -> bool:
        return self.host_index == 0

    def scope(self) -> AbstractContextManager[Any]:
        """Returns the context in which models and optimizers must be built."""
        return nullcontext()

    @abstractmethod
    def install_kernels(self, model: Any) -> None:
        """Replaces methods of the Keras `model`'s layers, in place, with faster equivalents.

        Weights and the serialized architecture are unchanged. Results differ only by rounding.
        """

    @abstractmethod
    def create_train_function(
        self,
        step: Callable[[Batch], Tensor],
        variables: Sequence[Any],
        training_input: TrainingInput | RemoteInput,
        batch_size: int,
        steps_per_execution: int,
    ) -> TrainFunction:
        """Returns a function that runs a given number of steps on the next batches.

        It compiles on its first call, and any step count reuses that program.

        Args:
            step: Updates `variables` from one batch, and returns a float32 vector with the fields
                of `StepSums`.
            variables: Every Keras variable that `step` assigns, or whose value changes between
                calls. Any other is compiled in as a constant.
            training_input: This host's examples, or the input function of a TensorFlow pod.
            batch_size: The global batch size, a multiple of `replica_count`.
            steps_per_execution: The usual step count of a call, which sizes input transfers.
        """

    @abstractmethod
    def shard_batch(self, batch: Batch) -> Any:
        """Splits this host's NumPy arrays along axis 0 among its replicas.

        Their length must be a multiple of the host's replica count, and equal on all hosts.
        """

    @abstractmethod
    def create_predict_function(
        self, function: Callable[[Batch], Batch], variables: Sequence[Any]
    ) -> PredictFunction:
        """Returns a function that dispatches `function` on a result of `shard_batch`.

        Each dispatch returns a function that waits for the outputs, and returns this host's rows
        of them as NumPy arrays. float32 matrix products have full precision, although TPUs and
        GPUs with TF32 round their operands by default.

        Args:
            function: Maps a batch to named tensors with one row for each example.
            variables: The Keras variables that `function` reads.
        """

    @abstractmethod
    def profile(self, directory: str) -> AbstractContextManager[Any]:
        """Returns a context that writes a TensorBoard profiler trace to a local `directory`."""

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every host's picklable `value`, by host index. All hosts must call it."""
        if self.host_count == 1:
            return [value]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        max_length = self._all_gather_vector(np.array([len(data)], np.int32)).max()
        padded = np.pad(data, (0, max_length - len(data) + -max_length % 4)).view(np.int32)
        return [pickle.loads(row.tobytes()) for row in self._all_gather_vector(padded)]

    def barrier(self) -> None:
        """Returns once every host has called it."""
        self.all_gather_object(None)

    @abstractmethod
    def _all_gather_vector(self, vector: np.ndarray) -> np.ndarray:
        """Stacks each host's int32 (length,) `vector` into (host_count, length)."""

    @abstractmethod
    def compute_gradients(
        self, function: Callable[[list[Tensor]], tuple[Tensor, T]], values: list[Tensor]
    ) -> tuple[list[Tensor], T]:
        """Differentiates `function`, which returns a scalar loss and auxiliary outputs.

        Returns:
            A gradient with the shape and dtype of each of `values`, zero where the loss does not
            depend on it, and the auxiliary outputs.
        """

    @abstractmethod
    def run_loop(self, count: int, body: Callable[[Tensor, T], T], carry: T) -> T:
        """Runs `carry = body(index, carry)` `count` times in the graph, and returns `carry`.

        Iterations do not overlap, so only one holds its activations in memory. `index` is an int32
        scalar, and `carry` must keep its structure, shapes and dtypes.
        """

    def jit_compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Compiles `function` with XLA where that is faster. It must contain no collectives."""
        return function

    def get_replica_index(self) -> Tensor:
        """Returns the index of the step's part of the global batch, as an integer scalar."""
        return 0

    def mean_over_replicas(self, values: list[Tensor]) -> list[Tensor]:
        """Returns the elementwise mean of each of `values` over all replicas."""
        return values


def flatten_rows(array: np.ndarray) -> np.ndarray:
    """Reshapes to (row_count, -1): TPUs pad the last axis to 128, which would inflate images."""
    return array.reshape(len(array), -1)
