"""Uploads a converted dataset as a private Kaggle dataset."""

import json
import re
import tempfile
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import requests
from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest

from image_shards.errors import TransientError, UserError
from image_shards.kaggle.client import call_kaggle, create_api_client
from image_shards.kaggle.uri import KaggleUri
from image_shards.storage.local import translate_disk_full_error
from image_shards.utils.console import logger

# Stored on Kaggle, where it identifies the datasets that this module created.
SUBTITLE = "TFRecord shards converted by Shardline"
_MAX_TOP_LEVEL_FILES = 50  # Kaggle's limit. It extracts an uploaded archive, of any file count.


def upload_dataset(directory: str, file_names: Sequence[str], uri: KaggleUri) -> None:
    """Creates a private dataset, or adds a version to one that this function created.

    Args:
        directory: The local directory that contains the files.
        file_names: The files to upload. No other file in `directory` is uploaded.
        uri: The dataset to create, without a version.

    Raises:
        UserError: `uri` is invalid, is public, or is a dataset that this function did not create;
            or the `kaggle` package is too old.
        TransientError: A file failed to upload. No version was created.
    """
    if uri.is_competition or uri.version is not None or not 6 <= len(uri.slug) <= 50:
        raise UserError(
            f"Shards cannot be published as {uri}. "
            "Set --dataset=OWNER/SLUG, with a slug of 6 to 50 characters."
        )
    _check_client_version()
    api = create_api_client(uri)
    existing_dataset = call_kaggle(uri, lambda: _find_dataset(api, uri))
    if existing_dataset and not (
        existing_dataset.is_private and existing_dataset.subtitle == SUBTITLE
    ):
        raise UserError(
            f"{uri} exists, and is public or was not created by --publish. Choose another slug."
        )
    metadata = {
        "id": uri.handle,
        "title": uri.slug,
        "subtitle": SUBTITLE,
        "licenses": [{"name": "unknown"}],
    }
    logger.info(f"Uploading {len(file_names)} files to {uri}.")
    with tempfile.TemporaryDirectory() as staging_directory:
        _stage_files(directory, file_names, staging_directory)
        Path(staging_directory, "dataset-metadata.json").write_text(json.dumps(metadata))
        response = call_kaggle(
            uri, lambda: _upload_directory(api, staging_directory, is_new=not existing_dataset)
        )
    if response.error:
        raise UserError(f"Kaggle rejected {uri}: {response.error}")


def _check_client_version() -> None:
    """An installation with `--no-deps` does not enforce the requirement."""
    installed_version = version("kaggle")
    if [int(number) for number in re.findall(r"\d+", installed_version)] < [2, 2, 5]:
        raise UserError(
            f"kaggle {installed_version} can publish a dataset without the files that fail to "
            "upload. Run: pip install 'kaggle>=2.2.5'"
        )


def _stage_files(directory: str, file_names: Sequence[str], staging_directory: str) -> None:
    if len(file_names) <= _MAX_TOP_LEVEL_FILES:
        for name in file_names:
            Path(staging_directory, name).symlink_to(Path(directory, name).absolute())
        return
    with (
        translate_disk_full_error(tempfile.gettempdir()),
        zipfile.ZipFile(
            Path(staging_directory, "shards.zip"), "w", strict_timestamps=False
        ) as archive,
    ):
        for name in file_names:
            archive.write(Path(directory, name), name)


def _find_dataset(api: Any, uri: KaggleUri) -> Any:
    request = ApiGetDatasetRequest()
    request.owner_slug, request.dataset_slug = uri.owner, uri.slug
    try:
        with api.build_kaggle_client() as client:
            return client.datasets.dataset_api_client.get_dataset(request)
    except requests.HTTPError as error:
        if error.response is not None and error.response.status_code in (403, 404):
            return None
        raise


def _upload_directory(api: Any, directory: str, is_new: bool) -> Any:
    try:
        if is_new:
            return api.dataset_create_new(directory, public=False, convert_to_csv=False)
        return api.dataset_create_version(directory, "Converted again", convert_to_csv=False)
    except ValueError as error:  # The client raises this if a file fails to upload.
        raise TransientError(f"{error}. Nothing was published. Run the command again.") from None
