"""Finds the calls that a running message cannot go on without.

It only reads asyncio's own state, so an `await` pays nothing for it. Where any one of several
things would do, as with `FIRST_COMPLETED`, it finds none.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from mesh_client.calls.future import Future, Source, source_of
from mesh_client.calls.gathered import Gathered
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.mailbox import Message


def waits_of(actor: RunningActor, message: Message | None) -> list[object]:
    """Return what holds up the actor's thread or else `message`. A `Target` stands for credit."""
    if (blocked_on := actor.blocked_on) is not None:
        return [blocked_on]
    task = actor.running().get(message) if message else None
    return list(_sources_awaited_by(task)) if task else []


def _sources_awaited_by(task: asyncio.Future[Any]) -> Iterator[Source]:
    """Yield the work behind each of our futures that `task` awaits, directly or through tasks."""
    left: list[object] = [task]
    seen: set[int] = set()
    while left:
        awaited = left.pop()
        if id(awaited) in seen:
            continue
        seen.add(id(awaited))
        if isinstance(awaited, Future):
            if source := source_of(awaited):
                yield source
        elif isinstance(awaited, asyncio.Future) and not awaited.done():
            left += _parts_of(awaited)


def _parts_of(awaited: asyncio.Future[Any]) -> list[object]:
    if isinstance(awaited, Gathered):
        return [awaited.future]
    if not isinstance(awaited, asyncio.Task):
        return list(getattr(awaited, "_children", ()))  # Those of a `gather`.
    waiter = getattr(awaited, "_fut_waiter", None)
    step: Any = awaited.get_coro()
    while waiter and not isinstance(step, Future):
        frame = getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None)
        if frame is None:
            return [waiter]
        match frame.f_globals.get("__name__"), frame.f_code.co_name:
            case "mesh_client.calls.future", "__await__":
                return [frame.f_locals["self"]]
            case "asyncio.tasks", "wait_for" if asyncio.isfuture(frame.f_locals["fut"]):
                return [frame.f_locals["fut"]]
            case "asyncio.tasks", "_wait" if frame.f_locals["return_when"] != "FIRST_COMPLETED":
                return list(frame.f_locals["fs"])
            case "asyncio.taskgroups", "__aexit__":
                return list(getattr(frame.f_locals["self"], "_tasks", ()))
        step = getattr(step, "cr_await", None) or getattr(step, "gi_yieldfrom", None)
    return [step] if waiter else []
