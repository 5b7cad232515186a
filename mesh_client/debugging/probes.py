"""A proc's answers to `mesh status` and `mesh stacks`, given on the I/O loop."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, cast

from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.inspection_pb2 import ActorFinding, Finding, Probe, RunningCall, ThreadStack
from mesh_client.actors.async_runner import AsyncActorRunner
from mesh_client.actors.runner import ActorRunner
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.proc import Proc
from mesh_server.agent.stacks import DUMP_SIGNAL, StackEntry, dump_name, user_stack

_SETTLE_SECONDS = 0.05
_MOST_CALLS = 100  # An async actor may run thousands at once.

_dump_files: list[int] = []
"""The process has at most one, which outlasts its jobs."""


def install(ctx: ProcContext, *, is_outermost: bool) -> None:
    """Have a proc answer probes. Called on the I/O loop when it starts, before its bootstrap."""
    proc = ctx.proc
    proc.observers["probe"].append(functools.partial(_answer, proc))
    proc.observers["construct"].append(lambda command: _announce_soon(proc, command.mesh))
    if is_outermost and not _dump_files and signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
        with contextlib.suppress(OSError):  # A full disk must not keep the proc from starting.
            _allow_dumps(proc.job_dir.path)


def _allow_dumps(directory: Path) -> None:
    """The host agent reads the file through /proc, so it needs no name, and is never left over."""
    path = directory / dump_name(os.getpid())
    _dump_files.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    path.unlink()
    faulthandler.register(DUMP_SIGNAL, _dump_files[0], all_threads=True)


def _announce_soon(proc: Proc, actor_mesh: int) -> None:
    """Say which thread an actor has, since a stack taken from outside does not show that."""

    def announce() -> None:
        if (cell := _cells(proc).get(actor_mesh)) and cell.thread:
            actor = ActorFinding(mesh=actor_mesh, thread=cell.thread)
            proc.emit(ProcEvent(finding=Finding(actors=[actor])))
        elif cell:
            _announce_soon(proc, actor_mesh)

    proc.loop.call_later(_SETTLE_SECONDS, announce)


def _cells(proc: Proc) -> dict[int, ActorRunner]:
    """The mailboxes also know the actors that are running their cleanup."""
    mailboxes = list(proc.mailroom.mailboxes.values())
    return {
        each.actor_mesh: cast(ActorRunner, each.resident) for each in mailboxes if each.resident
    }


def _answer(proc: Proc, probe: Probe) -> None:
    cells = list(_cells(proc).values())
    finding = Finding(probe=probe.id, actors=[_describe(proc, cell) for cell in cells])
    if probe.stacks:
        finding.stacks.extend(stack for stack in _stacks(cells) if stack.frames)
    proc.emit(ProcEvent(finding=finding))


def _describe(proc: Proc, cell: ActorRunner) -> ActorFinding:
    messages, now = cell.running()[:_MOST_CALLS], time.monotonic()
    return ActorFinding(
        mesh=cell.mesh,
        thread=cell.thread,
        queued=len(proc.mailroom.mailboxes[cell.mesh].queue),
        running=[RunningCall(endpoint=m.frame.endpoint, seconds=now - m.started) for m in messages],
    )


def _stacks(cells: list[ActorRunner]) -> Iterator[ThreadStack]:
    threads = {
        thread: user_stack(thread, _calls_to(frame))
        for thread, frame in sys._current_frames().items()
    }
    for cell in cells:
        own = threads.get(cell.thread, ThreadStack())
        if isinstance(cell, AsyncActorRunner):
            yield from _suspended(cell, own)
        elif messages := cell.running():
            own.endpoint = messages[0].frame.endpoint
    yield from threads.values()


def _suspended(cell: AsyncActorRunner, own: ThreadStack) -> Iterator[ThreadStack]:
    """Yield the calls that wait in an `await`. The one that does not is the thread's `own`."""
    for task, message in list(cell._running.copy().items())[:_MOST_CALLS]:
        coroutine: Any = task.get_coro()
        if coroutine.cr_running:
            own.endpoint = message.frame.endpoint
        else:
            stack = user_stack(cell.thread, list(_awaited_by(coroutine)))
            stack.endpoint = message.frame.endpoint
            yield stack


def _awaited_by(awaitable: object) -> Iterator[StackEntry]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield _call(frame)
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def _calls_to(frame: FrameType) -> list[StackEntry]:
    return [_call(each) for each, _ in traceback.walk_stack(frame)][::-1]


def _call(frame: FrameType) -> StackEntry:
    return StackEntry(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
