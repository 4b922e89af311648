"""Keeps every test, and every process that it starts, on loopback and out of the home directory."""

import os
import runpy
import socketserver
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.servers.fixtures"]

GUARD = Path(__file__).parent / "offline"
SCRATCH = tempfile.TemporaryDirectory(prefix="shardline-tests-")
OUTSIDE_REQUESTS = Path(SCRATCH.name) / "outside-requests"


class RefusingProxy(socketserver.StreamRequestHandler):
    """Catches the C++ clients (curl, gRPC), which Python's audit hook cannot see."""

    def handle(self):
        with OUTSIDE_REQUESTS.open("ab") as log:
            log.write(self.rfile.readline())
        self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")


proxy = socketserver.TCPServer(("127.0.0.1", 0), RefusingProxy)
threading.Thread(target=proxy.serve_forever, daemon=True).start()
os.environ.update(
    OUTSIDE_REQUESTS_LOG=str(OUTSIDE_REQUESTS),
    PYTHONPATH=str(GUARD),
    SHARDLINE_CACHE=f"{SCRATCH.name}/cache",
    HF_HOME=f"{SCRATCH.name}/huggingface",  # Cached weights would hide a download.
    http_proxy=f"http://127.0.0.1:{proxy.server_address[1]}",
    https_proxy=f"http://127.0.0.1:{proxy.server_address[1]}",
    no_proxy="localhost,127.0.0.1,::1",
    NO_GCE_CHECK="true",
    # Some tests import TensorFlow before the product does, and must still round as its commands do.
    TF_ENABLE_ONEDNN_OPTS="1",
)
runpy.run_path(str(GUARD / "sitecustomize.py"))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def outside_requests():
    """The log of refused requests. A test fails if any is left in it."""
    OUTSIDE_REQUESTS.write_text("")
    yield OUTSIDE_REQUESTS
    assert not OUTSIDE_REQUESTS.read_text(), "the test reached beyond loopback"
