"""The Cloud Storage client, its retry policy, and the translation of its errors."""

import errno
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from google.api_core.exceptions import BadRequest, GoogleAPICallError, RetryError
from google.api_core.retry import Retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import InvalidOperation, OAuthError, RefreshError, TransportError
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY
from requests import RequestException
from requests.adapters import HTTPAdapter

from image_shards.errors import ExpiredCopyError, TransientError, UserError
from image_shards.storage.gcs import KAGGLE_MIRROR_PREFIX
from image_shards.storage.gcs.credentials import get_google_remedy, load_google_credentials

T = TypeVar("T")

THREAD_COUNT = 16
RETRY: Retry = DEFAULT_RETRY.with_delay(initial=0.2, maximum=15.0)
_MAX_TRANSFER_ATTEMPTS = 4


class VersionConflictError(Exception):
    """The object's generation does not match the request's precondition."""


class ChecksumError(TransientError):
    """The transferred bytes do not match their checksum."""


def split_path(path: str) -> tuple[str, str]:
    """Returns the bucket and the object name of a `gs://` path.

    Raises:
        UserError: `path` has no valid bucket name.
    """
    bucket, _, key = path.removeprefix("gs://").partition("/")
    if not (bucket[:1].isalnum() and bucket[-1].isalnum()):
        raise UserError(f"{path} has no valid bucket name. Write gs://BUCKET/DIRECTORY.")
    return bucket, key


def get_credentials() -> Any:
    """Returns `load_google_credentials()`, and retries if the token service fails."""
    return RETRY(load_google_credentials)()


def get_client() -> Any:
    """Returns this process's `google.cloud.storage.Client` for the current credentials."""
    return _create_client(os.getpid(), get_credentials())


@functools.cache
def _create_client(_process_id: int, credentials: Any) -> Any:
    """Cached by process, since forked workers must not share connections."""
    # Otherwise a background thread requests each bucket's metadata, only to label traces.
    os.environ.setdefault("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")
    credentials = credentials or AnonymousCredentials()  # type: ignore[no-untyped-call]
    session = AuthorizedSession(credentials)  # type: ignore[no-untyped-call]
    for scheme in ("http://", "https://"):  # The default pool has only 10 connections.
        session.mount(scheme, HTTPAdapter(pool_maxsize=2 * THREAD_COUNT))
    # Kaggle's image wraps this constructor, and adds `credentials=` unless it is a keyword.
    return Client(project=None, credentials=credentials, _http=session)


def get_blob(path: str) -> Any:
    """Returns the client's Blob for `path`, without a request."""
    bucket, key = split_path(path)
    return get_client().bucket(bucket).blob(key)


def call_with_retries(path: str, request: Callable[[], T]) -> T:
    """Calls `request`, restarts it after a checksum mismatch or a 410, and translates its errors.

    The client's exceptions are not chained, because an upload's URL is a credential.

    Args:
        path: The `gs://` path that error messages name.
        request: A call to the client. It must pass `RETRY` itself, and be safe to repeat.

    Returns:
        The result of `request`.

    Raises:
        FileNotFoundError: The status is 404.
        VersionConflictError: The status is 412.
        TransientError: The network, the service or the checksum fails in every attempt.
        UserError: The request is invalid or unauthorized.
    """
    for _ in range(_MAX_TRANSFER_ATTEMPTS):
        try:
            return request()
        except (ChecksumError, DataCorruption):
            last_error: Exception = create_checksum_error(path)
        except GoogleAPICallError as error:
            if isinstance(error, BadRequest) and "CRC32C" in error.message:
                last_error = create_checksum_error(path)
            elif error.code == 410:  # The service has discarded a resumable upload's session.
                last_error = _translate_status(path, 503)
            else:
                raise _translate_status(path, error.code or 500, error.message) from None
        except (RefreshError, OAuthError, InvalidOperation):  # The last is an anonymous 401.
            raise _translate_status(path, 401) from None
        except (RetryError, RequestException, TransportError):
            raise _translate_status(path, 503) from None
    raise last_error


def _translate_status(path: str, status: int, detail: str = "") -> Exception:
    if status == 412:
        return VersionConflictError(path)
    if status in (408, 429) or status >= 500:
        return TransientError(
            f"Cloud Storage is unreachable, or fails every retry, for {path}. "
            "Check the network and run the command again: finished work is kept."
        )
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object (404); check the path", path)
    if status not in (401, 403):
        hint = " Requester-pays buckets are not supported." if "requester pays" in detail else ""
        return UserError(f"Cloud Storage rejected the request for {path} ({status}).{hint}")
    is_anonymous = get_credentials() is None
    load_google_credentials.cache_clear()  # A notebook's user may authenticate and retry.
    if path.startswith(KAGGLE_MIRROR_PREFIX):
        return create_expired_error(path)
    if status == 401 or is_anonymous:
        return UserError(
            f"{path} requires valid Google credentials ({status}). {get_google_remedy()}"
        )
    return UserError(
        f"Your Google account is denied access to {path} (403). Ask the bucket's owner for the "
        "role Storage Object Viewer to read, or Storage Object User to write. On a Cloud VM, "
        "writing also requires the storage-rw access scope."
    )


def create_checksum_error(path: str) -> ChecksumError:
    """Returns the error for a transfer of `path` that fails verification."""
    return ChecksumError(
        f"{path} was corrupted in transfer: its checksum does not match. "
        "Check the network and run the command again."
    )


def create_missing_bucket_error(path: str) -> UserError:
    """Returns the error for a `path` whose bucket does not exist."""
    if path.startswith(KAGGLE_MIRROR_PREFIX):
        return create_expired_error(path)
    bucket = f"gs://{split_path(path)[0]}"
    return UserError(
        f"The bucket {bucket} does not exist (404). "
        f"Check its name, or create it with `gcloud storage buckets create {bucket}`."
    )


def create_expired_error(path: str) -> ExpiredCopyError:
    """Returns the error for a `path` in a Kaggle mirror that is no longer readable."""
    return ExpiredCopyError(
        f"Kaggle's mirror gs://{split_path(path)[0]} has expired, or is private. Run the command "
        "again with kaggle://OWNER/SLUG instead, or with a new path from `python -m "
        f"tools.kaggle_bridge --dataset=OWNER/SLUG`. For a private mirror: {get_google_remedy()}"
    )
