"""The threads, processes and reusable buffers with which batches are filled."""

import math
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from image_shards.readers.worker_process import WorkerProcess
from image_shards.utils.platform import get_core_count

# Threads are faster on few cores, but each image takes the GIL several times.
MAX_DECODING_THREADS = 4
MAX_COPYING_THREADS = 16  # Copying is bound by memory bandwidth.
# Output bytes per task: enough to amortize its dispatch, and few enough to fit in the CPU cache.
THREAD_TASK_BYTES, PROCESS_TASK_BYTES = 2**21, 2**23
_ALIGNMENT = 64  # TensorFlow and JAX use an aligned array on the CPU without copying it.
_MAX_FREE_BUFFERS = 4


class ReadPool(ThreadPoolExecutor):
    """Threads that fill batches. With many cores, each thread decodes in its own process.

    Args:
        needs_decoding: Whether examples are decoded or resized, rather than only copied.
        is_long_job: Whether the work amortizes the startup of worker processes.
    """

    def __init__(self, needs_decoding: bool, is_long_job: bool) -> None:
        self._uses_processes = (
            needs_decoding
            and is_long_job
            and get_core_count() > MAX_DECODING_THREADS
            and sys.platform == "linux"
        )
        self.thread_count = min(
            get_core_count(), get_core_count() if self._uses_processes else MAX_COPYING_THREADS
        )
        self.task_bytes = PROCESS_TASK_BYTES if self._uses_processes else THREAD_TASK_BYTES
        super().__init__(self.thread_count, "shardline-read")
        self._thread_state = threading.local()
        self._free_buffers: dict[int, deque[np.ndarray]] = defaultdict(
            lambda: deque(maxlen=_MAX_FREE_BUFFERS)
        )

    def fill_array(
        self, function: Callable[[Any, np.ndarray], None], task: Any, output: np.ndarray
    ) -> None:
        """Runs `function(task, output)` on the calling thread, or in that thread's process."""
        if not self._uses_processes:
            function(task, output)
            return
        if not hasattr(self._thread_state, "worker"):
            self._thread_state.worker = WorkerProcess()
        self._thread_state.worker.fill_array(function, task, output)

    def allocate_array(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns an uninitialized uint8 array, whose memory is reused once it has no views.

        Page faults on new memory cost as much as copying the pixels.
        """
        free_buffers = self._free_buffers[byte_count := math.prod(shape)]
        if free_buffers:
            buffer = free_buffers.pop()
        else:
            buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
            buffer = buffer[-buffer.ctypes.data % _ALIGNMENT :][:byte_count]
        # The memoryview makes `array`, and not `buffer`, the base of every later view.
        array = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(array, free_buffers.append, buffer).atexit = False
        return array.reshape(shape)
