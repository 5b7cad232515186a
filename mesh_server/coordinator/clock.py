"""The clock behind the coordinator's timers."""

import asyncio
from collections.abc import Callable

from mesh_server.model.clock import Timer
from mesh_server.transport.tasks import ErrorHandler


class LoopClock:
    """The running loop as a `Clock`. A timer's exception goes to `on_error`, not just to a log."""

    def __init__(self, on_error: ErrorHandler) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_error = on_error

    def time(self) -> float:
        return self._loop.time()

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        return self._loop.call_later(delay, self._run, callback)

    def _run(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception as error:
            self._on_error(error)
