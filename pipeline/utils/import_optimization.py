"""Halves the time that a command spends loading and unloading its framework."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The frameworks import these wherever they are installed, for features that we never use.
_OPTIONAL_PACKAGES = (
    *("IPython", "grain", "matplotlib", "pandas", "scipy.signal", "sklearn"),
    *("jax", "tensorflow", "tensorflow_text"),
)
_is_enabled = False


def enable_import_optimization() -> None:
    """For commands only: in a notebook, the user may want those features."""
    global _is_enabled
    _is_enabled = True


@contextmanager
def optimize_imports(*required: str) -> Iterator[None]:
    """Hides the optional packages, and excludes what is imported from garbage collection."""
    if not _is_enabled:
        yield
        return
    hidden = [
        name for name in _OPTIONAL_PACKAGES if name not in sys.modules and name not in required
    ]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
