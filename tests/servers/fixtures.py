"""Fixtures that direct this process, and its subprocesses, to the fake servers.

They are available to every test. Their imports are lazy, since those take over a second.

def test_something(gcs):
    run(output="gs://bucket/run")
    assert "config.json" in gcs.read_directory("gs://bucket/run")
"""

import os
from unittest import mock

import pytest

_CLEARED_VARIABLE_PREFIXES = ("GOOGLE_", "GCE_", "KAGGLE", "COLAB_", "TBE_")


@pytest.fixture
def gcs(tmp_path_factory):
    """Cloud Storage with an empty gs://bucket; `gcs.proxy` injects delays and faults."""
    from image_shards.storage.gcs import client as gcs_client
    from image_shards.storage.gcs.credentials import load_google_credentials
    from tests.servers.cloud_storage import CloudStorage
    from tests.servers.fault_proxy import FaultInjectingProxy

    directory = tmp_path_factory.mktemp("gcs")
    with FaultInjectingProxy(directory) as proxy, mock.patch.dict(os.environ):
        server = CloudStorage(proxy, directory)
        for name in [name for name in os.environ if name.startswith(_CLEARED_VARIABLE_PREFIXES)]:
            del os.environ[name]
        os.environ.update(server.get_environment(), SHARDLINE_CACHE=str(directory / "cache"))
        for function in (load_google_credentials, gcs_client._create_client):
            function.cache_clear()
        yield server
    assert not proxy.refused_hosts, "the test requested a host that has no fake"


@pytest.fixture
def kaggle(gcs, tmp_path_factory):
    """Kaggle's API, with the user authenticated."""
    from tests.servers.kaggle import Kaggle

    server = Kaggle(gcs, tmp_path_factory.mktemp("kaggle"))
    os.environ.update(server.get_environment())
    return server
