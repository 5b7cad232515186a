"""`Membership`: connects a proc's balancer to its pool's directory, in this proc or another."""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_ENDED, Frame
from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.scope import ProcContext
from mesh_client.pool.balancer import Balancer
from mesh_client.pool.directory import Directory, Holder
from mesh_client.pool.links import Address, Remote, RemoteDirectory, call_in
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment


class PoolInfo(NamedTuple):
    """What every handle to one pool has."""

    directory: Address
    first: ActorRef
    """The first replica that it had. Every other has its endpoints, and as many ranks."""
    founders: int
    """How many replicas it was made with."""
    by: tuple[str, ...] | None


_shared: dict[tuple[ProcContext, Address], "Membership"] = {}
_joining = threading.RLock()


class Membership:
    """A proc's place in a pool. All of that proc's handles to the pool share it.

    A pool that has never been sent anywhere ends with its last handle and request. One that has
    may be needed at any time, so it stays until the proc ends.
    """

    def __init__(self, ctx: ProcContext, name: str, founders: int) -> None:
        self.ctx = ctx
        self.balancer = Balancer(ctx, name, founders)
        self.resends = concurrent.futures.ThreadPoolExecutor(1, f"retries of {name}")
        """Sends requests again. That unpickles, and may block, so the I/O loop cannot do it."""
        port, self._listener = ctx.router.open_port(_weakly(self._on_frame)), _weakly(self._refresh)
        self.address = self._directory = Address(ctx.proc.id, port)
        self._owner: RemoteDirectory | None = None
        self._holders: dict[Address, Remote] = {}
        self._detach = weakref.finalize(self, _detach, ctx, port, self._listener)
        self._detach.atexit = False

    @classmethod
    def of_new_pool(cls, ctx: ProcContext, replicas: Sequence[ActorRef]) -> "Membership":
        """Make a pool, whose directory is in this proc."""
        own = cls(ctx, replicas[0].info.name, len(replicas))
        own._join(Directory(replicas, own.balancer.call_later))
        return own

    @classmethod
    def of(cls, ctx: ProcContext, pool: PoolInfo) -> "Membership":
        """Return this proc's place in a shared pool, and join the pool if it has none."""
        with _joining:
            if (found := _shared.get((ctx, pool.directory))) is None:
                found = cls(ctx, pool.first.info.name, pool.founders)
                found._directory = pool.directory
                found._owner = RemoteDirectory(ctx, found.address, pool.directory)
                found.share()
                found._join(cast(Directory, found._owner))
                found.balancer.start_reporting()
            return found

    def share(self) -> None:
        """Keep this for handles that other procs have, or that come back from them."""
        if self._detach.alive:
            _shared[self.ctx, self._directory] = self

    def _join(self, directory: Directory) -> None:
        with self.balancer.lock:
            self.balancer.directory = directory
            self.ctx.router.routes.listeners.append(self._listener)
            directory.join(self.balancer)
        self._refresh()

    def _end(self, ending: Failure) -> None:
        self.balancer.end(ending)
        self._detach()
        _shared.pop((self.ctx, self._directory), None)
        self.resends.shutdown(wait=False)

    def _refresh(self) -> None:
        with self.balancer.lock:
            self.balancer.refresh()
            if ending := self._owner and self._owner.ending():
                self._end(ending)
            for address in [at for at, holder in self._holders.items() if holder.ending()]:
                self.balancer.directory.leave(cast(Holder, self._holders.pop(address)))

    def _on_frame(self, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_ENDED:  # This proc is ending.
            self._end(frame.failure)
            return
        sender, method, args = call_in(frame, segment)
        with self.balancer.lock:
            if self._owner:
                if not self._owner.ending():
                    getattr(self.balancer, method)(*args)
                return
            holder = self._holders.get(sender) or Remote(self.ctx, self.address, sender)
            if not holder.ending():  # Its last calls may come after the news of its end.
                if not self._holders:
                    self.balancer.start_reporting()
                self._holders[sender] = holder
                getattr(self.balancer.directory, method)(holder, *args)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*args: object) -> None:
        if alive := reference():
            alive(*args)

    return call


def _detach(ctx: ProcContext, port: int, listener: Callable[[], None]) -> None:
    ctx.router.calls.ports.pop(port, None)
    waiting.unlisten(ctx.router.routes.listeners, listener)
