"""Finds the code and the values that a user's function refers to."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any


def get_captured_values(function: FunctionType) -> dict[str, Any]:
    """The closure variables and globals that `function` or a function nested in it names."""
    names = {name for code in iterate_code(function.__code__) for name in code.co_names}
    values = {name: function.__globals__[name] for name in sorted(names & {*function.__globals__})}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is unassigned.
            values[name] = cell.cell_contents
    return values


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)
