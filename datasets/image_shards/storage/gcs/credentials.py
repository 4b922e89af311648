"""Google's application default credentials, which every Cloud Storage client shares."""

import atexit
import functools
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from image_shards.errors import UserError
from image_shards.utils.platform import detect_notebook_platform

_KEY_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def get_google_remedy() -> str:
    """Returns the sentence that tells how to authenticate on this platform."""
    return {
        "kaggle": "Link a Google account to the notebook under Add-ons, Google Cloud SDK.",
        "colab": "Run `from google.colab import auth; auth.authenticate_user()` in a cell.",
        None: "Run `gcloud auth application-default login`, or set "
        f"{_KEY_FILE_VARIABLE} to a key file.",
    }[detect_notebook_platform()]


def has_google_key_file() -> bool:
    """Returns whether a key file is configured, without reading it or importing a client."""
    gcloud_directory = Path(os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config" / "gcloud")
    default_path = gcloud_directory / "application_default_credentials.json"
    # `Path.is_file` raises for a long name and quotes it, and the variable may contain a key.
    return os.path.isfile(os.environ.get(_KEY_FILE_VARIABLE) or default_path)


@functools.cache
def load_google_credentials() -> Any:
    """Returns refreshed credentials, or None if only public buckets can be read.

    Raises:
        UserError: GOOGLE_APPLICATION_CREDENTIALS is set, but not to a readable key file.
        ConnectionError: The token service failed with a retryable error.
    """
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError, OAuthError, RefreshError
    from google.auth.transport.requests import Request

    if detect_notebook_platform() == "kaggle" and not has_google_key_file():
        _export_linked_account_key()
    logging.getLogger("google.auth").setLevel(logging.ERROR)  # It warns that no project is set.
    try:
        credentials: Any = google.auth.default(_SCOPES)[0]
        # Before the user authenticates, Colab provides credentials that have no token.
        credentials.refresh(Request())
    except DefaultCredentialsError:
        if os.environ.get(_KEY_FILE_VARIABLE):
            # The library's message can quote the variable, which may contain a key.
            raise UserError(
                f"{_KEY_FILE_VARIABLE} does not name a readable JSON key file."
            ) from None
        return None
    except (RefreshError, OAuthError) as error:  # The second is for federated credentials.
        if error.retryable:
            raise ConnectionError("Google's token service is failing") from None
        return None
    return credentials


def _export_linked_account_key() -> None:
    """Makes the Google account that is linked to a Kaggle notebook the default credentials."""
    try:
        from kaggle_secrets import UserSecretsClient

        key = UserSecretsClient().get_gcloud_credential()
    except Exception:  # No account is linked, or the internet is off.
        return
    # The file has mode 0600, and is outside /kaggle/working, which Kaggle publishes.
    descriptor, path = tempfile.mkstemp(suffix=".json")
    with open(descriptor, "w") as file:
        file.write(key)
    atexit.register(Path(path).unlink, missing_ok=True)
    os.environ[_KEY_FILE_VARIABLE] = path
