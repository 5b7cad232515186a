"""A proc's samples for the job's history: timings, stacks, and where its actors spend their time.

All of it runs on the I/O loop, and only reads. No signal is sent and no tracer is set, so the
user's code cannot tell.
"""

import collections
import contextlib
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Iterable
from typing import cast

from mesh_api.v1.agent_pb2 import Construct, ProcEvent
from mesh_api.v1.history_pb2 import ActorSample, EndpointTiming, ProcReport, TakeSample, TimeSpent
from mesh_api.v1.inspection_pb2 import RunningCall, StackFrame
from mesh_client.actors import hooks
from mesh_client.calls.scope import ProcContext, RunningActor
from mesh_client.debugging.live_stacks import stack_of
from mesh_server.agent import stacks
from mesh_server.agent.mailbox import Message
from mesh_server.agent.stacks import StackEntry
from mesh_server.model.failures import printable

_LONG_CALL_SECONDS = 0.001  # Shorter calls are not worth a stack, and would feel its cost.
_TICKS_A_SAMPLE = 4  # Each wakes a thread and takes the GIL, for a few tenths of a millisecond.
_MOST_CALLS = 8
_MOST_ENDPOINTS = 256
_MOST_FRAMES = 40
_MOST_GROUPS = 64


def install() -> None:
    """Have every proc of a job that keeps a history answer `TakeSample`."""
    hooks.on_proc_start.register(_on_proc_start)
    hooks.on_endpoint_error.register(_count_error)


def _on_proc_start(ctx: ProcContext) -> None:
    if ctx.proc.place.is_recorded:
        _ProcSampler(ctx)
    else:
        ctx.proc.on_command("construct", lambda _: _stop_timing(ctx))


def _stop_timing(ctx: ProcContext) -> None:
    for actor in ctx.actors():
        actor.mailbox.timings = None


def _count_error(actor: RunningActor, message: Message, error: BaseException) -> None:
    if (timings := actor.mailbox.timings) is not None:
        timings[message.frame.endpoint].errors += 1


class _Profile:
    """Where one actor has been since the last sample, from looks at its stack at random times."""

    def __init__(self, actor: RunningActor) -> None:
        self.actor = actor
        self._spent: dict[tuple[StackEntry, bool], float] = collections.defaultdict(float)
        self._began = self._last = time.monotonic()
        self._ticks = 0
        self._thread, self._waited = actor.thread, _seconds_without_a_core(actor.thread)

    def tick(self) -> None:
        """Charge the time since the last look to the line that the actor is at.

        Time for which its thread waited for a core is left out, so that a rank does not look slow
        because other programs crowd its machine.
        """
        entries = stacks.user_entries(stack_of(self.actor))
        now, waited = time.monotonic(), _seconds_without_a_core(self._thread)
        if entries and waited is not None and self._waited is not None:
            key = stacks.own_entry(entries), stacks.may_wait(entries)
            self._spent[key] += now - self._last - (waited - self._waited)
        self._last, self._waited = now, waited
        self._ticks += 1

    def add_to(self, sample: ActorSample) -> None:
        sample.profile_seconds, sample.profile_ticks = self._last - self._began, self._ticks
        for (entry, may_wait), seconds in self._spent.items():
            frame = stacks.frame_of(entry)
            sample.profile.append(TimeSpent(frame=frame, may_wait=may_wait, seconds=seconds))


class _ProcSampler:
    """Answers one proc's `take_sample` commands, and reports each actor once more as it ends."""

    def __init__(self, ctx: ProcContext) -> None:
        self._ctx = ctx
        self._previous: dict[int, tuple[ActorSample, float]] = {}
        """For each actor mesh, the last sample and its time."""
        self._actors: dict[int, RunningActor] = {}
        """The actors that have not begun their cleanup, those that have failed included."""
        self._profiles: dict[int, _Profile] = {}
        self._random: random.Random | None = None
        ctx.proc.on_command("take_sample", self._on_take_sample)
        ctx.proc.on_command("construct", self._on_construct)
        ctx.proc.on_command("clean_up", self._on_clean_up)

    def _on_take_sample(self, request: TakeSample) -> None:
        report, now = ProcReport(), time.monotonic()
        previous, profiles, self._previous, self._profiles = self._previous, self._profiles, {}, {}
        for actor in self._ctx.actors():
            sample = _sample(actor)
            last, then = previous.get(actor.mesh, (ActorSample(), now))
            if _marks(sample) == _marks(last):
                sample.still_seconds = last.still_seconds + now - then
            if profile := profiles.get(actor.mesh):
                profile.add_to(sample)
            if _has_long_calls(sample, last) and self._ctx.owns_process:
                report.is_busy = True
                if len(actor.shape) > 1:  # Only a rank with peers can be a straggler.
                    self._profiles[actor.mesh] = _Profile(actor)
            self._previous[actor.mesh] = sample, now
            report.actors.append(sample)
        if report.is_busy:
            report.compute_threads, report.io_thread = _compute_threads(), threading.get_native_id()
        if self._profiles:
            self._plan_ticks(request.interval_seconds)
        self._ctx.proc.emit(ProcEvent(report=report))

    def _plan_ticks(self, interval: float) -> None:
        """Look once in each part of the interval, at random, so as not to keep step with a loop."""
        self._random = self._random or random.Random()
        for part in range(_TICKS_A_SAMPLE):
            delay = interval * (part + self._random.random()) / _TICKS_A_SAMPLE
            self._ctx.proc.loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        for profile in self._profiles.values():
            profile.tick()

    def _on_construct(self, command: Construct) -> None:
        if actor := self._ctx.proc.actors.get(command.mesh):
            self._actors[command.mesh] = cast(RunningActor, actor)

    def _on_clean_up(self, mesh: int) -> None:
        self._profiles.pop(mesh, None)
        if actor := self._actors.pop(mesh, None):
            report = ProcReport(actors=[_sample(actor)], is_final=True)
            self._ctx.proc.emit(ProcEvent(report=report))


