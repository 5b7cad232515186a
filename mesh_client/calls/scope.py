"""Finds the proc, the actor and the message that the running code belongs to."""

import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from mesh_api.v1.common_pb2 import Owner
from mesh_client.errors import KnownFailures, MeshFailure
from mesh_server.agent.mailbox import Message
from mesh_server.agent.proc import Proc
from mesh_server.agent.router import Sender
from mesh_server.model.recent import Recent

if TYPE_CHECKING:
    from mesh_client.actors.runner import ActorRunner

T = TypeVar("T")

FailureCallback = Callable[[MeshFailure], object]


class ProcContext:
    """The SDK's side of one proc."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.router = proc.router
        self.job = proc.job
        self.failures = KnownFailures()
        self.post_mortem: Callable[[ActorRunner, Message, BaseException], None] | None = None
        """Called on an actor's thread when an endpoint has raised, before the caller is told."""

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do as `Services.start`, and wait for the result. A signal handler may call this."""
        with self.router.making_way():
            return self.proc.coordinator.start(work).result()


class OwnedMeshes:
    """What an owner keeps about the meshes that it has made."""

    def __init__(self) -> None:
        self.proc_meshes: set[int] = set()
        """The proc meshes that it owns, or owns actors on."""
        self.registering = threading.RLock()
        """Held from an allocation until `adopt`, since a failure may be quicker than the id."""
        self._on_failure: dict[int, FailureCallback] = {}
        self._late: Recent[int, FailureCallback] = Recent(64)
        """Those of stopped meshes, whose last failures may still be waiting to be handled."""

    def adopt(self, proc_mesh: int, on_failure: FailureCallback | None) -> None:
        """Keep what the owner wants done when a proc mesh fails."""
        self.proc_meshes.add(proc_mesh)
        if on_failure:
            self._on_failure[proc_mesh] = on_failure

    def on_failure(self, proc_mesh: int) -> FailureCallback | None:
        """Return the callback of a proc mesh, if it has one."""
        with self.registering:
            return self._on_failure.get(proc_mesh) or self._late.get(proc_mesh)

    def forget(self, proc_mesh: int) -> None:
        """Drop what is kept about a proc mesh that has ended."""
        self.proc_meshes.discard(proc_mesh)
        if callback := self._on_failure.get(proc_mesh):
            self._late[proc_mesh] = callback
            self._on_failure.pop(proc_mesh, None)


class Scope:
    """Code outside any actor has no `cell`, and code outside any endpoint has no `message`."""

    __slots__ = ("cell", "ctx", "message", "owned")

    def __init__(
        self,
        ctx: ProcContext,
        owned: OwnedMeshes,
        cell: "ActorRunner | None" = None,
        message: Message | None = None,
    ) -> None:
        self.ctx = ctx
        self.owned = owned
        self.cell = cell
        self.message = message

    @property
    def owner(self) -> Owner:
        """Who owns a mesh that is made now."""
        actor_mesh = self.cell.mesh if self.cell else 0
        return Owner(proc=self.ctx.proc.id.to_proto(), actor_mesh=actor_mesh)

    @property
    def sender(self) -> Sender:
        """Who sends a message that is sent now."""
        if self.cell is None:
            return Sender(f"proc {self.ctx.proc.id.rank} of {self.ctx.proc.place.mesh_name!r}")
        proc = self.ctx.proc.id
        return Sender(self.cell.title, proc.mesh, proc.rank, self.cell.mesh)


current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("actormesh", default=None)

process_scopes: dict[str, Scope] = {}
"""For each job that this process has joined, the scope of threads that the user started."""

outermost: Scope | None = None
"""The scope of the proc that this process is: a worker, or the controller of its job."""

forked = False
"""Whether this process is a child that was forked from a proc."""


def scope_in(job: str) -> Scope:
    """Return the scope from which the running code uses a handle of `job`."""
    scope = current.get()
    if scope is None or scope.ctx.job != job:
        scope = process_scopes.get(job)
    if scope is None or forked:
        refuse_forked()
        raise RuntimeError(f"this handle belongs to job {job}, which has ended or is not this one")
    return scope


def refuse_forked() -> None:
    """Raise `RuntimeError` in a process that was forked from a proc."""
    if forked:
        raise RuntimeError(
            "meshes cannot be used in a forked child: their threads and links stay with the parent"
        )


def _after_fork() -> None:
    global forked
    forked = bool(process_scopes)


os.register_at_fork(after_in_child=_after_fork)
