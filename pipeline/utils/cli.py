"""Turns a typed function into a command, so that each flag is declared once."""

import inspect
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import (
    Annotated,
    Any,
    Literal,
    NoReturn,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

from absl import flags

from image_shards.errors import UserError
from pipeline.utils.import_optimization import enable_import_optimization

_REQUIRED = inspect.Parameter.empty
_POSITIONAL_KEY = "*"  # Holds the positional arguments in the result of `parse_flags`.
_DEFINERS: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def run_command(function: Callable[..., Any]) -> NoReturn:
    """Calls `function` with the command line's flags, prints its result and exits.

    Parameters are written `name: Annotated[type, "help"]`; `**options: Unpack[SomeTypedDict]` adds
    that dictionary's keys, and `*name` takes the positional arguments. A string result is printed
    as it is, any other as JSON.
    """
    enable_import_optimization()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        keywords = parse_flags(function, sys.argv[1:])
        result = function(*keywords.pop(_POSITIONAL_KEY, ()), **keywords)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if result is not None:
        print(result if isinstance(result, str) else json.dumps(result, indent=2))
    sys.exit(0)


def parse_flags(function: Callable[..., Any], arguments: list[str]) -> dict[str, Any]:
    """The keyword arguments that `arguments` give; `--help` prints and exits."""
    values = flags.FlagValues()
    parameters = list(_iterate_parameters(function))
    for name, hint, default in parameters:
        _define_flag(values, name, hint, None if default is _REQUIRED else default)
    positional_name = inspect.getfullargspec(function).varargs
    if {"--help", "-h"} & set(arguments):
        print(inspect.getdoc(function))
        if positional_name:
            hint = get_type_hints(function, include_extras=True)[positional_name]
            print(f"\nArguments:\n  {positional_name.upper()}: {get_args(hint)[1]}")
        print(values.get_help(include_special_flags=False))
        sys.exit(0)
    try:
        positional_arguments = values(["", *arguments])[1:]
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.?')}. --help lists the flags.") from None
    if positional_arguments and not positional_name:
        raise UserError(
            f"Unexpected argument {positional_arguments[0]!r}. Flags are written --name=value."
        )
    for name, _, default in parameters:
        if default is _REQUIRED and not values[name].present:
            raise UserError(f"--{name} is required. {values[name].help}")
    return ({_POSITIONAL_KEY: positional_arguments} if positional_name else {}) | {
        name: _expand_user_path(values[name].value)
        for name, _, _ in parameters
        if values[name].present
    }


def normalize_paths(paths: Any) -> list[str]:
    """One path or several, as Python callers give them."""
    return [
        os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]


def _expand_user_path(value: Any) -> Any:
    """Shells do not expand the tilde in --output=~/shards."""
    if isinstance(value, list):
        return list(map(_expand_user_path, value))
    return os.path.expanduser(value) if isinstance(value, str) and value[:2] == "~/" else value


def _iterate_parameters(function: Callable[..., Any]) -> Iterator[tuple[str, Any, Any]]:
    hints = get_type_hints(function, include_extras=True)
    for name, parameter in inspect.signature(function).parameters.items():
        if get_origin(hints[name]) is Unpack:
            keys = get_type_hints(get_args(hints[name])[0], include_extras=True)
            yield from ((key, hint, None) for key, hint in keys.items())
        elif parameter.kind != parameter.VAR_POSITIONAL:
            yield name, hints[name], parameter.default


def _define_flag(values: flags.FlagValues, name: str, hint: Any, default: Any) -> None:
    assert get_origin(hint) is Annotated, f"{name} needs a help text"
    value_type, help_text = get_args(hint)
    choices = (
        (value_type,) if get_origin(value_type) in (None, list, Literal) else get_args(value_type)
    )
    common: dict[str, Any] = {"flag_values": values, "module_name": "Flags"}
    if list[str] in choices:
        flags.DEFINE_multi_string(name, default, help_text.rstrip("."), **common)
    elif get_origin(choices[0]) is Literal:
        flags.DEFINE_enum(name, default, get_args(choices[0]), help_text, **common)
    else:
        _DEFINERS[choices[0]](name, default, help_text, **common)
