"""The events of a proc mesh, as they happen."""

import weakref
from dataclasses import dataclass
from typing import Any, Self

from mesh_api.v1.supervision_pb2 import Event, EventKind, WatchRequest, WatchResponse
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.scope import ProcContext
from mesh_client.errors import MeshFailure


@dataclass(frozen=True)
class MeshEvent:
    """One change in the life of a proc mesh, or of an actor mesh on it."""

    kind: str
    """One of "created", "ready", "failed", "moved", "restarting", "draining" and "stopped".

    A rank of `mesh run` whose program has ended well is "exited".
    """
    mesh_name: str
    of_procs: bool
    """True for the proc mesh itself, and false for an actor mesh."""
    ranks: tuple[int, ...]
    """The ranks concerned. Empty when it is the whole mesh."""
    failure: MeshFailure | None
    """Set when `kind` is "failed"."""
    time: float
    """Seconds since the Unix epoch."""
    detail: str = ""
    """When `kind` is "moved", from which host to which spare."""


class Monitor:
    """An iterator, sync or async, of the `MeshEvent`s from its opening until the mesh stops."""

    def __init__(self, ctx: ProcContext, call: Any) -> None:
        self._ctx = ctx
        self._call = call
        self._unread: list[Event] = []
        self._reading: Future[list[Event] | None] | None = None
        self._finalizer = weakref.finalize(self, ctx.proc.loop.call_soon_threadsafe, call.cancel)
        self._finalizer.atexit = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> MeshEvent:
        while not self._unread:
            if not self._keep(await self._next_batch()):
                raise StopAsyncIteration
        return self._next()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MeshEvent:
        while not self._unread:
            if not self._keep(self._next_batch().get()):
                raise StopIteration
        return self._next()

    def _next_batch(self) -> Future[list[Event] | None]:
        """Return the read that is under way. A cancelled wait leaves it, so no event is lost."""
        if self._reading is None:
            work = self._ctx.start(self._call.read)
            self._reading = mapped(work, _events_of)
        return self._reading

    def _keep(self, batch: list[Event] | None) -> bool:
        if batch is not None:
            self._unread, self._reading = batch[::-1], None
        return batch is not None

    def _next(self) -> MeshEvent:
        event = self._unread.pop()
        kind = EventKind.Name(event.kind).removeprefix("EVENT_KIND_").lower()
        return MeshEvent(
            kind=kind,
            mesh_name=event.mesh_name,
            of_procs=event.mesh == event.proc_mesh,
            ranks=tuple(event.ranks),
            failure=self._ctx.failures.get(event.failure) if kind == "failed" else None,
            time=event.time,
            detail=event.detail,
        )


def _events_of(read: object) -> list[Event] | None:
    """Return the events of one read, or None for the end of the stream."""
    return list(read.events) if isinstance(read, WatchResponse) else None


def open_monitor(ctx: ProcContext, proc_mesh: int) -> Future[Monitor]:
    """Return a future that finishes once the coordinator is keeping the mesh's events for us."""

    async def watch() -> Monitor:
        call = ctx.proc.coordinator.supervision.Watch(WatchRequest(mesh=proc_mesh))
        await call.read()
        return Monitor(ctx, call)

    return ctx.start(watch)
