"""Hashes an object's code and configuration, with the same result in every process."""

import argparse
import hashlib
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np

from pipeline.utils.introspection import get_captured_values, iterate_code

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(x) + os.sep for x in ("stdlib", "purelib"))
_LIBRARY_DEPTH = 2  # Installed code is inspected only this near the object, as it reaches far.


def compute_digest(value: Any) -> str:
    description = json.dumps(_Describer().describe(value, 0), sort_keys=True)
    return hashlib.sha256(description.encode()).hexdigest()[:8]


class _Describer:
    """Converts objects to JSON values."""

    def __init__(self) -> None:
        # Keras numbers its layers' names within a process, so each is replaced by its index.
        self._name_indices: dict[str, int] = {}
        self._visited: dict[int, tuple[int, Any]] = {}  # By id, which the value keeps unique.

    def describe(self, value: Any, depth: int) -> Any:
        describe = partial(self.describe, depth=depth)
        if isinstance(value, str):
            return self._name_indices.get(value, value)
        if isinstance(value, int | float | None):
            return value
        if isinstance(value, bytes | complex | range | slice | Enum | os.PathLike | np.dtype):
            return str(value)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(describe(x), sort_keys=True) for x in value)
        if isinstance(value, tuple):
            return list(map(describe, value))
        if id(value) in self._visited:
            return ["visited", self._visited[id(value)][0]]
        self._visited[id(value)] = (len(self._visited), value)
        if isinstance(value, list | Mapping):
            description = self._describe_container(value, depth)
            del self._visited[id(value)]  # Equal containers may or may not be shared.
            return description
        return self._describe_object(value, depth)

    def _describe_container(self, value: list[Any] | Mapping[Any, Any], depth: int) -> Any:
        if isinstance(value, list):
            return [self.describe(item, depth) for item in value]
        # A lambda's marshaled code holds its line number, and `--precision` sets the policies.
        if (class_name := value.get("class_name")) in ("__lambda__", "DTypePolicy"):
            return class_name
        if isinstance(name := value.get("name"), str):
            self._name_indices.setdefault(name, len(self._name_indices))
        return {
            str(k): self.describe(x, depth) for k, x in value.items() if k != "shared_object_id"
        }

    def _describe_object(self, value: Any, depth: int) -> Any:
        describe = partial(self.describe, depth=depth + 1)
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords], depth)
        if inspect.ismethod(value):
            return self.describe([value.__func__, value.__self__], depth)
        if inspect.isclass(value):
            bases = [x for x in value.__mro__ if _is_inspected(x, depth)]
            return [_get_source(cast(Any, value)), describe(list(map(_get_class_members, bases)))]
        if inspect.isfunction(value):
            if not _is_inspected(value, depth):
                return _get_source(value)
            captured = list(get_captured_values(value).items())
            defaults = [value.__defaults__, value.__kwdefaults__]
            return [_get_source(value.__code__), describe([captured, defaults])]
        if hasattr(type(value), "__array__"):
            with suppress(TypeError, ValueError, RuntimeError):  # A symbolic or GPU tensor.
                if (array := np.asarray(value)).dtype.hasobject:
                    return describe(array.tolist())
                return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        parts = [type(value), _get_attributes(value, depth)]
        with suppress(AttributeError, NotImplementedError):
            parts.append(value.get_config())
        if _is_keras_layer(value):
            layers = list(value._flatten_layers())
            parts += [x.function for x in layers if type(x).__name__ == "Lambda"]
            parts += [type(x) for x in layers]
        return self.describe(parts, depth)


def _is_keras_layer(value: Any) -> bool:
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].Layer)


def _is_from_keras(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in ("keras", "keras_hub")


def _is_inspected(definition: Any, depth: int) -> bool:
    """Whether the values that a class or function holds are described too."""
    name = str(definition.__module__)
    if _is_from_keras(definition) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return depth < _LIBRARY_DEPTH or not path.startswith(_LIBRARY_DIRECTORIES)


def _get_class_members(definition: type) -> list[tuple[str, Any]]:
    members = ((name, getattr(x, "__func__", x)) for name, x in vars(definition).items())
    return [(name, x) for name, x in members if inspect.isfunction(x) or not name.startswith("_")]


def _get_attributes(value: Any, depth: int) -> list[tuple[str, Any]]:
    """The public attributes, which `get_config` may omit. Those of a layer change when it runs."""
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    if not is_namespace and not _is_inspected(type(value), depth):
        return []
    return [
        (name, x)
        for name, x in getattr(value, "__dict__", {}).items()
        if not name.startswith("_") and name != "name"
        if isinstance(x, np.ndarray) or not _is_keras_layer(value)
    ]


@cache  # The file may be edited while the imported code stays the same.
def _get_source(definition: Any) -> str:
    """The source, or else the bytecode or the name. Keras's own code changes with its version."""
    is_code = isinstance(definition, CodeType)
    # The source of a lambda is its whole line, with any other lambda on it.
    if definition.co_name != "<lambda>" if is_code else not _is_from_keras(definition):
        with suppress(OSError, TypeError):
            return inspect.getsource(definition)
    if not is_code:
        return str(definition.__qualname__)
    return compute_digest(
        [(x.co_code, x.co_names, x.co_varnames, x.co_consts) for x in iterate_code(definition)]
    )
