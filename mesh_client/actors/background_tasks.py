"""Prints the error of an async actor's task that nobody awaits.

asyncio does so only when the task is collected, which is never if the actor keeps it.
"""

import asyncio
import sys
import traceback
from typing import Any

from mesh_client.calls import gathered

_AWAIT_SECONDS = 1.0  # How long a failed task may wait to be awaited.


class TaskErrors:
    """A loop's task factory, which follows the tasks that the loop's earlier factory makes."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._make: Any = loop.get_task_factory()
        self._failed: set[asyncio.Task[Any]] = set()

    def __call__(self, loop: Any, work: Any, /, **options: Any) -> Any:
        """Make a task, unless `gather` can do without one."""
        if (child := gathered.child_for(work, sys._getframe(1))) is not None:
            return child
        task: asyncio.Task[Any] = (
            self._make(loop, work, **options)
            if self._make
            else asyncio.Task(work, loop=loop, **options)
        )
        task.add_done_callback(self._on_done)
        return task

    def show_all(self) -> None:
        """Print the errors that are still unseen, because an actor is ending."""
        for task in list(self._failed):
            self._show(task)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        if _has_unseen_error(task):
            self._failed.add(task)
            task.get_loop().call_later(_AWAIT_SECONDS, self._show, task)

    def _show(self, task: asyncio.Task[Any]) -> None:
        self._failed.discard(task)
        if _has_unseen_error(task):
            text = "".join(traceback.format_exception(task.exception()))
            print(f"actormesh: a background task failed:\n{text}", end="", file=sys.stderr)


def watch(loop: asyncio.AbstractEventLoop) -> TaskErrors:
    """Follow the tasks of `loop` from now on."""
    factory: object = loop.get_task_factory()
    errors = factory if isinstance(factory, TaskErrors) else TaskErrors(loop)
    loop.set_task_factory(errors)
    return errors


def _has_unseen_error(task: asyncio.Task[Any]) -> bool:
    """Read asyncio's own flag: asking for the exception would clear it."""
    return task._log_traceback  # noqa: SLF001
