"""Trims a thread's stack to the user's frames, for `mesh stacks`."""

import os
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from mesh_api.v1.inspection_pb2 import StackFrame, ThreadStack
from mesh_server.model.failures import printable

DUMP_SIGNAL = signal.SIGRTMIN + 8
"""Makes faulthandler write a proc's stacks to the file that `dump_name` names."""

_DEBUGGER = os.path.join(__file__.rpartition("mesh_server")[0], "debugger", "")
_RUNTIME = r"/mesh_(client|server)/"
_ACTOR_RUNNER = r"/mesh_client/actors/(a?sync_)?runner\.py$"
# Code that the runtime runs on, which counts as the user's only where the user has called it.
_PLUMBING = (
    r"/python3[\d.t]*/(asyncio/|concurrent/|(threading|selectors|queue|contextlib|bdb|pdb|cmd)\.py)"
    r"|/(grpc/(aio/)?_|uvloop/|opentelemetry/)|^<frozen runpy>"
)
_MOST_FRAMES = 100


class StackEntry(NamedTuple):
    """One frame of a raw stack."""

    file: str
    line: int
    function: str


def dump_name(pid: int) -> str:
    """Return the name of the file that a process holds open once it handles `DUMP_SIGNAL`."""
    return f"{pid}.stacks"


def user_stack(thread: int, calls: Sequence[StackEntry]) -> ThreadStack:
    """Return the user's part of a stack, outermost first. It has no frames if there is none."""
    frames = [
        StackFrame(file=printable(file), line=max(line, 0), function=printable(function))
        for file, line, function in _users(_after_boot(calls))[-_MOST_FRAMES:]
    ]
    in_actor = any(re.search(_ACTOR_RUNNER, call.file) for call in calls)
    return ThreadStack(thread=thread, in_actor=in_actor, frames=frames)


def _after_boot(calls: Sequence[StackEntry]) -> Sequence[StackEntry]:
    """Drop the frames that started a worker's template, with which its main thread begins."""
    starts = (index for index, call in enumerate(calls) if call.function == "work_on_main_thread")
    return calls[next(starts, 0) :]


def _users(calls: Sequence[StackEntry]) -> list[StackEntry]:
    """Keep the frame through which the user entered the runtime, such as `get`, but no other."""
    kept, in_runtime = [], True
    for call in calls:
        if re.search(_RUNTIME, call.file) or call.file.startswith(_DEBUGGER):
            if not in_runtime:
                kept.append(call)
            in_runtime = True
        elif not (in_runtime and re.search(_PLUMBING, call.file)):
            kept.append(call)
            in_runtime = False
    return kept
