"""A real `TPUStrategy` on a machine with no TPU, and checks on the graphs that it traces."""

from contextlib import suppress
from functools import cache

import tensorflow as tf
from tensorflow.python.distribute import tpu_strategy
from tensorflow.python.framework import kernels

from pipeline.devices.selection import get_package_version
from pipeline.engines.tensorflow_engine import TensorFlowEngine

# Only the tensorflow-tpu wheel has the TPU's kernel table. Elsewhere the CPU's is used instead.
HAS_TPU_KERNELS = bool(get_package_version("tensorflow-tpu"))
KERNEL_DEVICE = "XLA_TPU_JIT" if HAS_TPU_KERNELS else "XLA_CPU_JIT"
# These are rewritten before compilation. A CPU build has no kernels for the TPU's collectives.
REWRITTEN_OPERATIONS = {"TPUReplicateMetadata", "Placeholder"}
REWRITTEN_OPERATIONS |= set() if HAS_TPU_KERNELS else {"CrossReplicaSum", "AllToAll"}


class EightCoreResolver(tf.distribute.cluster_resolver.TPUClusterResolver):
    def get_tpu_system_metadata(self):
        names = [f"/job:localhost/replica:0/task:0/device:TPU:{i}" for i in range(8)]
        devices = [type("Device", (), {"name": name}) for name in names]
        return tf.tpu.experimental.TPUSystemMetadata(8, 1, 8, None, devices)


@cache
def register_xla_kernels():
    """XLA registers them on first use. tensorflow-tpu then fails to run the result on the CPU."""
    with suppress(tf.errors.NotFoundError):
        tf.function(tf.negative, jit_compile=True)(1.0)
    assert _list_xla_kernels("Conv2D"), f"no {KERNEL_DEVICE} kernels are registered"


def create_tpu_engine():
    register_xla_kernels()
    tf.config.set_soft_device_placement(True)
    strategy = tf.distribute.TPUStrategy(EightCoreResolver("local"))
    assert isinstance(strategy, tpu_strategy.TPUStrategyV2)
    strategy._enable_packed_variable_in_eager_mode = False
    distribute = strategy.distribute_datasets_from_function
    on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    strategy.distribute_datasets_from_function = lambda function: distribute(function, on_host)
    return TensorFlowEngine(strategy, "TPU")


def iterate_tpu_operations(graph, is_inside_tpu_function=False):
    """Every operation that would run on the TPU, also within loops and called functions."""
    for operation in graph.get_operations():
        attributes = operation.node_def.attr
        on_tpu = is_inside_tpu_function or "_tpu_replicate" in attributes
        if on_tpu:
            yield operation
        for attribute in attributes.values():
            if attribute.func.name:
                yield from iterate_tpu_operations(
                    graph._get_function(attribute.func.name).graph, on_tpu
                )


def find_violations(operations):
    violations = []
    for operation in operations:
        if operation.type not in REWRITTEN_OPERATIONS and not _has_xla_kernel(operation):
            violations.append(f"no XLA kernel: {operation.type}")
        # BroadcastGradientArgs maps shapes to axes, which XLA evaluates while it compiles.
        is_exempt = operation.type in ("Placeholder", "BroadcastGradientArgs")
        for output in [] if is_exempt else operation.outputs:
            if output.dtype != tf.resource and not output.shape.is_fully_defined():
                violations.append(f"dynamic shape: {operation.type} {operation.name}")
    return violations


def _has_xla_kernel(operation):
    def is_satisfied(constraint):
        value = operation.node_def.attr[constraint.name]
        return set(value.list.type or [value.type]) - {0} <= set(
            constraint.allowed_values.list.type
        )

    return any(
        all(map(is_satisfied, kernel.constraint)) for kernel in _list_xla_kernels(operation.type)
    )


@cache
def _list_xla_kernels(name):
    registered = kernels.get_registered_kernels_for_op(name).kernel
    return [kernel for kernel in registered if kernel.device_type == KERNEL_DEVICE]
