"""Trims a thread's stack to the user's frames, for `mesh stacks` and the job's history."""

import functools
import os
import re
import signal
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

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
_LIBRARY = r"/(site|dist)-packages/|/python3[\d.t]*/|^<frozen "
_COLLECTIVES = (
    r"/torch/distributed/(distributed_c10d|_functional_collectives|rendezvous|c10d_logger)\.py$"
)
# Torch runs collectives in a backward pass, and waits for those of a GPU when it synchronizes.
_HIDDEN_WAITS = r"/torch/(autograd/|cuda/|accelerator/|futures/|distributed/|nn/parallel/)"
_MOST_FRAMES = 100


class StackEntry(NamedTuple):
    """One frame of a raw stack."""

    file: str
    line: int
    function: str


_Frame = TypeVar("_Frame", StackEntry, StackFrame)


def dump_name(pid: int) -> str:
    """Return the name of the file that a process holds open once it handles `DUMP_SIGNAL`."""
    return f"{pid}.stacks"


def user_stack(thread: int, calls: Sequence[StackEntry]) -> ThreadStack:
    """Return the user's part of a stack, outermost first. It has no frames if there is none."""
    frames = map(frame_of, user_entries(calls)[-_MOST_FRAMES:])
    in_actor = any(re.search(_ACTOR_RUNNER, call.file) for call in calls)
    return ThreadStack(thread=thread, in_actor=in_actor, frames=frames)


def user_entries(calls: Sequence[StackEntry]) -> list[StackEntry]:
    """Return a stack without the runtime's frames, but for one that the user called, like `get`."""
    kept, in_runtime = [], True
    for call in _after_boot(calls):
        if _is_runtime(call.file):
            if not in_runtime:
                kept.append(call)
            in_runtime = True
        elif not (in_runtime and _matches(_PLUMBING, call.file)):
            kept.append(call)
            in_runtime = False
    return kept


def frame_of(call: StackEntry) -> StackFrame:
    """Return the wire form of a frame."""
    file, function = printable(call.file), printable(call.function)
    return StackFrame(file=file, line=max(call.line, 0), function=function)


def own_entry(calls: Sequence[_Frame]) -> _Frame:
    """Return the innermost frame that is not a library's, or else the innermost."""
    own = (c for c in reversed(calls) if not (_matches(_LIBRARY, c.file) or _is_runtime(c.file)))
    return next(own, calls[-1])


def is_in_collective(calls: Sequence[_Frame]) -> bool:
    """Whether a stack is in a function of `torch.distributed` that waits for other ranks."""
    return any(_matches(_COLLECTIVES, call.file) for call in calls)


def may_wait(calls: Sequence[_Frame]) -> bool:
    """Whether a stack, which is not empty, may be waiting for other ranks or actors."""
    last = calls[-1].file
    return is_in_collective(calls) or _matches(_HIDDEN_WAITS, last) or _is_runtime(last)


def _is_runtime(file: str) -> bool:
    return _matches(_RUNTIME, file) or file.startswith(_DEBUGGER)


@functools.lru_cache(maxsize=4096)
def _matches(pattern: str, file: str) -> bool:
    return bool(re.search(pattern, file))


def _after_boot(calls: Sequence[StackEntry]) -> Sequence[StackEntry]:
    """Drop the frames that started a worker's template, with which its main thread begins."""
    starts = (index for index, call in enumerate(calls) if call.function == "work_on_main_thread")
    return calls[next(starts, 0) :]
