"""Runs steps under a `tf.distribute` strategy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from image_models.build import list_layers
from pipeline.engines.base import (
    Engine,
    ExecutionResult,
    PredictFunction,
    T,
    TrainFunction,
    flatten_rows,
)
from pipeline.engines.cpu.batch_norm import call_fused_batch_norm, supports_fused_batch_norm
from pipeline.engines.cpu.convolutions import select_convolution
from pipeline.engines.cpu.padding import install_padding
from pipeline.types import Batch, RemoteInput, StepSums, Tensor, TrainingInput
from pipeline.utils.autograph import without_autograph

GENERATOR_BYTES = 2**18  # Small batches are grouped to this size, as each yield takes the GIL.


class TensorFlowEngine(Engine):
    """Runs on the devices of `strategy`, whose `device_type` is "TPU", "GPU" or "CPU".

    If `is_simulated`, the devices are CPUs, and layers compute as they do on a TPU.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, device_type: str, is_simulated: bool = False
    ) -> None:
        self.strategy, self.device_type, self.is_simulated = strategy, device_type, is_simulated
        self.replica_count = strategy.num_replicas_in_sync
        self.host_index, self.host_count = 0, 1
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            self.host_index, self.host_count = get_host_index_and_count(strategy.cluster_resolver)
        # The training input never ends, and checking for its end would make shapes dynamic.
        strategy.extended.experimental_enable_get_next_as_optional = False

    def scope(self) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = self.strategy.scope()
        return scope

    def profile(self, directory: str) -> AbstractContextManager[Any]:
        profile: AbstractContextManager[Any] = tf.profiler.experimental.Profile(directory)
        return profile

    def install_kernels(self, model: keras.Model) -> None:
        if self.device_type != "CPU":
            return  # XLA is fastest with the stock layers.
        for layer in list_layers(model):
            if supports_fused_batch_norm(layer) and not self.is_simulated:
                layer.call = partial(call_fused_batch_norm, layer)
            if (convolve := select_convolution(layer)) and not self.is_simulated:
                layer.convolution_op = partial(convolve, layer)
        install_padding(model)

    def create_train_function(
        self,
        step: Callable[[Batch], Tensor],
        variables: Sequence[Any],
        training_input: TrainingInput | RemoteInput,
        batch_size: int,
        steps_per_execution: int,
    ) -> TrainFunction:
        input_errors: list[Exception] = []
        run_steps, iterator = self.compile_steps(step, training_input, batch_size, input_errors)

        def train(step_count: int) -> ExecutionResult:
            try:
                sums, finite_steps, total_wait_seconds = run_steps(
                    iterator, tf.constant(step_count)
                )
            except tf.errors.OpError:
                if input_errors:
                    raise input_errors.pop() from None
                raise
            return ExecutionResult(sums.numpy(), int(finite_steps), float(total_wait_seconds))

        return train

    def compile_steps(
        self,
        step: Callable[[Batch], Tensor],
        training_input: TrainingInput | RemoteInput,
        batch_size: int,
        input_errors: list[Exception],
    ) -> tuple[Any, Any]:
        """Returns a `tf.function` of an iterator and a step count, and the iterator.

        The count is a tensor, so one graph runs any number of steps. An exception in the input
        ends the iterator, and is appended to `input_errors`.
        """
        strategy, replica_batch_size = self.strategy, batch_size // self.replica_count
        resident = training_input.resident if isinstance(training_input, TrainingInput) else None

        def create_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
            if isinstance(training_input, TrainingInput):
                return _create_generator_dataset(training_input, replica_batch_size, input_errors)
            return training_input(
                context.input_pipeline_id, context.num_input_pipelines, replica_batch_size
            )

        batches = strategy.distribute_datasets_from_function(create_dataset)
        get_batch = self._create_resident_lookup(resident) if resident else lambda batch: batch
        replica_step = without_autograph(lambda batch: step(get_batch(batch)))

        @tf.function(autograph=False)
        def run_steps(iterator: Any, step_count: Tensor) -> tuple[Tensor, ...]:
            def run_step(_: Tensor, carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
                sums, finite_steps, total_wait_seconds = carry
                batch, wait_seconds = _get_next_timed(iterator, after=sums)
                if (
                    self.device_type == "CPU"
                ):  # Otherwise the timestamp may be taken after the step.
                    with tf.control_dependencies([wait_seconds]):
                        batch = tf.nest.map_structure(tf.identity, batch, expand_composites=True)
                results = strategy.run(replica_step, (batch,))
                sums += strategy.reduce("SUM", results, axis=None)
                finite_steps += tf.cast(tf.math.is_finite(sums[0]), tf.int32)
                return sums, finite_steps, total_wait_seconds + wait_seconds

            zeros = tf.zeros(len(StepSums._fields))
            initial_carry: tuple[Tensor, ...] = (
                zeros,
                tf.constant(0),
                tf.constant(0.0),
            )
            return self.run_loop(step_count, run_step, initial_carry)

        return run_steps, iter(batches)

    def _create_resident_lookup(self, examples: dict[str, np.ndarray]) -> Callable[[Tensor], Batch]:
        """Copies `examples` to each device. Returns a function from int32 indices to a batch."""
        with self.scope():
            variables = {
                name: tf.Variable(flatten_rows(array), trainable=False)
                for name, array in examples.items()
            }
        shapes = {name: array.shape[1:] for name, array in examples.items()}
        return lambda indices: {
            name: tf.reshape(tf.gather(array, indices), (indices.shape[0], *shapes[name]))
            for name, array in variables.items()
        }

    def create_predict_function(
        self, function: Callable[[Batch], Batch], variables: Sequence[Any]
    ) -> PredictFunction:
        predict = self.compile_prediction(function)

        def start_prediction(batch: Any) -> Callable[[], Batch]:
            with _disable_tensor_float_32():
                parts = self.strategy.experimental_local_results(predict(batch))
            return lambda: {
                name: np.concatenate([part[name] for part in parts]) for name in parts[0]
            }

        return start_prediction

    def compile_prediction(self, function: Callable[[Batch], Batch]) -> Any:
        """Returns a `tf.function` that runs `function` on each replica's part of a batch."""
        replica_function = without_autograph(self.jit_compile(function))

        @tf.function(autograph=False)  # Not a lambda: a TPU cluster is named after its function.
        def predict(batch: Batch) -> Batch:
            results: Batch = self.strategy.run(replica_function, (batch,))
            return results

        return predict

    def shard_batch(self, batch: Batch) -> Any:
        local_replica_count = self.replica_count // self.host_count
        parts = {name: np.split(array, local_replica_count) for name, array in batch.items()}
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: {
                name: tf.constant(
                    parts[name][context.replica_id_in_sync_group % local_replica_count]
                )
                for name in parts
            }
        )

    def _all_gather_vector(self, vector: np.ndarray) -> np.ndarray:
        local_replica_count = self.replica_count // self.host_count
        copies = self.shard_batch({"vector": np.tile(vector, (local_replica_count, 1))})["vector"]
        return np.asarray(self.strategy.gather(copies, axis=0))[::local_replica_count]

    def compute_gradients(
        self, function: Callable[[list[Tensor]], tuple[Tensor, T]], values: list[Tensor]
    ) -> tuple[list[Tensor], T]:
        with tf.GradientTape() as tape:
            tape.watch(values)
            loss, auxiliary = function(values)
        return tape.gradient(loss, values, unconnected_gradients="zero"), auxiliary

    def run_loop(self, count: int, body: Callable[[Tensor, T], T], carry: T) -> T:
        result: T = tf.while_loop(
            lambda index, _: index < count,
            lambda index, carry: (index + 1, body(index, carry)),
            (0, carry),
            parallel_iterations=1,
        )[1]
        return result

    def jit_compile(self, function: Callable[..., T]) -> Callable[..., T]:
        # A TPU compiles the whole step anyway, and on a CPU oneDNN beats XLA.
        if self.device_type != "GPU":
            return function
        compiled_function: Callable[..., T] = tf.function(
            function, jit_compile=True, autograph=False
        )
        return compiled_function

    def get_replica_index(self) -> Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def mean_over_replicas(self, values: list[Tensor]) -> list[Tensor]:
        if self.replica_count == 1 or not values:
            return values
        return list(tf.distribute.get_replica_context().all_reduce("MEAN", values))


