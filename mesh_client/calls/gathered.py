"""Lets `asyncio.gather` wait for our futures without a task for each.

asyncio takes a `Future` for a coroutine, and so asks the loop's task factory for a task, which
costs more than the call. `gather` shows its children to nobody, so a plain future will do there.
"""

import asyncio
import contextvars
from collections.abc import Callable
from types import FrameType
from typing import Any

from mesh_client.calls.future import Promise
from mesh_server.transport.waiting import Change

_GATHER = asyncio.gather.__code__


class Gathered(Change):
    """A child of a `gather`, which ends as the task for its `future` would."""

    __slots__ = ("_context", "_log_destroy_pending", "_on_done", "future")

    future: Promise[Any]
    _context: contextvars.Context

    def add_done_callback(self, callback: Callable[[Any], object], /, **_: Any) -> None:
        """Keep `gather`'s one callback, to be called without a turn of the loop."""
        self._on_done = callback

    def set_name(self, name: object) -> None:
        """Do nothing. Python 3.13 names whatever a task factory returns."""

    def cancel(self, msg: object = None) -> bool:
        """Cancel this wait. The call goes on."""
        if was_waiting := super().cancel(msg):
            self.get_loop().call_soon(self._on_done, self)
            del self._on_done
        return was_waiting

    def _finish(self) -> None:
        if self.done():
            return
        try:
            self.set_result(self._context.run(self.future.get_in_coroutine))
        except asyncio.CancelledError:
            self.cancel()
        except BaseException as error:
            if not self.done():  # Unpickling, or a signal handler, may have cancelled it.
                self.set_exception(error)
        if not self.cancelled():
            on_done = self._on_done
            del self._on_done  # It refers to the children, and so would make a cycle.
            on_done(self)

    @classmethod
    def of(cls, future: Promise[Any]) -> "Gathered":
        """Return a child that waits for `future` on the running loop."""
        child = cls()
        child.future, child._context = future, contextvars.copy_context()
        future.watch(child)
        return child


def child_for(work: object, create_task: FrameType) -> Gathered | None:
    """Return what may stand in for the task of `work`, given the frame that asks for that task."""
    ensure_future = create_task.f_back
    caller = ensure_future and ensure_future.f_back
    if type(work) is not Promise or caller is None or caller.f_code is not _GATHER:
        return None
    try:
        return Gathered.of(work)
    except RuntimeError:  # The caller itself must not wait for it, but a task of its own may.
        return None
