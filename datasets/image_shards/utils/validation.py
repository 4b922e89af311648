"""Validates options, both command-line flags and Python keyword arguments."""

import math
import os
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from image_shards.errors import UserError

Ranges = Mapping[str, tuple[float, float]]  # The inclusive minimum and maximum of each option.


def normalize_options(options: Any) -> Any:
    """Returns `options` without None values, and with paths and NumPy values as built-in types."""
    return {name: _normalize_value(value) for name, value in options.items() if value is not None}


def validate_options(options: Mapping[str, Any], schema: type, ranges: Ranges) -> None:
    """Checks each option's name, type and range.

    Args:
        options: The result of `normalize_options`.
        schema: The TypedDict that declares the valid names and their types.
        ranges: The bounds of the numeric options that have any.

    Raises:
        UserError: An option is unknown, has the wrong type, or is out of range.
    """
    hints = get_type_hints(schema)
    for name, value in options.items():
        check_choice("option", name, hints)
        if get_origin(hint := hints[name]) is Literal:
            check_choice(f"--{name}", value, get_args(hint))
        elif not _has_type(value, hint):
            type_name = hint.__name__ if isinstance(hint, type) else hint
            raise UserError(f"{name} must be of type {type_name}, not {value!r}.")
        if name in ranges:
            check_range(name, value, *ranges[name])


def check_choice(description: str, value: object, choices: Iterable[str]) -> None:
    """Raises a UserError that names `description` unless `value` is one of `choices`."""
    if value not in (valid_values := list(choices)):
        raise UserError(f"Unknown {description} {value!r}. Choose from: {', '.join(valid_values)}.")


def check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raises a UserError that names the option `name` unless `value` is within the bounds."""
    if not minimum <= value <= maximum:
        upper_bound = "" if maximum == math.inf else f" and at most {maximum}"
        raise UserError(f"--{name} must be at least {minimum}{upper_bound}, not {value}.")


def _normalize_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return list(map(_normalize_value, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _has_type(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    return isinstance(value, origin or hint)
