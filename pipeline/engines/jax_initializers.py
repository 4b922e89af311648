"""Computes initial weights with NumPy, since JAX would compile a program for each shape."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from keras import Variable
from keras.src.initializers import constant_initializers, random_initializers


class _ModuleProxy:
    """A module, with some of its functions replaced."""

    def __init__(self, module: Any, functions: SimpleNamespace) -> None:
        self._module = module
        vars(self).update(vars(functions))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextmanager
def initialize_on_host() -> Iterator[None]:
    """Within this scope, Keras's stock initializers return NumPy arrays.

    Keras has no public hook for this. Each initializer keeps its own formula and its seed; only
    the primitives that it calls are replaced.
    """
    random = SimpleNamespace(
        normal=_sample_normal, truncated_normal=_sample_truncated_normal, uniform=_sample_uniform
    )
    constants = SimpleNamespace(zeros=np.zeros, ones=np.ones)
    replacements = (
        (random_initializers, "random", _ModuleProxy(random_initializers.random, random)),
        (constant_initializers, "ops", _ModuleProxy(constant_initializers.ops, constants)),
        (
            Variable,
            "_convert_to_tensor",
            partialmethod(_transfer_to_device, Variable._convert_to_tensor),
        ),
    )
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _transfer_to_device(variable: Any, convert: Any, value: Any, dtype: Any = None) -> Any:
    """Keras calls `jnp.asarray`, which also compiles a program for each shape."""
    if isinstance(value, np.ndarray) and dtype in (None, "float32"):
        return jax.device_put(np.array(value, dtype))
    return convert(variable, value, dtype)


def _create_generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(seed % 2**32 if isinstance(seed, int) else np.array(seed.next()))


def _sample_normal(
    shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = None, seed: Any = None
) -> np.ndarray:
    values = _create_generator(seed).standard_normal(shape, np.float32)
    return np.asarray(values * stddev + mean, dtype or np.float32)


def _sample_truncated_normal(
    shape: Any, mean: float = 0.0, stddev: float = 1.0, dtype: Any = None, seed: Any = None
) -> np.ndarray:
    generator = _create_generator(seed)
    values = generator.standard_normal(shape, np.float32).reshape(-1)
    outliers = np.flatnonzero(np.abs(values) > 2)
    while len(outliers):
        values[outliers] = generator.standard_normal(len(outliers), np.float32)
        outliers = outliers[np.abs(values[outliers]) > 2]
    return np.asarray(values.reshape(shape) * stddev + mean, dtype or np.float32)


def _sample_uniform(
    shape: Any, minval: float = 0.0, maxval: float = 1.0, dtype: Any = None, seed: Any = None
) -> np.ndarray:
    values = _create_generator(seed).random(shape, np.float32)
    return np.asarray(values * (maxval - minval) + minval, dtype or np.float32)
