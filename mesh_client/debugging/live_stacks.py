"""Reads the stacks of this process's threads and coroutines while they run."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mesh_client.actors.awaited import look_into, reading_frames
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.stacks import StackEntry


@reading_frames()
def current_frames() -> dict[int, FrameType]:
    """Return `sys._current_frames()`."""
    return sys._current_frames()


def stack_of(actor: RunningActor) -> list[StackEntry]:
    """Return where an actor's constructor or oldest call is, outermost first. Empty if idle."""
    running = actor.running()
    if actor.is_constructed and not running:
        return []
    task = next(iter(running.values()), None)
    coroutine: Any = task and task.get_coro()
    if coroutine is not None and not coroutine.cr_running:
        return list(awaited_by(coroutine))
    return entries_to(current_frames().get(actor.thread))


def awaited_by(awaitable: object) -> Iterator[StackEntry]:
    """Yield the frames of a suspended coroutine, and of those that it awaits."""
    frame, inner = look_into(awaitable)
    while frame:
        yield _entry(frame)
        frame, inner = look_into(inner)


@reading_frames()
def entries_to(frame: FrameType | None) -> list[StackEntry]:
    """Return the stack that ends in `frame`, outermost first."""
    entries = []
    while frame:
        entries.append(_entry(frame))
        frame = frame.f_back
    return entries[::-1]


def _entry(frame: FrameType) -> StackEntry:
    return StackEntry(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
