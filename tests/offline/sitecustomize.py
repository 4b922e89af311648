"""Loaded by every Python process of the tests: blocks and logs non-loopback connections."""

import os
import sys


def _block_external_connections(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost", "::1", "::", "0.0.0.0") or host.startswith("127."):
        return
    with open(os.environ["OUTSIDE_REQUESTS_LOG"], "a") as log:
        print(event, host, file=log)
    raise ConnectionRefusedError(f"tests may only reach loopback, not {host}")


sys.addaudithook(_block_external_connections)
