"""Classifies the frameworks' errors by how to recover from them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from image_shards.errors import ExpiredCopyError, TransientError, UserError
from image_shards.loading import RECORD_FILE

FailureKind = Literal["memory", "transient", "unreadable", "bad_data"]

# TensorFlow names the status in the error's class, and JAX in its text.
_ERROR_PATTERNS: dict[FailureKind, str] = {
    "memory": r"^ResourceExhaustedError|RESOURCE_EXHAUSTED",
    "transient": r"^(Unavailable|Aborted|DeadlineExceeded)Error|UNAVAILABLE|ABORTED"
    r"|DEADLINE_EXCEEDED|(?i:another profil\w+ session)",
    "unreadable": r"^(NotFound|PermissionDenied|Unauthenticated)Error",
    "bad_data": r"^DataLossError|^(InvalidArgument|FailedPrecondition)Error(?s:.*)Iterator",
}


def classify_error(error: BaseException) -> FailureKind | None:
    if isinstance(error, TransientError):
        return "unreadable" if isinstance(error, ExpiredCopyError) else "transient"
    if isinstance(error, FileNotFoundError) and RECORD_FILE.search(str(error.filename)):
        return "unreadable"
    # JAX raises a plain ValueError when a buffer does not fit.
    if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
        return "memory"
    if not type(error).__module__.startswith(("tensorflow", "jax")):
        return None
    text = f"{type(error).__name__}: {error}"
    return next(
        (kind for kind, pattern in _ERROR_PATTERNS.items() if re.search(pattern, text)), None
    )


def create_unreadable_data_error(cause: str) -> UserError:
    return UserError(f"The data cannot be read: {cause}\nCheck it with tools.describe --verify.")


@contextmanager
def translate_errors() -> Iterator[None]:
    """For work that is not retried: a known failure becomes a message."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not (failure := classify_error(error)):
            raise
        if failure in ("unreadable", "bad_data"):
            raise create_unreadable_data_error(summarize_error(error)) from None
        raise UserError(summarize_error(error)) from None


def summarize_error(error: BaseException) -> str:
    """The error's own message, without the graph's stack trace around them."""
    text = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]|\[Op:.*", "", str(getattr(error, "message", error)))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines[-1][:400] if lines else type(error).__name__
