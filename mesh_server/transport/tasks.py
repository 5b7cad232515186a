"""Background tasks that have an owner."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_log = logging.getLogger("actormesh")


ErrorHandler = Callable[[BaseException], None]
"""Fails an owner, because the runtime's own code has raised. It is called on the owner's loop."""


def log_error(error: BaseException) -> None:
    """Log an error of an owner that has no handler yet."""
    _log.error("a background task failed", exc_info=error)


class Tasks:
    """The background tasks of one owner, on one loop. An exception in any goes to `on_error`."""

    def __init__(self, on_error: ErrorHandler = log_error) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` on the current loop."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)

    async def close(self) -> None:
        """Cancel the tasks, but for the caller's own, and wait until they have ended."""
        others = self._running - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def finish(signal: asyncio.Future[None]) -> None:
    """Wake whoever awaits `signal`, unless it is done or cancelled. On its own loop."""
    if not signal.done():
        signal.set_result(None)
