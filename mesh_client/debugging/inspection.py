"""A proc's answers to `mesh status` and `mesh stacks`, given on the I/O loop."""

import contextlib
import faulthandler
import functools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.inspection_pb2 import ActorFinding, Finding, Probe, RunningCall, ThreadStack
from mesh_client.actors import hooks
from mesh_client.calls.scope import ProcContext, RunningActor
from mesh_client.debugging.live_stacks import awaited_by, current_frames, entries_to
from mesh_server.agent.stacks import DUMP_SIGNAL, dump_name, user_stack

_THREAD_POLL_SECONDS = 0.05
_MAX_CALLS = 100  # An async actor may run thousands at once.

_dump_files: list[int] = []
"""The descriptor to which faulthandler writes stacks. A process has at most one, for all jobs."""


def install() -> None:
    """Have every proc answer the coordinator's `Probe` with a `Finding`."""
    hooks.on_proc_start.register(_on_proc_start)


def _on_proc_start(ctx: ProcContext) -> None:
    proc = ctx.proc
    proc.on_command("probe", functools.partial(_answer, ctx))
    proc.on_command("construct", lambda command: _report_thread_soon(ctx, command.mesh))
    if ctx.owns_process and not _dump_files and signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL:
        with contextlib.suppress(OSError):  # A full disk must not keep the proc from starting.
            _allow_dumps(proc.job_dir.path)


def _allow_dumps(directory: Path) -> None:
    """Let the host agent get the stacks with a signal. It reads the unlinked file through /proc."""
    path = directory / dump_name(os.getpid())
    _dump_files.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    path.unlink()
    faulthandler.register(DUMP_SIGNAL, _dump_files[0], all_threads=True)


def _report_thread_soon(ctx: ProcContext, actor_mesh: int) -> None:
    """Say which thread an actor has, since a stack taken from outside does not show that."""

    def report() -> None:
        actor = next((each for each in ctx.actors() if each.mesh == actor_mesh), None)
        if actor and actor.thread:
            found = ActorFinding(mesh=actor_mesh, thread=actor.thread)
            ctx.proc.emit(ProcEvent(finding=Finding(actors=[found])))
        elif actor:
            _report_thread_soon(ctx, actor_mesh)

    ctx.proc.loop.call_later(_THREAD_POLL_SECONDS, report)


def _answer(ctx: ProcContext, probe: Probe) -> None:
    actors = ctx.actors()
    finding = Finding(probe=probe.id, actors=map(_describe, actors))
    if probe.stacks:
        finding.stacks.extend(stack for stack in _stacks(actors) if stack.frames)
    ctx.proc.emit(ProcEvent(finding=finding))


def _describe(actor: RunningActor) -> ActorFinding:
    messages, now = list(actor.running())[:_MAX_CALLS], time.monotonic()
    return ActorFinding(
        mesh=actor.mesh,
        thread=actor.thread,
        queued=actor.mailbox.depth,
        running=[RunningCall(endpoint=m.frame.endpoint, seconds=now - m.started) for m in messages],
    )


def _stacks(actors: list[RunningActor]) -> Iterator[ThreadStack]:
    """Yield the stack of each call that waits in an `await`, and then that of each thread."""
    threads = {
        thread: user_stack(thread, entries_to(frame)) for thread, frame in current_frames().items()
    }
    for actor in actors:
        for message, task in list(actor.running().items())[:_MAX_CALLS]:
            coroutine: Any = task and task.get_coro()
            if coroutine is None or coroutine.cr_running:
                threads.get(actor.thread, ThreadStack()).endpoint = message.frame.endpoint
            else:
                stack = user_stack(actor.thread, list(awaited_by(coroutine)))
                stack.endpoint = message.frame.endpoint
                yield stack
    yield from threads.values()
