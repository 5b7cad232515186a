"""What proc meshes and actor meshes share: being registered, becoming ready and being stopped."""

import contextlib
import math
import os
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any, Self, TypeVar

from mesh_api.v1.common_pb2 import Failure, Patience, Piece, ProcId
from mesh_api.v1.supervision_pb2 import WaitReadyRequest
from mesh_client.calls.future import Future, Promise, mapped, when_done, with_source
from mesh_client.calls.mesh_waits import PendingStop
from mesh_client.calls.remote_exceptions import RemoteException, actor_error
from mesh_client.calls.scope import ProcContext, Scope
from mesh_server.agent.flush import flush
from mesh_server.agent.router import Payload
from mesh_server.agent.routes import Target
from mesh_server.model import failures
from mesh_server.model.errors import NotFoundError
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.limits import CLEANUP_SECONDS, FINISH_SECONDS, MAX_NAME
from mesh_server.model.mesh import Mesh
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec

T = TypeVar("T")

_FLUSH_SECONDS = 0.1

AFTER_ERROR = Patience(drain_seconds=0.5, cleanup_seconds=CLEANUP_SECONDS, finish_work=True)
"""The time limits of a stop that an exception or Ctrl-C causes: queued work is not waited for."""


class Startable:
    """A handle that is returned before it is ready. `await handle` waits, and gives it back."""

    @property
    @abstractmethod
    def initialized(self) -> Future[Any]:
        """A future that finishes when the handle is ready."""

    def get(self, timeout: float | None = None) -> Self:
        """Block until `initialized` is done, or raise as that does, and return this handle."""
        self.initialized.get(timeout)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return mapped(self.initialized, lambda _: self).__await__()


class MeshHandle(Mesh, Startable):
    """A handle to hosts, procs or actors. Two are equal if they have the same members and shape."""

    @abstractmethod
    def _key(self) -> tuple[object, ...]:
        """Return what identifies the members and their shape."""

    def __eq__(self, other: Any) -> bool:
        return self._key() == other._key() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())


def check_name(name: object) -> str:
    """Return a mesh's name, or raise if it is no short, printable string."""
    if not isinstance(name, str):
        raise TypeError(f"a mesh's name must be a string, not {name!r}")
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise ValueError(
            f"a mesh's name must be 1 to {MAX_NAME} printable characters, not {name[:300]!r}"
        )
    return name


def register(
    ctx: ProcContext,
    shared: Payload | None,
    own: Mapping[int, Payload],
    ask: Callable[[int, list[Piece]], Awaitable[T]],
) -> T:
    """Upload the pickles of a spawn to the coordinator, and block until it has registered the mesh.

    Args:
        shared: The pickle for all ranks. If it is in shared memory, only its path is sent.
        own: The `per_rank` arguments, by proc rank.
        ask: Makes the spawn's RPC, given the key of what has been uploaded and the last pieces.
            It is called again, with the bytes, if the coordinator cannot open that path.
    """
    items = [piece for rank, item in own.items() for piece in _pieces_of(item, rank)]

    def send(pieces: list[Piece]) -> T:
        async def run() -> T:
            return await ask(*await ctx.proc.coordinator.stage([*pieces, *items]))

        return ctx.run(run)

    if shared and (segment := shared[1]) and ctx.router.host == LOCAL_HOST:
        with contextlib.suppress(NotFoundError):  # This proc may be in a container.
            return send([Piece(data=shared[0]), Piece(path=segment.path, bulk=segment.size)])
    return send(_pieces_of(shared) if shared else [])


def _pieces_of(payload: Payload, rank: int | None = None) -> list[Piece]:
    first, *chunks = codec.flatten(*payload)
    bulk = sum(map(len, chunks))
    return [Piece(data=first, rank=rank), *(Piece(data=c, rank=rank, bulk=bulk) for c in chunks)]


def ready(ctx: ProcContext, mesh: int, shape: Shape, value: T) -> Future[T]:
    """Return a future that gives `value` once these ranks of a mesh have started."""
    request = WaitReadyRequest(mesh=mesh, ranks=shape_to_proto(shape))
    work = ctx.start(lambda: ctx.proc.coordinator.supervision.WaitReady(request))
    return mapped(work, lambda response: unless_failed(ctx, response, value))


def unless_failed(ctx: ProcContext, response: Any, value: T) -> T:
    """Return `value`, or raise the `failure` of a response."""
    if not response.HasField("failure"):
        return value
    failure: Failure = response.failure
    for each in failure.casualties:
        if each.error:
            place = failures.name_place(each.coordinates, each.host, each.pid)
            raised = RemoteException(each.summary, each.detail, each.error, place)
            raise actor_error(f"the bootstrap of {failure.mesh_name!r}", [(each.rank, raised)])
    raise ctx.failures.error(failure)


def patience_for(timeout: float | None) -> Patience:
    """Return the time limits of a clean stop. Without a `timeout`, giving up fails the script."""
    seconds = _default_timeout() if timeout is None else timeout
    if not 0 <= seconds < math.inf:
        raise ValueError(f"timeout must be a finite number of seconds, not {seconds!r}")
    return Patience(
        drain_seconds=seconds,
        while_progressing=True,
        cleanup_seconds=seconds,
        finish_work=True,
        must_finish=timeout is None,
    )


def _default_timeout() -> float:
    setting = os.environ.get("MESH_STOP_TIMEOUT", "").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(setting or FINISH_SECONDS)) < math.inf:
            return seconds
    raise ValueError(f"MESH_STOP_TIMEOUT must be a finite number of seconds, not {setting!r}")


async def late_sender(
    ctx: ProcContext, proc_meshes: Mapping[int, Shape | None] | None
) -> ProcId | None:
    """Give this proc's earlier messages a moment to arrive, and return its id if they have not.

    A stop goes by RPC and messages go by link, so it could otherwise overtake them.
    """
    has_arrived = await flush(ctx.router, proc_meshes, _FLUSH_SECONDS)
    return None if has_arrived else ctx.proc.id.to_proto()


def start_stop(here: Scope, stop: Callable[[], Awaitable[None]], target: Target) -> Future[None]:
    """Start to stop `target`, which may include the running actor or one of its owners."""
    work = here.ctx.start(stop)
    if here.actor is None:
        return work
    pending = PendingStop(target, here.message, lambda: promise.settle(lambda: None))
    promise: Promise[None] = with_source(work, pending)
    here.owned.stops.append(pending)
    when_done(work, lambda: here.owned.forget_stop(pending))
    return promise
