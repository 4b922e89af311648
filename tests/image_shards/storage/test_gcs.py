"""Behavior specific to Cloud Storage. `test_filesystem.py` tests the shared interface."""

import random
import time

import pytest
from google.cloud.storage import Client

from image_shards import storage
from image_shards.errors import TransientError
from image_shards.storage.gcs import objects as gcs_objects


def test_list_files_accepts_missing_checksums(gcs):
    """Cloud Storage omits them for objects that are encrypted with a customer's key."""
    handle_request = gcs.proxy.services[gcs.proxy.address]

    def remove_checksums(request):
        response = handle_request(request)
        response.body = response.body.replace(b'"crc32c"', b'"other"')
        return response

    gcs.proxy.services[gcs.proxy.address] = remove_checksums
    gcs.put("gs://bucket/directory/file", b"data")
    (file,) = storage.list_files("gs://bucket/directory")
    assert (file.name, file.size, file.checksum) == ("file", 4, None)


def test_long_download_retries_after_client_retry_deadline(gcs, monkeypatch, tmp_path):
    monkeypatch.setattr(gcs_objects, "CHUNK_BYTES", 1000)
    gcs.put("gs://bucket/file", data := bytes(range(256)) * 100)
    transfers, original_monotonic = [], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: original_monotonic() + 70 * len(transfers))

    def truncate_first_and_third_transfer(request):
        if "alt" in request.query:
            transfers.append(request)
            return "truncate body" if len(transfers) in (1, 3) else None
        return None

    gcs.proxy.intercept = truncate_first_and_third_transfer
    storage.copy("gs://bucket/file", str(tmp_path / "file"))
    assert (tmp_path / "file").read_bytes() == data and len(gcs.proxy.faults) == 2


@pytest.mark.parametrize("is_streamed", [False, True])
def test_upload_restarts_after_its_session_is_lost(gcs, is_streamed):
    def upload(data):
        if not is_streamed:
            return storage.write_bytes("gs://bucket/run/file", data)
        with storage.open_write_stream("gs://bucket/run/file") as write:
            return write(data)

    data = random.Random(0).randbytes(gcs_objects.CHUNK_BYTES + 1)
    gcs.upload_sessions_to_lose = 2
    upload(data)
    assert not gcs.upload_sessions_to_lose
    gcs.upload_sessions_to_lose = 100
    with pytest.raises(TransientError, match="fails every retry"):
        upload(data[::-1])
    assert gcs.read_directory("gs://bucket/run") == {"file": data}


@pytest.mark.parametrize("is_authenticated", [False, True])
def test_client_is_created_under_kaggles_constructor_wrapper(gcs, monkeypatch, is_authenticated):
    """Kaggle's image supplies its own credentials unless the caller passes that keyword."""
    original_init = Client.__init__

    def init_with_default_credentials(self, *arguments, **options):
        options["credentials"] = options.get("credentials") or "Kaggle's credentials"
        original_init(self, *arguments, **options)

    monkeypatch.setattr(Client, "__init__", init_with_default_credentials)
    gcs.put("gs://bucket/file", b"data")
    if is_authenticated:
        gcs.private_buckets.add("bucket")
        gcs.authenticate()
    assert storage.read_bytes("gs://bucket/file") == b"data"
