"""Provides a Kaggle dataset or competition as a local directory."""

import os

from image_shards import storage
from image_shards.errors import TransientError
from image_shards.kaggle.uri import KaggleUri
from image_shards.utils.console import logger
from image_shards.utils.platform import detect_notebook_platform


def fetch_local_directory(uri: KaggleUri) -> str:
    """Returns the root directory of `uri`: a Kaggle mount, Colab's cache or a verified download.

    Raises:
        UserError: The dataset is missing or inaccessible, and there is no cached download.
    """
    return _find_mount(uri) or _download_dataset(uri)


def get_input_root() -> str:
    """Returns the directory below which a Kaggle notebook's inputs are mounted."""
    return os.environ.get("KAGGLE_CACHE_MOUNT_FOLDER", "/kaggle/input")


def _find_mount(uri: KaggleUri) -> str | None:
    """Makes no request, since the internet may be off. A mount's version is therefore unknown."""
    if detect_notebook_platform() != "kaggle" or uri.version is not None:
        return None
    full_name = f"{uri.owner}/{uri.slug}"
    paths = (
        f"{get_input_root()}/{name}" for name in (f"datasets/{full_name}", full_name, uri.slug)
    )
    return next(filter(os.path.isdir, paths), None)


def _download_dataset(uri: KaggleUri) -> str:
    import kagglehub
    import requests

    from image_shards.kaggle.client import MAX_ATTEMPTS, call_kaggle

    download = kagglehub.competition_download if uri.is_competition else kagglehub.dataset_download
    # kagglehub requests the latest version number even if it has a cached copy, and fails offline.
    record_path = storage.get_cache_directory() / "kaggle" / f"{uri.owner}+{uri.slug}+{uri.version}"

    def has_cached_download() -> bool:
        return record_path.exists() and os.path.isdir(record_path.read_text())

    def download_directory() -> str:
        # If a competition's update is interrupted, kagglehub returns the deleted old directory.
        if not os.path.isdir(directory := str(download(uri.handle))):
            raise requests.ConnectionError
        return directory

    try:
        directory = call_kaggle(
            uri, download_directory, max_attempts=2 if has_cached_download() else MAX_ATTEMPTS
        )
    except TransientError:
        if not has_cached_download():  # An update of a competition first deletes the cached copy.
            raise
        logger.warning(f"Kaggle is unreachable, so the cached download of {uri} is used.")
        return record_path.read_text()
    storage.write_bytes(str(record_path), directory.encode())
    return directory
