"""Detects random values that are drawn in Python, which tracing turns into constants."""

import inspect
import pickle
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from image_shards.errors import UserError
from pipeline.utils.introspection import get_captured_values

T = TypeVar("T")
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


def call_without_host_randomness(call: Callable[[], T], source: Any, flag: str, remedy: str) -> T:
    """Returns `call()`. Raises UserError if it advances a Python or NumPy random generator.

    Args:
        call: Calls `source`, and may be repeated.
        source: The user's function or object. The generators that it names are checked too.
        flag: The `--name=value` that selected `source`.
        remedy: Ends the error message.
    """
    generators = _find_generators(source)
    for _ in range(2):  # The first call may build layers, which draw their seeds from `random`.
        state, result = _read_state(generators), call()
        if _read_state(generators) == state:
            return result
    raise UserError(
        f"{flag} draws from np.random or random. It is traced once, so every batch would get the "
        f"same values. {remedy}"
    )


def _find_generators(source: Any) -> list[Any]:
    values = list(getattr(source, "__dict__", {}).values())
    if inspect.isfunction(source):
        values += get_captured_values(source).values()
    return [value for value in values if type(value) in _GENERATOR_TYPES]


def _read_state(generators: list[Any]) -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps([np.random.get_state(), generators])
