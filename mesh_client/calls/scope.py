"""Finds the proc, the actor and the message that the running code belongs to."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeVar, cast

from mesh_api.v1.common_pb2 import Owner
from mesh_client.calls import features
from mesh_client.calls.future import Promise, start_on
from mesh_client.calls.mesh_waits import PendingStop
from mesh_client.calls.unread import UnreadErrors
from mesh_client.errors import KnownFailures, MeshFailure
from mesh_server.agent.mailbox import Mailbox, Message, Standing
from mesh_server.agent.proc import Proc
from mesh_server.agent.router import Sender
from mesh_server.model.recent import Recent
from mesh_server.model.shape import Shape
from mesh_server.transport import loop as io

T = TypeVar("T")

FailureCallback = Callable[[MeshFailure], object]


class ProcContext:
    """The SDK's side of one proc. Any thread may use it."""

    def __init__(self, proc: Proc, *, owns_process: bool) -> None:
        self.proc = proc
        self.router = proc.router
        self.job = proc.job
        self.owns_process = owns_process
        """False for a proc that shares another's process: a simulated or a local one."""
        self.failures = KnownFailures()
        self.unread = UnreadErrors()
        self.has_stopping_actors = False
        self.has_stuck_thread = False
        self.follow_ups = 0
        """How many messages have been sent by work that a stop was waiting for."""
        self.on_actor_wait: Callable[[], object] = lambda: None
        """Called when an actor begins what may hold it up for ever: a wait, or a daemon."""

    def actors(self) -> list["RunningActor"]:
        """Return the proc's actors, those that are running their cleanup included."""
        mailboxes = list(self.proc.mailboxes.by_mesh.values())
        return [cast(RunningActor, each.consumer) for each in mailboxes if each.consumer]

    def start(self, work: Callable[[], Awaitable[T]]) -> Promise[T]:
        """Run `await work()` on the I/O loop. A gRPC status becomes the error it stands for."""
        return start_on(self.proc.loop, lambda: self.proc.coordinator.call(work))

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do as `start`, and block until there is a result."""
        return self.start(work).get_without_supervising()


class RunningActor(Protocol):
    """An actor in this process, as the SDK and its features see it. Any thread may use it."""

    ctx: ProcContext
    mesh: int
    """The id of its actor mesh."""
    name: str
    shape: Shape
    """The proc ranks that its mesh was spawned on."""
    rank: int
    """Its rank within its mesh."""
    generation: int
    mailbox: Mailbox
    thread: int
    """The `threading.get_ident` of the thread that last ran it, or zero."""
    instance: object
    """The user's object. None before the constructor and after the cleanup."""
    is_constructed: bool
    blocked_on: object
    """What its thread is blocked for, or None."""

    @property
    def title(self) -> str:
        """Names the actor in error messages."""

    @property
    def has_ended(self) -> bool:
        """Whether the actor will take no more messages."""

    def running(self) -> Mapping[Message, asyncio.Task[None] | None]:
        """Return the messages that it is working on, each with its task if the actor is async."""

    def between_messages(self, work: Callable[[], object]) -> None:
        """Run `work` on the actor's thread, ahead of its mailbox."""

    def abort(self, reason: str) -> None:
        """Fail the actor on purpose."""

    def interrupt_running_code(self) -> None:
        """Raise `asyncio.CancelledError` in the endpoint that holds its thread, for its caller."""

    def is_on_its_thread(self) -> bool:
        """Whether the running code is on the actor's thread."""

    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the actor could take no message while the running code blocks, or awaits."""


class OwnedMeshes:
    """What an owner, which is an actor or a proc, keeps about the meshes that it has spawned."""

    def __init__(self) -> None:
        self.proc_meshes: set[int] = set()
        """The proc meshes that it owns, or owns actors on."""
        self.registering = threading.RLock()
        """Held from an allocation until `add`, since a failure may arrive before the mesh's id."""
        self.stops: list[PendingStop] = []
        """The unfinished stops that it has asked for, of any mesh."""
        self._on_failure: dict[int, FailureCallback] = {}
        self._of_stopped: Recent[int, FailureCallback] = Recent(64)
        """The callbacks of stopped meshes, whose last failures may still wait to be handled."""

    def add(self, proc_mesh: int, on_failure: FailureCallback | None) -> None:
        """Record a new proc mesh, and what the owner wants done when it fails."""
        self.proc_meshes.add(proc_mesh)
        if on_failure:
            self._on_failure[proc_mesh] = on_failure

    def on_failure(self, proc_mesh: int) -> FailureCallback | None:
        """Return the callback of a proc mesh, if it has one."""
        with self.registering:
            return self._on_failure.get(proc_mesh) or self._of_stopped.get(proc_mesh)

    def forget_stop(self, stop: PendingStop) -> None:
        """Drop a stop that has finished, if that has not been done."""
        with contextlib.suppress(ValueError):
            self.stops.remove(stop)

    def forget(self, proc_mesh: int) -> None:
        """Drop what is kept about a proc mesh that has ended."""
        self.proc_meshes.discard(proc_mesh)
        if callback := self._on_failure.get(proc_mesh):
            self._of_stopped[proc_mesh] = callback
            self._on_failure.pop(proc_mesh, None)


