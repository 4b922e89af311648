"""Calls Kaggle's clients with retries and a timeout, and translates their errors."""

import errno
import io
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

import requests
from google.api_core.retry import Retry
from kagglehub import exceptions
from requests.adapters import HTTPAdapter

from image_shards.errors import TransientError, UserError
from image_shards.kaggle.credentials import KAGGLE_REMEDY
from image_shards.kaggle.uri import KaggleUri

T = TypeVar("T")

READ_TIMEOUT_SECONDS = 120
MAX_ATTEMPTS = 8
_call_lock = threading.RLock()  # Overlapping calls would restore stdout and `send` out of order.

# The informational messages of kagglehub, and the warnings of urllib3, quote signed URLs.
logging.getLogger("kagglehub").setLevel(logging.ERROR)
logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)


def call_kaggle(uri: KaggleUri, request: Callable[[], T], max_attempts: int = MAX_ATTEMPTS) -> T:
    """Calls `request` with exponential backoff, and discards what it prints.

    The clients' output and exceptions are not passed on, because they quote signed URLs.

    Args:
        uri: The dataset or competition that error messages name.
        request: A call to `kaggle` or `kagglehub` that is safe to repeat.
        max_attempts: The number of attempts after which a retryable error is raised.

    Returns:
        The result of `request`.

    Raises:
        TransientError: The network, the service or the checksum fails in every attempt.
        UserError: The request is invalid or unauthorized.
    """
    failures: list[Exception] = []

    def should_retry(error: Exception) -> bool:
        failures.append(error)
        return _is_retryable(error) and len(failures) < max_attempts

    try:
        with _call_lock, redirect_stdout(io.StringIO()), _apply_default_timeout():
            return Retry(should_retry, initial=0.5, maximum=30.0, timeout=None)(request)()
    except (
        requests.RequestException,
        exceptions.BackendError,
        exceptions.CredentialError,
        exceptions.DataCorruptionError,
        exceptions.UnauthenticatedError,
        ValueError,  # Raised for a malformed token, which the message quotes.
    ) as error:
        raise _translate_error(uri, error) from None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:  # The clients first try a token as a file name.
            raise
        raise UserError(f"A Kaggle token or file name is too long. {KAGGLE_REMEDY}") from None


@contextmanager
def _apply_default_timeout() -> Iterator[None]:
    """Gives this thread's requests a timeout. Those of other threads are unchanged.

    Both clients create their sessions internally and accept no timeout, and `requests` ignores
    `socket.setdefaulttimeout`, so a stalled transfer would otherwise block forever.
    """
    original_send, thread_id = HTTPAdapter.send, threading.get_ident()

    def send_with_timeout(*arguments: Any, **options: Any) -> requests.Response:
        if threading.get_ident() == thread_id:
            options["timeout"] = options.get("timeout") or READ_TIMEOUT_SECONDS
        return original_send(*arguments, **options)

    HTTPAdapter.send = send_with_timeout  # type: ignore[method-assign]
    try:
        yield
    finally:
        HTTPAdapter.send = original_send  # type: ignore[method-assign]


def create_api_client(uri: KaggleUri) -> Any:
    """Returns an authenticated `kaggle.KaggleApi`. Error messages name `uri`.

    Raises:
        UserError: The credentials are missing or invalid.
    """

    def authenticate() -> Any:
        try:
            from kaggle import KaggleApi  # The import itself tries to authenticate.

            api = KaggleApi()
            api.authenticate()
        except (SystemExit, NameError):  # It calls the built-in `exit`, which IPython removes.
            raise exceptions.UnauthenticatedError from None
        return api

    return call_kaggle(uri, authenticate)


def _get_status_code(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def _is_retryable(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError):
        return _get_status_code(error) in (408, 429, 500, 502, 503, 504)
    return isinstance(error, requests.RequestException | exceptions.DataCorruptionError)


def _translate_error(uri: KaggleUri, error: Exception) -> UserError:
    status = _get_status_code(error)
    if isinstance(error, exceptions.DataCorruptionError):
        return TransientError(
            f"The download of {uri} does not match its checksum. Run the command again."
        )
    if _is_retryable(error):
        return TransientError(
            f"Kaggle is unreachable, or fails every retry, for {uri}. Check the network and run "
            "the command again. In a Kaggle notebook with the internet off, use Add Input."
        )
    if status == 401 or isinstance(error, exceptions.UnauthenticatedError):
        return UserError(f"{uri} requires a valid Kaggle token (401). {KAGGLE_REMEDY}")
    if isinstance(error, ValueError):
        return UserError(
            f"Kaggle's client failed on {uri}. Check for a malformed token or kaggle.json. "
            f"{KAGGLE_REMEDY}"
        )
    if status == 403 and uri.is_competition:
        rules_url = f"https://www.kaggle.com/competitions/{uri.slug}/rules"
        return UserError(f"Kaggle denied access to {uri} (403). Accept the rules at {rules_url}.")
    if status == 403:
        return UserError(
            f"Kaggle denied access to {uri} (403). Check the name; a private dataset requires the "
            f"token of an account that has access. {KAGGLE_REMEDY}"
        )
    if status == 404:
        return UserError(f"{uri} does not exist (404). Check the name and the version.")
    return UserError(
        f"Kaggle rejected the request for {uri} ({status or type(error).__name__}). "
        "Check the name, and your account's quota. In a Kaggle notebook, use Add Input."
    )
