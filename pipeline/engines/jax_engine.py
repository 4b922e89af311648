"""Runs steps with JAX: state is replicated, and the batch is sharded over one mesh axis."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.engines.base import (
    Engine,
    ExecutionResult,
    PredictFunction,
    T,
    TrainFunction,
    flatten_rows,
)
from pipeline.engines.cpu.padding import install_padding
from pipeline.engines.jax_initializers import initialize_on_host
from pipeline.engines.jax_layers import install_batch_norm
from pipeline.types import Batch, RemoteInput, StepSums, Tensor, TrainingInput

CHUNK_BYTES = 2**26  # The maximum input of one compiled loop, for each device.
PREFETCH_CHUNKS = 2
Carry = tuple[list[Tensor], Tensor, Tensor]  # Variable values, sums, finite step count.


class JaxEngine(Engine):
    """Runs on `devices`, the `jax.Device`s of all hosts, ordered by host."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.replica_count = len(devices)
        self.host_count, self.host_index = jax.process_count(), jax.process_index()
        self._is_cpu = devices[0].platform == "cpu"
        # XLA's CPU backend runs a loop of steps many times slower than the same steps one by one.
        self.uses_compiled_loop = not self._is_cpu
        mesh = Mesh(np.array(devices), ("batch",))
        self.replicated_sharding = NamedSharding(mesh, PartitionSpec())
        self.row_sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self.chunk_sharding = NamedSharding(mesh, PartitionSpec(None, "batch"))

    def scope(self) -> AbstractContextManager[Any]:
        return initialize_on_host()

    def install_kernels(self, model: keras.Model) -> None:
        install_batch_norm(model)
        if self._is_cpu:
            # Without the barrier, XLA folds the padding back into the convolution.
            install_padding(model, lambda *args: jax.lax.optimization_barrier(jnp.pad(*args)))

    def profile(self, directory: str) -> AbstractContextManager[Any]:
        return jax.profiler.trace(directory)

    def create_train_function(
        self,
        step: Callable[[Batch], Tensor],
        variables: Sequence[Any],
        training_input: TrainingInput | RemoteInput,
        batch_size: int,
        steps_per_execution: int,
    ) -> TrainFunction:
        assert isinstance(training_input, TrainingInput)
        chunk_steps = 1
        if self.uses_compiled_loop:
            step_bytes = training_input.row_bytes * batch_size // self.replica_count
            chunk_steps = max(1, min(steps_per_execution, CHUNK_BYTES // step_bytes))
        example_shapes: dict[str, tuple[int, ...]] = {}
        chunks = _prefetch(
            self.iterate_chunks(training_input, batch_size, chunk_steps, example_shapes)
        )
        resident = {
            name: self._replicate(flatten_rows(array))
            for name, array in (training_input.resident or {}).items()
        }
        run_steps = self.compile_steps(step, variables, example_shapes)
        chunk, position = None, chunk_steps

        def train(step_count: int) -> ExecutionResult:
            nonlocal chunk, position
            sums = self._replicate(np.zeros(len(StepSums._fields), np.float32))
            carry = (self._get_values(variables), sums, self._replicate(np.int32(0)))
            # Dispatch is asynchronous, so the devices run steps while more are queued.
            wait_seconds = 0.0
            while step_count:
                if position == chunk_steps:
                    requested_at = time.monotonic()
                    chunk, position = next(chunks), 0
                    if carry[1].is_ready():  # Otherwise the devices were not idle.
                        wait_seconds += time.monotonic() - requested_at
                stop = min(chunk_steps, position + step_count)
                carry = run_steps(carry, resident, chunk, np.array([position, stop], np.int32))
                step_count, position = step_count - (stop - position), stop
            for variable, value in zip(variables, carry[0], strict=True):
                variable.assign(value)
            return ExecutionResult(np.asarray(carry[1]), int(carry[2]), wait_seconds)

        return train

    def iterate_chunks(
        self,
        training_input: TrainingInput,
        batch_size: int,
        chunk_steps: int,
        example_shapes: dict[str, tuple[int, ...]],
    ) -> Iterator[Any]:
        """Yields input on the devices, with shape (chunk_steps, batch_size, example size).

        Indices and scalar labels have no last axis. Each field's example shape is recorded in
        `example_shapes`.
        """
        row_count = batch_size // self.host_count

        def transfer_array(array: np.ndarray) -> Tensor:
            if missing_count := chunk_steps * row_count - len(array):  # The end of the run.
                array = np.pad(array, [(0, missing_count)] + [(0, 0)] * (array.ndim - 1))
            steps = array.reshape(chunk_steps, row_count, *[-1] * (array.ndim > 1))
            return jax.make_array_from_process_local_data(self.chunk_sharding, steps)

        for batch in training_input.iterate(chunk_steps * row_count):
            example_shapes |= {
                name: x.shape[1:] for name, x in (training_input.resident or batch).items()
            }
            yield jax.tree.map(transfer_array, batch)

    def compile_steps(
        self,
        step: Callable[[Batch], Tensor],
        variables: Sequence[Any],
        example_shapes: dict[str, tuple[int, ...]],
    ) -> Any:
        """Returns a compiled function that runs the steps `bounds[0]` to `bounds[1]` of a chunk.

        The bounds are an array, so one program runs any number of steps.
        """

        def run_steps(carry: Carry, resident: Batch, chunk: Any, bounds: Tensor) -> Carry:
            def run_step(index: Tensor, carry: Carry) -> Carry:
                values, sums, finite_steps = carry
                rows = jax.tree.map(lambda steps: steps[index], chunk)
                if resident:
                    rows = {name: array[rows] for name, array in resident.items()}
                batch = {
                    name: array.reshape(-1, *example_shapes[name]) for name, array in rows.items()
                }
                with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                    sums += step(jax.lax.with_sharding_constraint(batch, self.row_sharding))
                values = [scope.get_current_value(variable) for variable in variables]
                return values, sums, finite_steps + jnp.isfinite(sums[0])

            if len(jax.tree.leaves(chunk)[0]) == 1:
                return run_step(0, carry)
            result: Carry = jax.lax.fori_loop(bounds[0], bounds[1], run_step, carry)
            return result

        return jax.jit(run_steps, donate_argnums=0, out_shardings=self.replicated_sharding)

    def create_predict_function(
        self, function: Callable[[Batch], Batch], variables: Sequence[Any]
    ) -> PredictFunction:
        def call_stateless(values: list[Tensor], batch: Batch) -> Batch:
            with (
                keras.StatelessScope(list(zip(variables, values, strict=True))),
                jax.default_matmul_precision("highest"),
            ):
                return function(batch)

        compiled_function = jax.jit(call_stateless, out_shardings=self.row_sharding)

        def start_prediction(batch: Any) -> Callable[[], Batch]:
            results = compiled_function(self._get_values(variables), batch)
            shards = {name: _get_local_shards(array) for name, array in results.items()}
            for shard in jax.tree.leaves(shards):
                shard.copy_to_host_async()
            return lambda: {name: np.concatenate(parts) for name, parts in shards.items()}

        return start_prediction

    def shard_batch(self, batch: Batch) -> Any:
        return jax.make_array_from_process_local_data(self.row_sharding, batch)

    def _get_values(self, variables: Sequence[Any]) -> list[Tensor]:
        for variable in variables:
            if variable.value.sharding != self.replicated_sharding:
                variable.assign(self._replicate(variable.value))
        return [variable.value for variable in variables]

    def _replicate(self, array: Any) -> Tensor:
        return jax.make_array_from_process_local_data(self.replicated_sharding, np.asarray(array))

    def _all_gather_vector(self, vector: np.ndarray) -> np.ndarray:
        return np.asarray(multihost_utils.process_allgather(vector))

    def compute_gradients(
        self, function: Callable[[list[Tensor]], tuple[Tensor, T]], values: list[Tensor]
    ) -> tuple[list[Tensor], T]:
        result: tuple[list[Tensor], T] = jax.grad(function, has_aux=True)(values)
        return result

    def run_loop(self, count: int, body: Callable[[Tensor, T], T], carry: T) -> T:
        result: T = jax.lax.fori_loop(0, count, body, carry)
        return result


def _prefetch(items: Iterator[T]) -> Iterator[T]:
    """Advances `items` on another thread, from now on and `PREFETCH_CHUNKS` ahead of the caller."""
    executor = ThreadPoolExecutor(1, "shardline-transfer")
    pending = deque(executor.submit(items.__next__) for _ in range(PREFETCH_CHUNKS))

    def iterate_results() -> Iterator[T]:
        while True:
            pending.append(executor.submit(items.__next__))
            yield pending.popleft().result()

    return iterate_results()


def _get_local_shards(array: Tensor) -> list[Tensor]:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return [shard.data for shard in shards]
