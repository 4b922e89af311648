import os
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import requests
from requests.adapters import HTTPAdapter

from image_shards import storage
from image_shards.errors import TransientError, UserError
from image_shards.kaggle.client import READ_TIMEOUT_SECONDS, call_kaggle
from image_shards.kaggle.uri import parse_uri
from image_shards.resolve import resolve_uri
from tests.servers.cloud_storage import SECRET, read_directory

FILES = {"images/cat/1.png": b"cat" * 50, "readme.txt": b"hello"}


@pytest.fixture(autouse=True)
def disable_sleep(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    # kagglehub inspects the whole stack several times for each call, to name its caller.
    monkeypatch.setattr("kagglehub.clients.get_user_agent", lambda: "kagglehub")


def test_local_path_imports_no_cloud_client():
    code = "import sys; from image_shards.convert import convert; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "image_shards.resolve" in modules
    assert not {"google.cloud.storage", "aiohttp", "kagglehub"} & set(modules)


def test_local_and_gcs_paths_are_unchanged():
    assert [resolve_uri(path) for path in ("data", "gs://bucket/x")] == ["data", "gs://bucket/x"]


@pytest.mark.parametrize(
    "uri", ["", "bob", "bob/pets/../../x", "../x", "bob/a b", "competitions/x/versions/2"]
)
def test_malformed_uri_is_rejected(uri):
    with pytest.raises(UserError, match="OWNER/SLUG"):
        resolve_uri(f"kaggle://{uri}")


def test_datasets_versions_and_competitions_download_once(kaggle, capsys):
    kaggle.add_version("bob/pets", {"old.txt": b"old"})
    kaggle.add_version("bob/pets", FILES)
    kaggle.add_version("competitions/petals", FILES)
    for _ in range(2):
        assert read_directory(resolve_uri("kaggle://bob/pets")) == FILES
        assert read_directory(resolve_uri("kaggle://bob/pets/versions/1/")) == {"old.txt": b"old"}
        assert storage.read_bytes(resolve_uri("kaggle://bob/pets/readme.txt")) == b"hello"
    assert kaggle.download_count == 2
    assert list(read_directory(resolve_uri("kaggle://competitions/petals/images"))) == ["cat/1.png"]
    with pytest.raises(UserError, match="has no pictures"):
        resolve_uri("kaggle://bob/pets/pictures")
    assert capsys.readouterr().out == ""


def test_download_retries_after_faults_and_corruption(kaggle):
    kaggle.add_version("bob/pets", FILES)
    faults = {"GET": ["truncate body", 503], "POST": ["drop response", 429]}
    kaggle.proxy.intercept = lambda request: (faults[request.method] or [None]).pop()
    kaggle.downloads_to_corrupt = 2
    assert read_directory(resolve_uri("kaggle://bob/pets")) == FILES
    assert not faults["GET"] and not kaggle.downloads_to_corrupt
    kaggle.add_version("bob/cars", FILES)
    kaggle.downloads_to_corrupt = 100
    with pytest.raises(TransientError, match="checksum"):
        resolve_uri("kaggle://bob/cars")


def test_stalled_download_times_out_and_is_retried(kaggle, monkeypatch):
    monkeypatch.setattr("image_shards.kaggle.client.READ_TIMEOUT_SECONDS", 0.5)
    kaggle.add_version("bob/pets", FILES)
    retry_received, stalled_requests = threading.Event(), []

    def stall_once(request):
        if request.method == "GET" and stalled_requests:
            retry_received.set()
        elif request.method == "GET":
            stalled_requests.append(request)
            retry_received.wait(60)

    kaggle.proxy.intercept = stall_once
    assert read_directory(resolve_uri("kaggle://bob/pets")) == FILES
    assert retry_received.is_set()


def test_default_timeout_applies_only_to_calling_thread(monkeypatch):
    timeouts = []

    def record_timeout(_adapter, _request, timeout=None):
        timeouts.append(timeout)

    def send_request():
        HTTPAdapter().send(None)

    def send_from_both_threads():
        send_request()
        with ThreadPoolExecutor() as executor:
            executor.submit(send_request).result()

    monkeypatch.setattr(HTTPAdapter, "send", record_timeout)
    call_kaggle(parse_uri("bob/pets"), send_from_both_threads)
    send_request()
    assert timeouts == [READ_TIMEOUT_SECONDS, None, None]


def test_interrupted_competition_update_is_retried(kaggle):
    from kagglehub.clients import _download_file

    kaggle.add_version("competitions/petals", {"old.txt": b"old"})
    os.utime(resolve_uri("kaggle://competitions/petals"), (0, 0))
    kaggle.add_version("competitions/petals", FILES)
    outcomes = [requests.ConnectionError, mock.DEFAULT]
    with mock.patch("kagglehub.clients._download_file", wraps=_download_file, side_effect=outcomes):
        assert read_directory(resolve_uri("kaggle://competitions/petals")) == FILES


def test_cached_download_is_used_offline(kaggle):
    kaggle.add_version("bob/pets", FILES)
    directory = resolve_uri("kaggle://bob/pets")
    kaggle.proxy.intercept = lambda request: "drop request"
    assert resolve_uri("kaggle://bob/pets") == directory


def get_error_message(uri):
    with pytest.raises(UserError) as error_info:
        resolve_uri(uri)
    assert SECRET not in "".join(traceback.format_exception(error_info.value))
    return str(error_info.value)


def test_errors_include_remedy_and_no_secret(kaggle):
    kaggle.add_version("bob/pets", FILES)
    kaggle.add_version("alice/private", FILES, private=True)
    kaggle.add_version("competitions/petals", FILES)
    kaggle.rules_accepted = False
    assert "petals/rules" in get_error_message("kaggle://competitions/petals")
    assert "(404). Check the name" in get_error_message("kaggle://bob/mistyped")
    kaggle.proxy.intercept = lambda request: 503 if "signature" in request.query else None
    assert "fails every retry" in get_error_message("kaggle://bob/pets")
    kaggle.proxy.intercept = lambda request: None
    os.environ["KAGGLE_API_TOKEN"] = f"revoked-{SECRET}"
    assert "valid Kaggle token (401)" in get_error_message("kaggle://bob/pets")
    os.environ["KAGGLE_API_TOKEN"] = f"{SECRET}\n"
    assert "malformed token" in get_error_message("kaggle://bob/pets")
    os.environ["KAGGLE_API_TOKEN"] = SECRET * 50
    # Before Python 3.14, the clients fail as they try it as a file's name.
    expected = "valid Kaggle token (401)" if sys.version_info >= (3, 14) else "too long"
    assert expected in get_error_message("kaggle://bob/pets")
    del os.environ["KAGGLE_API_TOKEN"]
    assert "KAGGLE_API_TOKEN" in get_error_message("kaggle://alice/private")
    assert "KAGGLE_API_TOKEN" in get_error_message("kaggle://competitions/petals")
    assert read_directory(resolve_uri("kaggle://bob/pets")) == FILES


@pytest.mark.parametrize(
    ("name", "mount_name"),
    [
        ("bob/pets", "pets"),
        ("bob/pets", "bob/pets"),
        ("bob/pets", "datasets/bob/pets"),
        ("competitions/petals", "petals"),
        ("competitions/petals", "competitions/petals"),
    ],
)
def test_notebook_mount_is_found_without_request(kaggle, name, mount_name):
    os.environ.update(kaggle.get_notebook_environment())
    kaggle.add_version(name, FILES)
    kaggle.mount(name, mount_name)
    assert resolve_uri(f"kaggle://{name}/images") == f"{kaggle.input_root}/{mount_name}/images"
    assert not kaggle.proxy.requests


def test_notebook_attaches_pinned_version(kaggle):
    os.environ.update(kaggle.get_notebook_environment())
    kaggle.add_version("bob/pets", {"old.txt": b"old"})
    kaggle.add_version("bob/pets", FILES)
    kaggle.mount("bob/pets", "pets")
    assert read_directory(resolve_uri("kaggle://bob/pets/versions/1")) == {"old.txt": b"old"}
    assert "Add Input" in get_error_message("kaggle://bob/mistyped")
