"""The sending side of a proc: routes, credit, and an end to every call."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mesh_api.v1.agent_pb2 import ProcEvent, View
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import (
    FRAME_KIND_CANCEL,
    FRAME_KIND_ITEM,
    Frame,
)
from mesh_server.agent.peers import Peer, Peers
from mesh_server.agent.pending_calls import PendingCall, PendingCalls, PortListener
from mesh_server.agent.routes import Route, Target
from mesh_server.model.failures import name_ranks, unreached
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MESSAGE_OVERHEAD
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import locks, tasks
from mesh_server.transport.bulk import segments
from mesh_server.transport.bulk.segments import Segment

_log = logging.getLogger("actormesh")

CREDIT_WARNING_SECONDS = 10.0
_VERDICT_SECONDS = 10.0  # How long a broken link waits to hear that its proc died, and why.
_STRAGGLER_SECONDS = 1.0  # Answers from a stopped mesh travel apart from the news of its end.

Payload = tuple[bytes, Segment | None]


class Sender(NamedTuple):
    """Who is sending, as far as flow control cares."""

    name: str
    proc_mesh: int = 0
    rank: int = 0
    actor_mesh: int = 0


class Router:
    """Sends frames for any thread of a proc. Methods named `on_*` run on the I/O loop."""

    def __init__(self, peers: Peers, emit: Callable[[ProcEvent], None]) -> None:
        self.host = 0
        self.calls = PendingCalls()
        self._loop = asyncio.get_running_loop()
        self._peers = peers
        self._emit = emit
        self._lock = threading.RLock()
        self._credit = threading.Condition(self._lock)
        self._is_sending = locks.ownership(self._lock)
        self._is_leasing = locks.ownership(segments.pool_lock())
        self._way_is_for: set[int] = set()
        """The only threads that may send, while a send has let go of its locks."""
        self._loop_thread = threading.get_ident()
        self._sequence = itertools.count(1)
        self._routes: dict[int, Route] = {}
        self._closed: Failure | None = None
        self._timers: set[asyncio.TimerHandle] = set()

    def is_cut_into(self) -> bool:
        """Whether the caller is a signal handler that runs in the middle of a send."""
        return self._is_sending() or self._is_leasing()

    @contextlib.contextmanager
    def making_way(self) -> Iterator[None]:
        """Let go of the locks of any such send, for a wait that needs the I/O loop.

        Other threads still wait for that send to end: a mailbox lets only so many overtake it.
        """
        is_first = self._is_sending() and not self._way_is_for
        try:
            if is_first:
                self._way_is_for = {threading.get_ident(), self._loop_thread}
            with locks.let_go([self._lock, *self._peers.locks, segments.pool_lock()]):
                yield
        finally:
            if is_first:
                self._way_is_for = set()
                self._credit.notify_all()

    def route(self, proc_mesh: int) -> Route:
        """Return the route to a proc mesh, and follow that mesh from now on."""
        with self._lock:
            route = self._routes.get(proc_mesh)
            if route is None:
                route = Route(proc_mesh)
                route.ended = self._closed
                if not self._closed:
                    self._routes[proc_mesh] = route
                    self._emit(ProcEvent(watch=proc_mesh))
            return route

    def target(
        self, proc_mesh: int, actor_mesh: int, shape: Shape, whole: Shape | None = None
    ) -> Target:
        """Return what `send` needs to reach some ranks. Keep it: it caches the plan."""
        with self._lock:
            return Target(self.route(proc_mesh), actor_mesh, shape, whole)

    def doomed(self, target: Target) -> dict[int, Failure]:
        """Return the ranks of `target` that are known never to answer, each with the reason."""
        with self._lock:
            return target.survey()

    def wait_for_credit(
        self, target: Target, sender: Sender, receiver: str, deadline: float = math.inf
    ) -> bool:
        """Block until every rank of `target` has room, or return False at `deadline`.

        Never call it on the I/O loop.
        """
        is_own_mesh = (target.route.mesh, target.actor_mesh) == (
            sender.proc_mesh,
            sender.actor_mesh,
        )
        ranks = set(target.ranks) - ({sender.rank} if is_own_mesh else set())
        warn_at = time.monotonic() + CREDIT_WARNING_SECONDS
        full = self._await_room(target, ranks, min(warn_at, deadline))
        if full and warn_at < deadline:
            _log.warning(
                "%s has waited %.0f s to send to %s of %r, whose mailbox is full",
                *(sender.name, CREDIT_WARNING_SECONDS),
                *(name_ranks(map(target.whole.ndslice.index, full)), receiver),
            )
            full = self._await_room(target, ranks, deadline)
        return not full

    def _await_room(self, target: Target, ranks: set[int], deadline: float) -> set[int]:
        """Return the ranks that are still full at `deadline`, or nothing as soon as none is."""
        with self._credit:
            while (full := ranks & target.account.full) and not self._is_over(target):
                if time.monotonic() >= deadline:
                    return full
                self._credit.wait(min(1.0, deadline - time.monotonic()))
        return set()

    def send(
        self,
        target: Target,
        head: bytes,
        payload: Payload,
        call: PendingCall | None = None,
        items: Sequence[Payload] = (),
    ) -> Failure | None:
        """Send one message to the ranks of `target`; `head` holds its kind and its endpoint.

        `items` are for one rank each. If a rank is known to be lost and there is no call to tell,
        nothing is sent and the failure is returned.
        """
        data, segment = payload
        size = segment.size if segment else 0
        route, frame = target.route, Frame()  # Setting fields is quicker than passing them.
        frame.payload = data
        if size:
            frame.segment_size = size
        with self._lock:
            while self._way_is_for and threading.get_ident() not in self._way_is_for:
                self._credit.wait()
            if target.version != route.version:
                self._plan(target)
            stopped = target.account.stopped
            if stopped or (target.doomed and (call is None or call.needs_all)):
                doomed = dict.fromkeys(target.ranks, stopped) if stopped else target.doomed
                if call:
                    self._refuse(call, doomed)
                return next(iter(doomed.values()))
            frame.sequence = sequence = next(self._sequence)
            if call:
                frame.call_id = call.id = sequence
                self.calls.pending[sequence] = call
            if items:
                self._send_items(target, sequence, items)
            self._post(target, head + frame.SerializeToString(), segment, call)
            if target.actor_mesh:  # Last, so that an interrupt cannot leave a debt for ever.
                route.sent += 1
                target.account.charge(target.live, len(data) + size + MESSAGE_OVERHEAD)
        return None

    def send_answer(self, proc: ProcId, frame: Frame, segment: Segment | None) -> None:
        """Send a frame to a port of `proc`. It is dropped if that life of the proc is over."""
        with self._lock:
            route = self.route(proc.mesh)
            if not route.hosts and not route.ended:
                _hold_back(route, functools.partial(self.send_answer, proc, frame, segment))
            elif route.proc(proc.rank) == proc:
                target = Target(route, 0, Shape.single(proc.rank))
                self._post(target, frame.SerializeToString(), segment)

    def open_port(self, listener: PortListener) -> int:
        """Return the id of a new port, whose frames go to `listener`."""
        port = next(self._sequence)
        self.calls.ports[port] = listener
        return port

    def cancel(self, call: PendingCall) -> None:
        """Abandon a call, and have its actors drop it. On the I/O loop."""
        if call.waiting:
            self.calls.abandon(call)
            if not call.id:  # It was never sent.
                return
            frame = Frame(kind=FRAME_KIND_CANCEL, call_id=call.id)
            with self._lock:
                self._post(call.target, frame.SerializeToString(), None)

    def routes(self) -> list[Route]:
        """Return the routes to the meshes that have not ended, once no send is half done."""
        with self._lock:
            return list(self._routes.values())

    def placed(self, route: Route) -> asyncio.Future[None]:
        """Return a future for when the route's backlog has gone out. On the I/O loop."""
        placed = self._loop.create_future()
        with self._lock:
            route.backlog.append(lambda: self._loop.call_soon_threadsafe(tasks.finish, placed))
            self._changed(route)
        return placed

    def retire(self, target: Target, ending: Failure) -> None:
        """Refuse further messages to an actor mesh that this proc is about to stop."""
        with self._lock:
            target.account.stopped = ending
            self._changed(target.route)

    def on_abandoned(self, target: Target, ending: Failure) -> None:
        """End the calls to a stopped actor mesh, which a frozen proc would not answer."""
        target.route.open_accounts.pop(target.actor_mesh, None)
        calls = self.calls.to_mesh(target.route.mesh)
        if late := [call for call in calls if call.target.account is target.account]:
            self._later(_STRAGGLER_SECONDS, self.calls.fail_all, late, ending)

    def on_view(self, view: View) -> None:
        """Route by a newer view, and end the calls that it leaves without hope."""
        route = self._routes.get(view.mesh)
        if route is None:
            return
        if view.HasField("ended"):
            self._end(route, view.ended)
            self._later(_STRAGGLER_SECONDS, self._dismantle, route)
            return
        with self._lock:
            losses = route.losses(view)
            for proc in losses:
                self._peers.forget(proc)
            calls = self.calls.to_mesh(route.mesh)
            route.apply(view)
            self._changed(route)
        failures = [(proc.rank, failure) for proc, failure in losses.items()]
        for call in calls:
            self.calls.fail(call, failures)

    def on_credit(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Take back credit, and wake the senders that wait for it."""
        with self._lock:
            if route := self._current_route(peer):
                route.account(frame.actor_mesh).repay(peer.id.rank, frame.credit)
                self._credit.notify_all()

    def on_ended(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Learn from a proc that one of its actors will not answer."""
        if frame.call_id:
            self.calls.answer(frame, None)
            return
        with self._lock:
            route = self._current_route(peer)
            if route is None:
                return
            route.end_actor(frame.actor_mesh, peer.id.rank, frame.failure)
            self._changed(route)
            calls = self.calls.to_mesh(route.mesh)
        for call in calls:
            if call.target.actor_mesh == frame.actor_mesh:
                self.calls.fail(call, [(peer.id.rank, frame.failure)])

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Wait for the coordinator's word on a proc whose link broke; only that means death."""
        if self._peers.existing_link(peer.id) is not peer.link:
            return
        if self._current_route(peer) is None:
            self._peers.forget(peer.id)
        else:
            self._later(_VERDICT_SECONDS, self._give_up, peer, reason)

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """End the calls that wait for a link. Their messages keep their place, as on a timeout."""
        for call in self.calls.to_mesh(proc.mesh):
            failure = unreached(call.target.route.name, proc.rank, reason)
            self.calls.fail(call, [(proc.rank, failure)])

    @property
    def settled(self) -> bool:
        """Whether no frame waits for a mesh to be placed."""
        return not any(route.backlog for route in list(self._routes.values()))

    def is_cut_off(self, call: PendingCall) -> bool:
        """Whether a rank that `call` waits for has lost its link, and so is probably dying."""
        route = call.target.route
        links = (self._peers.existing_link(route.proc(rank)) for rank in list(call.waiting))
        return any(link and link.closed for link in links)

    def close(self, failure: Failure) -> None:
        """Fail every call and port, now and later. On the I/O loop."""
        with self._lock:
            self._closed = self._closed or failure
            for route in list(self._routes.values()):
                self._end(route, failure)
        self.calls.fail_all(list(self.calls.pending.values()), failure)
        self.calls.close_ports(failure)
        while self._timers:
            self._timers.pop().cancel()

    def _later(self, seconds: float, action: Callable[..., None], *args: object) -> None:
        def run() -> None:
            self._timers.discard(timer)
            action(*args)

        timer = self._loop.call_later(seconds, run)
        self._timers.add(timer)

    def _is_over(self, target: Target) -> bool:
        return bool(target.account.stopped or target.route.ended)

    def _plan(self, target: Target) -> None:
        route = target.route
        version = route.version  # First: news may come while a signal handler waits.
        target.doomed = target.survey()
        target.live = [rank for rank in target.ranks if rank not in target.doomed]
        if target.live and target.actor_mesh:
            route.open_accounts[target.actor_mesh] = target.account
        if route.hosts:
            self._find_links(target)
        target.version = version

    def _find_links(self, target: Target) -> None:
        route = target.route
        places = {rank: route.host_of(rank) for rank in target.live}
        near = [route.proc(rank) for rank, host in places.items() if host == self.host]
        far = set(places.values()) - {self.host}
        target.links = list(map(self._peers.link_to, near))
        target.header = Frame(
            generation=route.generation,
            proc_mesh=route.mesh,
            ranks=shape_to_proto(target.shape),
            actor_mesh=target.actor_mesh,
            hosts=sorted(far),
        ).SerializeToString()
        if far:
            target.links.insert(0, self._peers.host_link())
            target.header += self._peers.source

    def _post(
        self, target: Target, body: bytes, segment: Segment | None, call: PendingCall | None = None
    ) -> None:
        """Put a frame on its links, or in the backlog. The caller holds the lock."""
        route = target.route
        if not route.hosts and not route.ended:
            _hold_back(route, functools.partial(self._post, target, body, segment, call))
            return
        if target.version != route.version:
            self._plan(target)
        if call and target.doomed:
            self._refuse(call, target.doomed)
        frame = target.header + body
        try:
            for link in target.links:
                link.send(frame, segment)
        except BaseException:  # Ranks must not fall out of step. A mailbox drops a repeat.
            for link in target.links if target.actor_mesh else ():
                link.send(frame, segment)
            raise

    def _send_items(self, target: Target, sequence: int, items: Sequence[Payload]) -> None:
        for rank, (data, segment) in zip(target.ranks, items, strict=True):
            size = segment.size if segment else 0
            if rank not in target.doomed:
                item = Frame(
                    kind=FRAME_KIND_ITEM, sequence=sequence, payload=data, segment_size=size
                )
                one = Target(target.route, target.actor_mesh, Shape.single(rank))
                self._post(one, item.SerializeToString(), segment)
                target.account.charge([rank], len(data) + size + MESSAGE_OVERHEAD)

    def _refuse(self, call: PendingCall, doomed: dict[int, Failure]) -> None:
        self._loop.call_soon_threadsafe(self.calls.fail, call, doomed.items())

    def _changed(self, route: Route) -> None:
        route.version += 1
        self._credit.notify_all()
        if route.hosts or route.ended:
            backlog, route.backlog = route.backlog, []
            for send in backlog:
                send()

    def _current_route(self, peer: Peer) -> Route | None:
        """Return the route to `peer`, unless there is none or the peer has been replaced."""
        route = self._routes.get(peer.id.mesh)
        return route if route and route.proc(peer.id.rank) == peer.id else None

    def _give_up(self, peer: Peer, reason: str) -> None:
        with self._lock:
            route = self._current_route(peer)
            if route is None or self._peers.existing_link(peer.id) is not peer.link:
                return
            failure = unreached(route.name, peer.id.rank, f"lives, but its link broke: {reason}")
            route.lose(peer.id.rank, failure)
            self._changed(route)
            calls = self.calls.to_mesh(route.mesh)
        self._peers.forget(peer.id)
        for call in calls:
            self.calls.fail(call, [(peer.id.rank, failure)])

    def _end(self, route: Route, ending: Failure) -> None:
        with self._lock:
            del self._routes[route.mesh]
            route.ended = ending
            route.open_accounts.clear()
            self._changed(route)

    def _dismantle(self, route: Route) -> None:
        if self._peers.is_receiving and self.calls.to_mesh(route.mesh):
            self._later(_STRAGGLER_SECONDS, self._dismantle, route)
            return
        for rank in range(route.size):
            self._peers.forget(route.proc(rank))
        if route.ended:
            self.calls.fail_all(self.calls.to_mesh(route.mesh), route.ended)


def _hold_back(route: Route, send: Callable[[], object]) -> None:
    """Put `send` in the backlog, unless the mesh was placed while a signal handler waited."""
    if route.hosts or route.ended:
        send()
    else:
        route.backlog.append(send)
