"""`Membership`: connects a proc's balancer to its pool's directory, in this proc or another."""

import concurrent.futures
import functools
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
from mesh_server.model import failures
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


_IDLE_SECONDS = 30.0
"""How long a shared pool stays unused before a proc lets go of it. Joining again is slower than a
request, and an actor may be given a new handle with every call."""

_shared: dict[tuple[ProcContext, Address], "Membership"] = {}
_dormant: dict[tuple[ProcContext, Address], list[ActorRef]] = {}
"""The replicas of the pools that were made here, and that no proc is using."""
_joining = threading.RLock()


class Membership:
    """A proc's place in a pool. All of that proc's handles to the pool share it.

    A pool that has never been sent anywhere ends with its last handle and request. One that has is
    left once it is idle. A pickled handle may still turn up at any time, so its maker then keeps
    the list of replicas, and sets the pool up again if one does.
    """

    def __init__(self, ctx: ProcContext, name: str, founders: int, port: int = 0) -> None:
        self.ctx = ctx
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        """The handles, and the requests that may be sent again."""
        self._name = name
        self._was_idle = False
        self.balancer = Balancer(ctx, name, founders)
        self.resends = concurrent.futures.ThreadPoolExecutor(1, f"retries of {name}")
        """Sends requests again. That unpickles, and may block, so the I/O loop cannot do it."""
        self._listener = _weakly(self._refresh)
        port = port or ctx.router.open_port(_weakly(self._on_frame))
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
    def of(cls, ctx: ProcContext, pool: PoolInfo, handle: object) -> "Membership":
        """Return this proc's place in a shared pool, and join the pool if it has none."""
        with _joining:
            if (found := cls._find(ctx, pool.directory, pool.first.info.name)) is None:
                found = cls(ctx, pool.first.info.name, pool.founders)
                found._directory = pool.directory
                found._owner = RemoteDirectory(ctx, found.address, pool.directory)
                found.share()
                found._join(cast(Directory, found._owner))
                found.balancer.start_reporting()
            found.users.add(handle)
            found._was_idle = False
            return found

    @classmethod
    def _find(cls, ctx: ProcContext, directory: Address, name: str) -> "Membership | None":
        """Return this proc's place in a pool, if it has one or the pool is dormant here."""
        if (replicas := _dormant.pop((ctx, directory), None)) is not None:
            own = cls(ctx, name, len(replicas), directory.port)
            own.share()
            own._join(Directory(replicas, own.balancer.call_later))
            ctx.router.calls.ports[directory.port] = _weakly(own._on_frame)
        return _shared.get((ctx, directory))

    @classmethod
    def _wake(
        cls, ctx: ProcContext, directory: Address, name: str, frame: Frame, segment: Segment | None
    ) -> None:
        """Take a frame for a dormant pool."""
        with _joining:
            if frame.kind == FRAME_KIND_ENDED:
                _dormant.pop((ctx, directory), None)
            own = cls._find(ctx, directory, name)
        if own:
            own._on_frame(frame, segment)  # noqa: SLF001 (its own class)

    def share(self) -> None:
        """Keep this for handles that other procs have, or that come back from them."""
        if self._detach.alive and (key := (self.ctx, self._directory)) not in _shared:
            _shared[key] = self
            self._check_later()

    def _check_later(self) -> None:
        loop = self.ctx.proc.loop
        loop.call_soon_threadsafe(loop.call_later, _IDLE_SECONDS, self._leave_if_idle)

    def _leave_if_idle(self) -> None:
        """Leave at the second check in a row that finds no use. On the I/O loop."""
        with _joining, self.balancer.lock:
            if not self._detach.alive:
                return
            is_idle = not (self.users or self._holders or self._has_sessions())
            is_idle = is_idle and self.balancer.is_idle()
            if not (is_idle and self._was_idle):
                self._was_idle = is_idle
                self._check_later()
                return
            self._end(failures.stopped(self._name, "this proc has left the pool"))
            if self._owner:
                self.balancer.directory.leave(self.balancer)
            else:
                _dormant[self.ctx, self.address] = self.balancer.members()
                wake = functools.partial(self._wake, self.ctx, self.address, self._name)
                self.ctx.router.calls.ports[self.address.port] = wake

    def _has_sessions(self) -> bool:
        """Whether the directory is here, and has sessions that a dormant pool would lose."""
        return not self._owner and self.balancer.directory.has_sessions_on(self.balancer.live())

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
            if method == "join" and not (new := Remote(self.ctx, self.address, sender)).ending():
                if not self._holders:
                    self.balancer.start_reporting()
                self._holders[sender] = new
            holder = self._holders.get(sender)
            if holder and not holder.ending():  # Its last calls may come after the news of its end.
                if method == "leave":
                    del self._holders[sender]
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
