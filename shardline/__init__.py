"""Shardline's public functions. Each is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.data.batches import load_batches as load_batches
    from pipeline.engines.factory import create_strategy as create_strategy
    from pipeline.evaluate import evaluate as evaluate
    from pipeline.export import export as export
    from pipeline.runs import load_model as load_model
    from shardline.notebook.datasets import convert as convert
    from shardline.notebook.datasets import describe as describe
    from shardline.notebook.predictions import predict as predict
    from shardline.notebook.training import train as train
    from tools.compare import compare as compare

_MODULES = {
    "compare": "tools.compare",
    "convert": "shardline.notebook.datasets",
    "create_strategy": "pipeline.engines.factory",
    "describe": "shardline.notebook.datasets",
    "evaluate": "pipeline.evaluate",
    "export": "pipeline.export",
    "load_batches": "pipeline.data.batches",
    "load_model": "pipeline.runs",
    "predict": "shardline.notebook.predictions",
    "train": "shardline.notebook.training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
