"""Background tasks that have an owner."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_log = logging.getLogger("actormesh")


class Tasks:
    """Keeps tasks alive while they run, logs their errors, and ends them together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` on the current loop."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            _log.error("a background task failed", exc_info=task.exception())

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
