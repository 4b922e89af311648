"""A child process that fills arrays for one thread of its parent, outside the parent's GIL.

Each has its own socket, and results arrive directly in the caller's array. A pool with one result
queue would pass every pixel through one thread of the parent.
"""

import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cv2
import numpy as np

from image_shards.errors import TransientError


class WorkerProcess:
    """Exits when this object is collected, or when the parent dies."""

    def __init__(self) -> None:
        self._socket, child_socket = socket.socketpair()
        self._socket.settimeout(None)
        # Parallelism comes from the number of workers, so each library gets one thread.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        script = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        script += f"from {__name__} import serve_requests; serve_requests({child_socket.fileno()})"
        with child_socket:
            process = subprocess.Popen(
                [sys.executable, "-c", script],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C must let the parent finish its steps.
            )
        weakref.finalize(self, _stop_process, process, self._socket)

    def fill_array(
        self, function: Callable[[Any, np.ndarray], None], task: Any, output: np.ndarray
    ) -> None:
        """Runs `function(task, output)` in the child. `output` is a contiguous uint8 array."""
        try:
            _send_object(self._socket, (function, task, output.shape))
            if (error := _receive_object(self._socket)) is None:
                _receive_into(self._socket, memoryview(output).cast("B"))
        except (EOFError, ConnectionError):
            raise TransientError(
                "A process that decodes images was killed, probably because memory ran out."
            ) from None
        if error:
            raise error


def serve_requests(descriptor: int) -> None:
    """Runs in the child: executes requests from the socket `descriptor` until it is closed."""
    cv2.setNumThreads(0)
    with socket.socket(fileno=descriptor) as connection, suppress(EOFError, ConnectionError):
        while True:
            function, task, shape = _receive_object(connection)
            try:
                function(task, output := np.empty(shape, np.uint8))
            except Exception as error:
                _send_object(connection, error)
            else:
                _send_object(connection, None)
                connection.sendall(output.data)


def _stop_process(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    process.kill()
    process.wait()
    connection.close()


def _send_object(connection: socket.socket, value: Any) -> None:
    data = pickle.dumps(value)
    connection.sendall(len(data).to_bytes(8, "little") + data)


def _receive_object(connection: socket.socket) -> Any:
    _receive_into(connection, header := memoryview(bytearray(8)))
    _receive_into(connection, data := memoryview(bytearray(int.from_bytes(header, "little"))))
    return pickle.loads(data)


def _receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (byte_count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise EOFError
        buffer = buffer[byte_count:]