def get_host_index_and_count(resolver: Any) -> tuple[int, int]:
    """Numbers the hosts of a `ClusterResolver` as TensorFlow does: the chief, then the workers."""
    jobs = resolver.cluster_spec().as_dict()
    chief_count, worker_count = (len(jobs.get(job, ())) for job in ("chief", "worker"))
    first_index = chief_count if resolver.task_type == "worker" else 0
    return first_index + resolver.task_id, chief_count + worker_count


def _create_generator_dataset(
    training_input: TrainingInput, row_count: int, errors: list[Exception]
) -> tf.data.Dataset:
    batch_count = max(1, GENERATOR_BYTES // (row_count * training_input.row_bytes))
    chunks = training_input.iterate(batch_count * row_count)
    peeked = [next(chunks)]

    def generate_chunks() -> Iterator[Any]:
        try:
            if peeked:
                yield peeked.pop()
            yield from chunks
        except Exception as error:  # tf.data would replace it with an error of its own.
            errors.append(error)

    static_size = row_count if batch_count == 1 else None
    signature = tf.nest.map_structure(
        lambda array: tf.TensorSpec((static_size, *array.shape[1:]), array.dtype), peeked[0]
    )
    batches = tf.data.Dataset.from_generator(generate_chunks, output_signature=signature)
    if batch_count > 1:
        batches = batches.prefetch(1).rebatch(row_count, drop_remainder=True)
    options = tf.data.Options()
    # Autotuning costs time on every element, and freeing an iterator can hang on its thread.
    options.autotune.enabled = False
    return batches.prefetch(2).with_options(options)


def _get_next_timed(iterator: Any, after: Tensor) -> tuple[Any, Tensor]:
    """Returns the next batch, requested once `after` is computed, and the seconds it took."""
    with tf.control_dependencies([after]):
        requested_at = tf.timestamp()
    with tf.control_dependencies([requested_at]):
        batch = next(iterator)
    with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
        return batch, tf.cast(tf.timestamp() - requested_at, tf.float32)


@contextmanager
def _disable_tensor_float_32() -> Iterator[None]:
    """Kernels read this setting as they launch, and XLA as it compiles, also for a TPU."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
