"""A stub of the module that exists only on Colab."""

import os
from types import SimpleNamespace


class SecretNotFoundError(Exception):
    pass


class NotebookAccessError(Exception):
    pass


class TimeoutException(Exception):
    pass


def get_secret(name):
    if "COLAB_PAGE_CLOSED" in os.environ:  # Secrets come from the browser.
        raise TimeoutException(name)
    if f"COLAB_SECRET_{name}" not in os.environ:
        raise SecretNotFoundError(name)
    return os.environ[f"COLAB_SECRET_{name}"]


output = SimpleNamespace()  # JAX imports it.
auth = SimpleNamespace(authenticate_user=lambda: None)
drive = SimpleNamespace(mount=lambda directory: os.makedirs(f"{directory}/MyDrive", exist_ok=True))
userdata = SimpleNamespace(
    get=get_secret,
    SecretNotFoundError=SecretNotFoundError,
    NotebookAccessError=NotebookAccessError,
    TimeoutException=TimeoutException,
)
