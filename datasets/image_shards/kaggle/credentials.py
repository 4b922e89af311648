"""Where Kaggle's clients look for credentials."""

import os
from pathlib import Path

from image_shards.utils.platform import detect_notebook_platform

KAGGLE_REMEDY = (
    "Create a token at https://www.kaggle.com/settings/api and put it in the environment variable "
    "KAGGLE_API_TOKEN or in ~/.kaggle/access_token."
)


def has_kaggle_credentials() -> bool:
    """Returns whether credentials are configured, without validating them or importing a client."""
    default_directory = Path.home() / ".kaggle"
    paths = (
        Path(os.environ.get("KAGGLE_CONFIG_DIR") or default_directory, "kaggle.json"),
        default_directory / "access_token",
        default_directory / "access_token.txt",
    )
    return (
        detect_notebook_platform() == "kaggle"
        or bool(os.environ.get("KAGGLE_API_TOKEN"))
        or bool(os.environ.get("KAGGLE_USERNAME") and os.environ.get("KAGGLE_KEY"))
        or any(map(os.path.isfile, paths))
    )
