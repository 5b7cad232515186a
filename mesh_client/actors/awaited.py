"""Finds the calls that a running message cannot go on without.

It only reads asyncio's own state and the stacks of threads, so a wait pays nothing for it. Where
any one of several things would do, as with `FIRST_COMPLETED`, it finds none.
"""

import asyncio
import concurrent.futures
import contextlib
import gc
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from mesh_client.actors.torch_modes import WithOwnModes
from mesh_client.calls.future import Future, Source, source_of
from mesh_client.calls.gathered import Gathered
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.mailbox import Message

_SUSPENDED = ("cr_frame", "cr_await"), ("gi_frame", "gi_yieldfrom"), ("ag_frame", "ag_await")


@contextlib.contextmanager
def reading_frames() -> Iterator[None]:
    """Hold off the garbage collector, so that the frames of running threads can be read.

    Python 3.11 may collect while it makes a frame's object. A finalizer can then give up the GIL,
    the frame returns, and the process crashes or deadlocks. This leaves `gc.enable` and
    `gc.disable` alone, since user code may be calling them.
    """
    if sys.version_info >= (3, 12) or not (threshold := gc.get_threshold()[0]):
        yield
        return
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(gc.get_threshold()[0] or threshold)


def waits_of(actor: RunningActor, message: Message | None) -> list[object]:
    """Return what holds up the actor's thread or else `message`. A `Target` stands for credit."""
    if (blocked_on := actor.blocked_on) is not None:
        return [blocked_on]
    running = actor.running()
    if message is None or message not in running:
        return []
    return list(sources_awaited_by(running[message] or actor.thread))


def sources_awaited_by(waiter: asyncio.Future[Any] | int) -> Iterator[Source]:
    """Yield the work behind each of our futures that a task, or a thread with this id, waits for.

    The wait may pass through other tasks and threads.
    """
    left: list[object] = [waiter]
    seen: set[int] = set()
    while left:
        awaited = left.pop()
        if (key := awaited if isinstance(awaited, int) else id(awaited)) in seen:
            continue
        seen.add(key)
        if isinstance(awaited, Future):
            if source := source_of(awaited):
                yield source
        elif isinstance(awaited, asyncio.Future) and not awaited.done():
            left += _parts_of(awaited)
        elif isinstance(awaited, concurrent.futures.Future):
            left += _thread_that_runs(awaited)
        elif isinstance(awaited, int):
            left += _blocker_of_thread(awaited)


def _parts_of(awaited: asyncio.Future[Any]) -> list[object]:
    if isinstance(awaited, Gathered):
        return [awaited.future]
    if not isinstance(awaited, asyncio.Task):
        gathered = getattr(awaited, "_children", ())
        return [*gathered, *_wrapped_by(awaited)]
    waiter = getattr(awaited, "_fut_waiter", None)
    step: Any = awaited.get_coro()
    while waiter and not isinstance(step, Future):
        frame, inner = look_into(step)
        if frame is None:
            return [waiter]
        match _function_of(frame):
            case "mesh_client.calls.future", "__await__":
                return [frame.f_locals["self"]]
            case "asyncio.tasks", "wait_for" if asyncio.isfuture(frame.f_locals["fut"]):
                return [frame.f_locals["fut"]]
            case "asyncio.tasks", "_wait" if frame.f_locals["return_when"] != "FIRST_COMPLETED":
                return list(frame.f_locals["fs"])
            case "asyncio.taskgroups", "__aexit__":
                return list(getattr(frame.f_locals["self"], "_tasks", ()))
        step = inner
    return [step] if waiter else []


@reading_frames()
def look_into(awaitable: object) -> tuple[FrameType | None, object]:
    """Return the frame of a suspended coroutine or generator, and what that is awaiting."""
    if isinstance(awaitable, WithOwnModes):
        awaitable = awaitable.coroutine
    if type(awaitable).__name__ in ("async_generator_asend", "async_generator_athrow"):
        awaitable = gc.get_referents(awaitable)[0]  # No attribute leads to its generator.
    for frame, inner in _SUSPENDED:
        if found := getattr(awaitable, frame, None):
            return found, getattr(awaitable, inner)
    return None, None


def _wrapped_by(awaited: asyncio.Future[Any]) -> list[object]:
    """Return the future behind `run_in_executor` or `to_thread`, which a callback holds."""
    callbacks = (callback for callback, _ in getattr(awaited, "_callbacks", None) or ())
    chained = (each for each in callbacks if getattr(each, "__module__", "") == "asyncio.futures")
    held = (cell.cell_contents for each in chained for cell in each.__closure__ or ())
    return [each for each in held if isinstance(each, concurrent.futures.Future)]


@reading_frames()
def _thread_that_runs(future: concurrent.futures.Future[Any]) -> list[object]:
    return [
        thread
        for thread, top in sys._current_frames().items()
        for frame, _ in traceback.walk_stack(top)
        if _function_of(frame) == ("concurrent.futures.thread", "run")
        and getattr(frame.f_locals.get("self"), "future", None) is future
    ]


@reading_frames()
def _blocker_of_thread(thread: int) -> list[object]:
    """Return the future or the thread that a thread waits for. A timeout may be a way to poll."""
    top = sys._current_frames().get(thread)
    for frame, _ in traceback.walk_stack(top) if top else ():
        match _function_of(frame):
            case "mesh_client.calls.future", "get":
                return [frame.f_locals["self"]]
            case "concurrent.futures._base", "result" if frame.f_locals["timeout"] is None:
                return [frame.f_locals["self"]]
            case "threading", "join" if frame.f_locals["timeout"] is None:
                return [frame.f_locals["self"].ident]
    return []


def _function_of(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name
