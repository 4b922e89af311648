"""Requests Kaggle's temporary Cloud Storage mirror of a dataset, and replaces an expired one."""

import hashlib
import json
import os
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

from image_shards import storage
from image_shards.errors import ExpiredCopyError, TransientError, UserError
from image_shards.kaggle.download import fetch_local_directory, get_input_root
from image_shards.kaggle.uri import KaggleUri, parse_uri
from image_shards.utils.console import logger
from image_shards.utils.platform import detect_notebook_platform

_KERNEL_TIMEOUT_SECONDS = 15 * 60
_KERNEL_SCRIPT = """\
from kaggle_datasets import KaggleDatasets

path = KaggleDatasets().get_gcs_path()
with open("{output_name}", "w") as file:
    file.write(path)
"""


def request_mirror(uri: KaggleUri) -> str:
    """Returns the `gs://kds-...` path of `uri`, and records it for `resolve_mirror_path`.

    Outside a Kaggle notebook, this runs a private kernel in the user's account.

    Raises:
        UserError: Kaggle did not create a mirror.
        TransientError: The kernel timed out, or Kaggle is unreachable.
    """
    is_on_kaggle = detect_notebook_platform() == "kaggle"
    path = (_request_in_notebook if is_on_kaggle else _request_through_kernel)(uri).rstrip("/")
    if not storage.is_remote(path):
        raise UserError(
            f"Kaggle returned no Cloud Storage path for {uri}; in a TPU session it never does. "
            f"Use {uri} as the data instead."
        )
    _write_record(path, {"address": str(uri), "root": path})
    return path


def resolve_mirror_path(path: str) -> str:
    """Returns `path` or, if its mirror has expired, the equivalent path in a replacement.

    The replacement is a new mirror, a mount or a download.

    Raises:
        UserError: The mirror has expired, and `request_mirror` did not record its dataset.
    """
    from image_shards.storage.gcs.client import create_expired_error

    if _is_available(path):
        return path
    if not (record_path := _get_record_path(path)).exists():
        raise UserError(str(create_expired_error(path)))
    record = json.loads(record_path.read_text())
    if not ("replacement" in record and _is_available(record["replacement"])):
        record["replacement"] = _replace_mirror(parse_uri(record["address"]))
        _write_record(path, record)
    return str(record["replacement"] + path.removeprefix(record["root"]))


def _is_available(path: str) -> bool:
    try:
        # The bucket of an expired mirror may be deleted, forbidden or empty.
        return storage.is_directory(_get_bucket_path(path) if storage.is_remote(path) else path)
    except ExpiredCopyError:
        return False


def _replace_mirror(uri: KaggleUri) -> str:
    logger.info(f"Kaggle's mirror of {uri} has expired. Locating the dataset again.")
    if detect_notebook_platform() != "kaggle":  # On Kaggle, the mount is preferable to a mirror.
        try:
            if _is_available(path := request_mirror(uri)):
                return path
        except UserError as error:
            logger.warning(f"{error}\nDownloading the dataset instead.")
    return fetch_local_directory(uri)


def _get_bucket_path(path: str) -> str:
    return "/".join(path.split("/")[:3])


def _get_record_path(path: str) -> Path:
    bucket = _get_bucket_path(path).removeprefix("gs://")
    return storage.get_cache_directory() / "kaggle" / f"{bucket}.json"


def _write_record(path: str, record: dict[str, str]) -> None:
    storage.write_bytes(str(_get_record_path(path)), json.dumps(record).encode())


def _request_in_notebook(uri: KaggleUri) -> str:
    from kaggle_datasets import KaggleDatasets

    mount_name = os.path.relpath(fetch_local_directory(uri), get_input_root())
    try:
        return str(KaggleDatasets().get_gcs_path(mount_name))
    except Exception as error:  # The types vary between images, and the messages quote responses.
        raise UserError(
            f"Kaggle did not copy {uri} to Cloud Storage ({type(error).__name__}). Turn the "
            "notebook's internet on; for private data, also link Add-ons, Google Cloud SDK."
        ) from None


def _request_through_kernel(uri: KaggleUri) -> str:
    from image_shards.kaggle.client import call_kaggle, create_api_client

    api = create_api_client(uri)
    title = f"shardline-gcs-path-{hashlib.sha256(str(uri).encode()).hexdigest()[:8]}"
    kernel_id = f"{api.get_config_value('username')}/{title}"
    # A unique name, since the API may still return the status and output of a previous run.
    output_name = f"path-{secrets.token_hex(8)}.txt"
    sources_key = "competition_sources" if uri.is_competition else "dataset_sources"
    metadata = {
        "id": kernel_id,
        "title": title,
        "code_file": "script.py",
        "language": "python",
        "kernel_type": "script",
        "is_private": True,
        "enable_internet": True,
        sources_key: [uri.handle.replace("/versions/", "/")],
    }
    kernel_url = f"https://www.kaggle.com/code/{kernel_id}"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "script.py").write_text(_KERNEL_SCRIPT.format(output_name=output_name))
        Path(directory, "kernel-metadata.json").write_text(json.dumps(metadata))
        response = call_kaggle(uri, lambda: api.kernels_push(directory))
        invalid_sources = response.invalid_dataset_sources or response.invalid_competition_sources
        if response.error or invalid_sources:
            reason = response.error or "Check the name, and that you have accepted any rules."
            raise UserError(f"Kaggle rejected the script that requests a mirror of {uri}. {reason}")
        logger.info(f"Waiting for the private script {kernel_url}, which takes a few minutes.")
        deadline, poll_interval = time.monotonic() + _KERNEL_TIMEOUT_SECONDS, 0.5
        while time.monotonic() < deadline:
            time.sleep(poll_interval := min(2 * poll_interval, 15))
            if not call_kaggle(uri, lambda: _poll_kernel(api, kernel_id, directory)):
                raise UserError(f"The script {kernel_url} failed; see its log, or use {uri}.")
            if (output_path := Path(directory, output_name)).exists():
                return output_path.read_text().strip()
    raise TransientError(
        f"The script {kernel_url} timed out after {_KERNEL_TIMEOUT_SECONDS} s. "
        f"Retry later, or use {uri}."
    )


def _poll_kernel(api: Any, kernel_id: str, output_directory: str) -> bool:
    """Downloads the kernel's output if it is complete. Returns False if the kernel has failed."""
    try:
        status = api.kernels_status(kernel_id).status.name
        if status == "COMPLETE":
            api.kernels_output(kernel_id, output_directory, force=True)
    except ValueError:  # The client raises this if the kernel is inaccessible.
        return False
    return status not in ("ERROR", "CANCEL_ACKNOWLEDGED")
