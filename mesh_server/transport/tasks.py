"""Gives background tasks and loop callbacks an owner, which their exceptions fail."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

ErrorHandler = Callable[[BaseException], None]
"""Fails an owner, because the runtime's own code has raised. It is called on the owner's loop."""


class Tasks:
    """The background tasks of one owner, on one loop. An exception in any goes to `on_error`."""

    def __init__(self, on_error: ErrorHandler) -> None:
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
        """Cancel every task except the calling one, and wait until they have ended."""
        others = self._running - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def own_callbacks(on_error: ErrorHandler) -> None:
    """Pass the exceptions of the running loop's plain callbacks to `on_error`.

    Use it only on a loop that runs no user code. The loop's other complaints are logged as usual.
    """

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # gRPC's poller raises harmlessly when two loops of one process wake for the same event.
        if "handle" in context and "PollerCompletionQueue" not in context["message"]:
            on_error(context["exception"])
        else:
            loop.default_exception_handler(context)

    asyncio.get_running_loop().set_exception_handler(handle)


def finish(signal: asyncio.Future[None]) -> None:
    """Wake whoever awaits `signal`, unless it is done or cancelled. Call this on its loop."""
    if not signal.done():
        signal.set_result(None)