class Scope:
    """Where code runs. `actor` is None outside any actor, and `message` outside any endpoint."""

    __slots__ = ("actor", "ctx", "message", "owned")

    def __init__(
        self,
        ctx: ProcContext,
        owned: OwnedMeshes,
        actor: RunningActor | None = None,
        message: Message | None = None,
    ) -> None:
        self.ctx = ctx
        self.owned = owned
        self.actor = actor
        self.message = message

    @property
    def owner(self) -> Owner:
        """Who owns a mesh that is spawned now."""
        actor_mesh = self.actor.mesh if self.actor else 0
        return Owner(proc=self.ctx.proc.id.to_proto(), actor_mesh=actor_mesh)

    def is_accepted_work(self) -> bool:
        """Whether a stop that is under way is waiting for the running code."""
        actor, message = self.actor, self.message
        if actor is None:  # A thread, which may be helping a message from before the stop.
            stopping = [each.mailbox for each in self.ctx.actors() if each.mailbox.refusal]
            running = [message for mailbox in stopping for message in mailbox.running.copy()]
            return any(each.is_from_before_stop and not each.is_excused for each in running)
        if message is None:
            return bool(actor.mailbox.refusal) and not actor.is_constructed
        is_accepted = message.standing == Standing.ACCEPTED and not message.is_excused
        return is_accepted and bool(actor.mailbox.refusal) and message in actor.mailbox.running

    @property
    def sender(self) -> Sender:
        """Who sends a message that is sent now."""
        proc = self.ctx.proc
        if self.actor is None:
            return Sender(f"proc {proc.id.rank} of {proc.place.mesh_name!r}")
        return Sender(self.actor.title, proc.id.rank, self.actor.mesh)


current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("actormesh", default=None)
"""The scope of code that the runtime has called. None in the script and in the user's threads."""

process_scopes: dict[str, Scope] = {}
"""For each job that this process has joined, the scope of code that has no `current` one."""

outermost: Scope | None = None
"""The scope of the proc that this process is: a worker, or the controller of its job."""


def here() -> Scope:
    """Return the scope of the running code. In a script, the first use starts the job."""
    found: Scope = current.get() or outermost or features.provided("start_job")()
    return found


def scope_in(job: str) -> Scope:
    """Return the scope from which the running code uses a handle of `job`."""
    scope = current.get()
    if scope is None or scope.ctx.job != job:
        scope = process_scopes.get(job)
    if scope is None or io.forked:
        io.refuse_forked()
        if own := current.get() or outermost:
            raise RuntimeError(
                f"this handle belongs to job {job}, and is used in job {own.ctx.job}; "
                f"job {job} has ended, or must first be joined with connect({job!r})"
            )
        raise RuntimeError(f"this handle belongs to job {job}, which has ended or was not joined")
    return scope
