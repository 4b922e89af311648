import os
import sys
import time

import pytest

from image_shards import storage
from image_shards.conversion.transaction import DatasetTransaction, open_shard_writer
from image_shards.errors import UserError
from image_shards.formats.manifest import INFO_FILE
from image_shards.resolve import resolve_uri
from tests.servers.cloud_storage import SECRET, read_directory
from tests.servers.kaggle import MAX_TOP_LEVEL_FILES, NOTEBOOK_MODULES
from tools.kaggle_bridge import kaggle_bridge

FILES = {"images/cat/1.png": b"cat"}


@pytest.fixture(autouse=True)
def disable_sleep(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.fixture
def notebook(kaggle, monkeypatch):
    os.environ.update(kaggle.get_notebook_environment())
    monkeypatch.syspath_prepend(NOTEBOOK_MODULES)
    yield kaggle
    for path in NOTEBOOK_MODULES.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_mirror_is_requested_through_private_kernel(kaggle, gcs):
    kaggle.add_version("competitions/petals", FILES)
    assert gcs.read_directory(kaggle_bridge(competition="petals")) == FILES
    assert [kernel["isPrivate"] for kernel in kaggle.kernels] == [True]
    with pytest.raises(UserError, match="Check the name"):
        kaggle_bridge(dataset="bob/mistyped")


@pytest.mark.parametrize("in_ipython", [False, True])
def test_missing_token_error_includes_remedy(kaggle, monkeypatch, in_ipython):
    del os.environ["KAGGLE_API_TOKEN"]
    if in_ipython:
        monkeypatch.delattr("builtins.exit")
    with pytest.raises(UserError, match="KAGGLE_API_TOKEN"):
        kaggle_bridge(competition="petals")


def test_expired_mirror_is_replaced_by_new_mirror_then_by_download(kaggle, gcs):
    kaggle.add_version("bob/pets", FILES)
    data = kaggle_bridge(dataset="bob/pets") + "/images"
    assert resolve_uri(data) == data == "gs://kds-0/images"
    gcs.delete_bucket("kds-0")
    assert resolve_uri(data) == resolve_uri(data) == "gs://kds-1/images"
    assert len(kaggle.kernels) == 2 and kaggle.download_count == 0
    gcs.forbidden_buckets.add("kds-1")
    kaggle.is_mirroring_enabled = False
    assert read_directory(resolve_uri(data)) == {"cat/1.png": b"cat"}


def test_notebook_requests_and_reads_private_mirror(notebook, gcs):
    notebook.add_version("alice/private", FILES, private=True)
    notebook.mount("alice/private", "datasets/alice/private")
    path = kaggle_bridge(dataset="alice/private")
    assert path.removeprefix("gs://") in gcs.private_buckets and not notebook.kernels
    assert storage.read_bytes(f"{resolve_uri(path)}/images/cat/1.png") == b"cat"
    # TensorFlow's client reads the same variable.
    assert os.stat(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).st_mode & 0o077 == 0
    gcs.delete_bucket("kds-0")
    assert resolve_uri(path) == f"{notebook.input_root}/datasets/alice/private"
    os.environ["ISTPUVM"] = "1"
    with pytest.raises(UserError, match="Use kaggle://alice/private"):
        kaggle_bridge(dataset="alice/private")


@pytest.fixture
def dataset_directory(tmp_path):
    with DatasetTransaction(str(tmp_path), "aa") as transaction:
        with open_shard_writer(str(tmp_path), "aa", "shard") as writer:
            writer.write(b"records")
        transaction.commit(["shard"], {INFO_FILE: b"{}"})
    (tmp_path / "kaggle.json").write_text(SECRET)
    return str(tmp_path)


def test_publish_uploads_only_dataset_files_privately(kaggle, dataset_directory, capsys):
    for _ in range(2):
        uri = kaggle_bridge(dataset="alice/my-shards", publish=dataset_directory)
    published = kaggle.datasets["alice/my-shards"]
    assert published.private and len(published.versions) == 2
    assert read_directory(resolve_uri(uri)) == {"shard": b"records", INFO_FILE: b"{}"}
    assert SECRET not in "".join(capsys.readouterr())


def test_publish_archives_more_files_than_kaggle_accepts(kaggle, tmp_path):
    shards = {f"shard-{index}": b"%d" % index for index in range(MAX_TOP_LEVEL_FILES)}
    with DatasetTransaction(str(tmp_path), "aa") as transaction:
        for name, data in shards.items():
            with open_shard_writer(str(tmp_path), "aa", name) as writer:
                writer.write(data)
        transaction.commit(list(shards), {INFO_FILE: b"{}"})
    uri = kaggle_bridge(dataset="alice/my-shards", publish=str(tmp_path))
    assert read_directory(resolve_uri(uri)) == shards | {INFO_FILE: b"{}"}


def test_publish_rejects_client_that_skips_failed_files(kaggle, dataset_directory, monkeypatch):
    monkeypatch.setattr("image_shards.kaggle.upload.version", lambda _: "2.0.2")
    with pytest.raises(UserError, match=r"2\.0\.2.*pip install 'kaggle>=2\.2\.5'"):
        kaggle_bridge(dataset="alice/my-shards", publish=dataset_directory)
    assert not kaggle.proxy.requests


def test_publish_rejects_unrelated_and_public_datasets(kaggle, dataset_directory):
    kaggle.add_version("alice/my-photos", FILES, private=True)
    kaggle_bridge(dataset="alice/my-shards", publish=dataset_directory)
    kaggle.datasets["alice/my-shards"].private = False
    for name in ("alice/my-photos", "alice/my-shards"):
        with pytest.raises(UserError, match="another slug"):
            kaggle_bridge(dataset=name, publish=dataset_directory)
        assert len(kaggle.datasets[name].versions) == 1


def test_publish_rejects_incomplete_upload_and_incomplete_dataset(
    kaggle, dataset_directory, capsys, caplog
):
    kaggle.proxy.intercept = lambda request: "drop request" if request.method == "PUT" else None
    with pytest.raises(UserError) as error_info:
        kaggle_bridge(dataset="alice/my-shards", publish=dataset_directory)
    assert SECRET not in "".join([*capsys.readouterr(), caplog.text, str(error_info.value)])
    os.remove(f"{dataset_directory}/shard")
    with pytest.raises(UserError, match="complete dataset"):
        kaggle_bridge(dataset="alice/my-shards", publish=dataset_directory)
    assert not kaggle.datasets
