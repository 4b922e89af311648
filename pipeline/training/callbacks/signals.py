"""Turns SIGTERM and Ctrl-C into a checkpoint and a clean stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.training.callbacks.base import Callback, LoopRequest, TrainState


class StopOnSignal(Callback):
    """The first signal requests a stop. A second one reaches the previous handler."""

    def __init__(self) -> None:
        self._has_signal = False

    @contextmanager
    def wrap_training(self, state: TrainState) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()

        def restore_handlers() -> None:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def handle_signal(*_: Any) -> None:
            self._has_signal = True
            restore_handlers()

        previous_handlers = {n: signal.signal(n, handle_signal) for n in signal_numbers}
        try:
            yield
        finally:
            restore_handlers()

    def get_request(self, state: TrainState) -> LoopRequest:
        return LoopRequest(should_stop=self._has_signal)
