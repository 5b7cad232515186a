"""One actor's side of a store: who it is, its link to the directory, and what it remembers."""

import concurrent.futures
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mesh_client.calls.future import Future, Promise, Source, raising, when_done
from mesh_client.calls.scope import Scope, scope_in
from mesh_client.errors import ActorError, StoppedError
from mesh_client.meshes.actor_mesh import actors_of
from mesh_client.meshes.context import ActorInstance
from mesh_client.store.catalog import Caller
from mesh_client.store.slabs import mapped_slabs
from mesh_server.model.ids import NO_HOST
from mesh_server.model.recent import Recent
from mesh_server.transport import waiting

T = TypeVar("T")

_EXPECTED = (LookupError, OSError, ValueError)
"""The errors of the directory that are the caller's to handle, and are raised as themselves."""


class Session:
    """What an actor, or a proc outside any actor, keeps between its calls to one store."""

    def __init__(self, name: str, directory: Any, scope: Scope) -> None:
        self.name = name
        self.directory = directory
        self._ctx = scope.ctx
        proc, point = scope.ctx.proc, ActorInstance(scope).rank
        self.caller = Caller(
            proc=proc.id,
            actor_mesh=scope.owner.actor_mesh,
            rank=point.rank,
            ranks=point.extent.nelements,
            host=proc.place.host,
            python=sys.executable,
        )
        self.last_publish = waiting.Flag()
        """Set once its last publish has ended. They take turns."""
        self.last_publish.set()
        self.packed: tuple[object, bytes, bytes] | None = None
        """The entries of the last manifest that it published, with its digest and its bytes."""
        self.planner: Any = None
        self.reading = threading.Lock()
        """Held while a pull reads its version, since another may be filling the same tensors."""
        self._last_message: object = None

    def on_its_host(self) -> "Session":
        """Return this session, or raise if the caller cannot map its host's shared memory."""
        if self._ctx.router.host == NO_HOST:
            raise RuntimeError(
                f"a guest on another machine cannot publish to or pull from the store {self.name!r}"
                "; spawn an actor on one of the job's hosts to do that"
            )
        return self

    def epoch(self) -> int:
        """Return the latest generation among the caller's mesh, as of the request that it serves.

        A rank that was not replaced may still be running a call from before a peer died, and what
        that call publishes must not combine with the replacement's part. A call that has published
        before is taken for a loop, which goes on with the mesh as it now is.
        """
        scope, proc = scope_in(self._ctx.job), self._ctx.proc.id
        if self.caller.ranks == 1:
            return proc.generation
        message, routes = scope.message, self._ctx.router.routes
        call = message and (id(message.sender), message.frame.sequence)
        is_first, self._last_message = call != self._last_message, call
        sent_in = max(message.frame.generation if message else 0, proc.generation)
        route = routes.get(proc.mesh)
        waiting.block_until(
            lambda: route.ended or (route.view.is_placed and route.view.generation >= sent_in),
            routes.listeners,
        )
        replaced = route.view.states
        ranks = scope.actor.shape.ndslice if scope.actor and replaced else replaced
        now = max((replaced[rank].generation for rank in ranks if rank in replaced), default=0)
        return min(now, sent_in) if message and is_first else now

    def is_starting(self) -> bool:
        """Whether the running code is an actor's constructor."""
        actor = scope_in(self._ctx.job).actor
        return bool(actor and not actor.is_constructed)

    def in_background(
        self, work: Callable[[], T], source: Source | None = None, *, daemon: bool = True
    ) -> Future[T]:
        """Run `work` on a thread, as part of the running message."""
        promise: Promise[T] = Promise(source)

        def run() -> None:
            try:
                result = work()
            except (StoppedError, concurrent.futures.CancelledError) as error:
                promise.settle(raising(error))
            except Exception as error:
                if not promise.done():
                    promise.settle(self._ctx.unread.watch(raising(error), is_lost_work=False))
            else:
                promise.settle(lambda: result)
            mapped_slabs.forget_freed()

        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(run,), name="mesh-store", daemon=daemon).start()
        return promise


class Lease:
    """A pull's or a pin's hold on a version. It is the `Source` of the future that waits for it."""

    takes_results_early = False

    def __init__(self, session: Session, what: str) -> None:
        self.key = os.urandom(16)
        self.is_cancelled = False
        self.writing = threading.RLock()
        """Held while a pull writes, so that nothing is written once `cancel` has returned."""
        self._session = session
        self._what = what

    def release(self) -> None:
        """Let the version go."""
        release(self._session.directory, self.key)

    def timeout_message(self, timeout: float | None) -> str:
        """Say what has not happened."""
        return (
            f"the store {self._session.name!r} did not give {self._what} within {timeout} s; "
            "a version appears once every rank of its mesh, as that was spawned, has published it"
        )

    def before_wait(self, *, blocking: bool) -> None:
        """Do nothing: any mesh may yet publish the version."""

    def on_wait_given_up(self) -> None:
        """Do nothing: the work goes on."""

    def cancel(self) -> None:
        """End the wait, or wait for the end of the copy."""
        with self.writing:
            self.is_cancelled = True
        self.release()


def release(directory: Any, lease: bytes) -> None:
    """End a lease, unless the store or its job has ended. A stop would warn of a broadcast."""
    with contextlib.suppress(RuntimeError):
        directory.release.call_one(lease)


def unreachable(session: Session, error: OSError) -> OSError:
    """Return the error for a proc that cannot open its keeper's slabs."""
    return OSError(
        f"this proc cannot open the memory of the store {session.name!r}: {error}. "
        "It must have the same user and process namespace as its host agent"
    )


def answer(call: Future[T]) -> T:
    """Wait for a call to the directory, and return its result."""
    try:
        return call.get()
    except ActorError as error:
        if isinstance(error.exception, _EXPECTED):
            raise error.exception from None
        raise


def relayed(
    call: Future[Any], source: Source | None, finish: Callable[[Any], T] = lambda result: result
) -> Future[T]:
    """Return a future of `finish(answer(call))`."""
    promise: Promise[T] = Promise(source)

    def on_done() -> None:
        if promise.done():
            call.exception()  # It was cancelled, so its error is no news.
        promise.settle(lambda: finish(answer(call)))

    when_done(call, on_done)
    return promise


_sessions: Recent[tuple[object, ...], Session] = Recent(64)


def session_of(name: str, directory: Any) -> Session:
    """Return the running code's session with a store. All its handles share one."""
    info = actors_of(directory).info
    scope = scope_in(info.job)
    key = info.job, info.mesh, scope.ctx.proc.id, scope.owner.actor_mesh
    if (session := _sessions.get(key)) is None:
        session = _sessions[key] = Session(name, directory, scope)
    return session
