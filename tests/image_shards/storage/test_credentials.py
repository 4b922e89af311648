import json
import os
import subprocess
import sys

import pytest

from image_shards import storage
from image_shards.errors import UserError
from tests.servers.cloud_storage import SECRET, USER_KEY
from tools.doctor import describe_credentials


def test_credential_report_makes_no_request_and_contains_no_secret(gcs, kaggle):
    assert ["credentials found" in line for line in describe_credentials()] == [False, True]
    gcs.authenticate()
    del os.environ["KAGGLE_API_TOKEN"]
    assert ["credentials found" in line for line in describe_credentials()] == [True, False]
    assert SECRET not in str(describe_credentials()) and not gcs.proxy.requests


def test_revoked_credentials_fall_back_to_anonymous_access(gcs, tmp_path):
    (tmp_path / "key.json").write_text(json.dumps(json.loads(USER_KEY) | {"refresh_token": "old"}))
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(tmp_path / "key.json")
    gcs.put("gs://bucket/file", b"public")
    assert storage.read_bytes("gs://bucket/file") == b"public"


def test_rejected_federated_credentials_raise_user_error(gcs, tmp_path):
    (tmp_path / "token").write_text("expired")
    key = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "jwt",
        "token_url": "https://oauth2.googleapis.com/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    (tmp_path / "key.json").write_text(json.dumps(key))
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = str(tmp_path / "key.json")
    gcs.private_buckets.add("bucket")
    with pytest.raises(UserError, match="requires valid Google credentials"):
        storage.exists("gs://bucket/file")
    assert gcs.proxy.requests[0].path == "/token"


def test_key_content_in_path_variable_is_not_printed(gcs):
    os.environ["GOOGLE_APPLICATION_CREDENTIALS"] = USER_KEY.ljust(300)  # Too long for a file name.
    assert describe_credentials()[0].startswith("Cloud Storage: no credentials")
    with pytest.raises(UserError, match="does not name") as error_info:
        storage.exists("gs://bucket/file")
    assert SECRET not in str(error_info.value)


COLAB_SESSION = """
from image_shards import storage
from image_shards.dataset import Shard
from image_shards.errors import UserError
from image_shards.readers.shard_cache import fetch_temporary_copy

def print_shard(path):
    file = fetch_temporary_copy(Shard(path, 1, 1, None))
    print(path, open(file.path).read())

print_shard("gs://bucket/file")
try:
    print_shard("gs://private/file")
except UserError as error:
    print(error, flush=True)
input()
print_shard("gs://private/file")
print(list(storage.read_many(["gs://private/file"])))
"""


def test_colab_authentication_applies_to_every_client_without_restart(gcs):
    """`auth.authenticate_user()` makes Colab's metadata server start issuing tokens."""
    gcs.put("gs://bucket/file", b"public")
    gcs.put("gs://private/file", b"secret")
    gcs.private_buckets.add("private")
    del os.environ["NO_GCE_CHECK"]
    server_address = gcs.proxy.address
    os.environ.update(GCE_METADATA_HOST=server_address, GCE_METADATA_IP=server_address)
    os.environ.update(COLAB_RELEASE_TAG="test", SHARDLINE_FETCH_GB="0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    session = subprocess.Popen([sys.executable, "-c", COLAB_SESSION], **pipes)
    assert session.stdout.readline() == "gs://bucket/file public\n"
    assert "auth.authenticate_user()" in session.stdout.readline()
    gcs.is_vm_authenticated = True
    assert session.communicate("\n")[0] == "gs://private/file secret\n[b'secret']\n"