def _sample(actor: RunningActor) -> ActorSample:
    sample = ActorSample(mesh=actor.mesh, rank=actor.rank, proc=actor.ctx.proc.id.to_proto())
    sample.thread, sample.queued = actor.thread, actor.mailbox.depth
    messages, now = list(itertools.islice(actor.running(), _MOST_CALLS)), time.monotonic()
    sample.running.extend(
        RunningCall(endpoint=each.frame.endpoint, seconds=now - each.started) for each in messages
    )
    sample.timings.extend(_timings(actor))
    if not actor.is_constructed or (messages and sample.running[0].seconds > _LONG_CALL_SECONDS):
        entries = stacks.user_entries(stack_of(actor))[-_MOST_FRAMES:]
        sample.frames.extend(map(stacks.frame_of, entries))
    if actor.ctx.owns_process and len(actor.shape) > 1:
        sample.collectives.update(_collectives())
    return sample


def _timings(actor: RunningActor) -> Iterable[EndpointTiming]:
    for name, timing in list((actor.mailbox.timings or {}).copy().items())[:_MOST_ENDPOINTS]:
        counts = timing.counts.copy()
        if name and (calls := sum(counts)):  # The steps of a stream have no name.
            yield EndpointTiming(
                endpoint=printable(name),
                calls=calls,
                errors=min(timing.errors, calls),
                seconds=timing.seconds,
                histogram=dict(itertools.compress(enumerate(counts), counts)),
            )


def _marks(sample: ActorSample) -> tuple[list[StackFrame], list[int], dict[str, int]]:
    """Return what changes when an actor gets on with its work."""
    return list(sample.frames), [each.calls for each in sample.timings], dict(sample.collectives)


def _has_long_calls(sample: ActorSample, last: ActorSample) -> bool:
    calls = sum(each.calls for each in sample.timings) - sum(each.calls for each in last.timings)
    seconds = sum(t.seconds for t in sample.timings) - sum(t.seconds for t in last.timings)
    seconds += sum(each.seconds for each in sample.running[:1])
    return seconds > (calls + len(sample.running[:1])) * _LONG_CALL_SECONDS


def _collectives() -> dict[str, int]:
    """Return how many collectives this process has begun in each of torch's process groups."""
    counts = {}
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    for group, name in list(getattr(world, "pg_names", {}).copy().items())[:_MOST_GROUPS]:
        # Torch has no public way to ask, and not every backend counts.
        with contextlib.suppress(AttributeError, RuntimeError):
            counts[name] = group._get_sequence_number_for_group()  # noqa: SLF001
    return counts


def _compute_threads() -> int:
    """Return the setting of `OMP_NUM_THREADS`. Asking torch would set up its pool again."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(setting), 1 << 16) if setting.isdecimal() else 0


def _seconds_without_a_core(thread: int) -> float | None:
    """Return for how long a thread has waited for a core, or None if the kernel does not say."""
    if thread == threading.main_thread().ident:
        task: int | None = os.getpid()  # After a fork, its `native_id` is still the parent's.
    else:
        task = next(
            (each.native_id for each in threading.enumerate() if each.ident == thread), None
        )
    try:
        descriptor = os.open(f"/proc/self/task/{task}/schedstat", os.O_RDONLY)
    except OSError:
        return None
    try:
        return int(os.read(descriptor, 100).split()[1]) / 1e9
    except OSError:  # The thread has ended.
        return None
    finally:
        os.close(descriptor)
