"""Keeps a proc's routes up to date, and fails the calls whose actors or procs have ended."""

import asyncio
import logging
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import ProcEvent, View
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.agent.credit import Account, Window
from mesh_server.agent.peers import Peer, Peers
from mesh_server.agent.pending_calls import PendingCall, PendingCalls
from mesh_server.agent.routes import MeshView, Route, Target
from mesh_server.model.failures import unreachable
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MIB, REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

_log = logging.getLogger("actormesh")

_VERDICT_SECONDS = 10.0  # How long a broken link waits to hear that its proc died, and why.
_LATE_REPLY_SECONDS = 1.0  # Replies from a stopped mesh travel apart from the report of its end.


class RouteTable:
    """The routes of one proc. Any thread may call `get`; all else is for the I/O loop.

    Each change is published before the pending calls are searched for those that it ends. A sender
    registers its call before it checks for a change. So one of the two always sees the other.
    """

    def __init__(
        self, peers: Peers, calls: PendingCalls, emit: Callable[[ProcEvent], None]
    ) -> None:
        self.listeners: waiting.Listeners = []
        """Notified when a route changes or credit comes back, for the senders that wait."""
        self._loop = asyncio.get_running_loop()
        self._peers = peers
        self._calls = calls
        self._emit = emit
        self._routes: dict[int, Route] = {}
        self._endings: Recent[int, Failure] = Recent(REMEMBERED_ENDINGS)
        self._ended_accounts: Recent[int, Account] = Recent(REMEMBERED_ENDINGS)
        """These two keep what has ended known while no handle to it exists."""
        self._closed: Failure | None = None
        self._timers: set[asyncio.TimerHandle] = set()

    def get(self, proc_mesh: int) -> Route:
        """Return the route to a proc mesh, and follow that mesh from now on."""
        if ending := self._closed or self._endings.get(proc_mesh):
            return Route(proc_mesh, ending)
        route = self._routes.get(proc_mesh) or self._routes.setdefault(proc_mesh, Route(proc_mesh))
        if not route.is_followed:
            self._loop.call_soon_threadsafe(self._follow, route)
        return route

    def all(self) -> list[Route]:
        """Return the routes to the meshes that have not ended."""
        return list(self._routes.values())

    def on_view(self, update: View) -> None:
        """Take in the coordinator's latest view of a mesh."""
        route = self._routes.get(update.mesh)
        if update.ended.of_guest:  # A guest's link does not end by itself.
            self._later(_LATE_REPLY_SECONDS, self._peers.forget, ProcId(update.mesh, 0))
        if route is None:
            return
        if update.HasField("ended"):
            self._end(route, update.ended)
            self._later(_LATE_REPLY_SECONDS, self._close_links, route)
        else:
            self._replace_view(route, route.view.updated(update), [s.rank for s in update.statuses])

    def on_credit(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Take credit back from an actor, and wake the senders that wait for it."""
        route = self._routes.get(peer.id.mesh)
        if account := route and route.accounts.get(frame.actor_mesh):
            account.return_credit(peer.id, frame.credit)
            waiting.notify(self.listeners)

    def on_stopping(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Fail later sends to an actor mesh that has begun to refuse this proc's messages."""
        route = self._routes.get(peer.id.mesh)
        if account := route and route.accounts.get(frame.actor_mesh):
            account.stopped = frame.failure
            waiting.notify(self.listeners)

    def on_widen(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Double a full window, whose actor can return no credit until it gets more messages."""
        route = self._routes.get(peer.id.mesh)
        account = route and route.accounts.get(frame.actor_mesh)
        if window := account and account.windows.get(peer.id):
            self.widen([window], repr(frame.endpoint))

    def widen(self, windows: list[Window], receiver: str) -> None:
        """Double those of `windows` that are full, and wake the senders that wait for them."""
        full = [window for window in windows if window.owed >= window.limit]
        for window in full:
            window.limit *= 2
        if full:
            _log.warning(
                "%s waits while its mailbox is full, so this proc may now have %d MiB there",
                *(receiver, full[0].limit // MIB),
            )
            waiting.notify(self.listeners)

    def on_ended(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Learn from a proc that one of its actors will not reply to one call, or to any."""
        if frame.call_id:
            self._calls.on_reply(frame, None)
            return
        route, rank = self._current_route(peer), peer.id.rank
        account = route and route.accounts.get(frame.actor_mesh)
        if not (route and account):
            return
        account.forget(peer.id)
        account.ended[rank] = frame.failure
        self._ended_accounts[frame.actor_mesh] = account
        if not account.windows:
            route.open_accounts.pop(frame.actor_mesh, None)
        self._publish(route)
        for call in self._calls.to_mesh(route.mesh):
            if call.target.account is account:
                self._calls.fail(call, {rank: frame.failure})

    def on_abandoned(self, target: Target, ending: Failure) -> None:
        """Fail the calls to a stopped actor mesh that a frozen proc has left without a reply."""
        target.route.open_accounts.pop(target.actor_mesh, None)
        calls = self._calls.to_mesh(target.route.mesh)
        if late := [call for call in calls if call.target.account is target.account]:
            self._later(_LATE_REPLY_SECONDS, self._calls.fail_all, late, ending)

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Wait for the coordinator's report on a proc whose link broke. Only that means death."""
        if self._peers.links.get(peer.id) is not peer.link:
            return
        if self._current_route(peer) is None:
            self._peers.forget(peer.id)
        else:
            self._later(_VERDICT_SECONDS, self._give_up, peer, reason)

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """Fail the calls that wait for a link. Their messages stay queued, as after a timeout."""
        for call in self._calls.to_mesh(proc.mesh):
            failure = unreachable(call.target.route.view.name, proc.rank, reason)
            self._calls.fail(call, {proc.rank: failure})

    def has_broken_link(self, call: PendingCall) -> bool:
        """Whether a rank that `call` waits for has lost its link, and so is probably dying."""
        view = call.target.route.view
        links = (self._peers.links.get(view.proc(rank)) for rank in list(call.waiting))
        return any(link and link.closed for link in links)

    def busy_hosts(self) -> set[int]:
        """Return the hosts of the actors that may not have finished this proc's messages."""
        hosts: set[int] = set()
        for route in self.all():
            calls = [call for call in self._calls.to_mesh(route.mesh) if call.target.actor_mesh]
            ranks = [each.unconfirmed for each in route.accounts.values()]
            if route.view.is_placed:
                busy = set().union(*ranks, *(call.waiting for call in calls))
                hosts.update(map(route.view.table.host_of, busy))
        return hosts

    def close(self, failure: Failure) -> None:
        """End every route, call and port with `failure`, now and later."""
        self._closed = failure
        for route in self.all():
            self._end(route, failure)
        self._calls.close(failure)
        while self._timers:
            self._timers.pop().cancel()

    def _follow(self, route: Route) -> None:
        if route.is_followed or route.ended:
            return
        route.is_followed = True
        if self._closed:
            self._end(route, self._closed)
        else:
            self._emit(ProcEvent(watch=route.mesh))

    def _replace_view(self, route: Route, view: MeshView, changed: list[int]) -> None:
        """Route by `view`, and fail the calls that wait for the procs which it has lost."""
        old = route.view
        losses = view.losses_since(old, changed)
        for proc in map(old.proc, losses):
            self._peers.forget(proc)
            for account in route.accounts.values():
                account.forget(proc)
        route.view = view
        self._publish(route)
        for call in self._calls.to_mesh(route.mesh) if losses else ():
            if call.view is not view:
                self._calls.fail(call, losses)

    def _publish(self, route: Route) -> None:
        route.version = object()
        route.send_backlog()
        waiting.notify(self.listeners)

    def _current_route(self, peer: Peer) -> Route | None:
        """Return the route to `peer`, unless there is none or the peer has been replaced."""
        route = self._routes.get(peer.id.mesh)
        return route if route and route.view.proc(peer.id.rank) == peer.id else None

    def _give_up(self, peer: Peer, reason: str) -> None:
        route, rank = self._current_route(peer), peer.id.rank
        if route and self._peers.links.get(peer.id) is peer.link:
            failure = unreachable(route.view.name, rank, f"lives, but its link broke: {reason}")
            self._replace_view(route, route.view.without(peer.id, failure), [rank])

    def _end(self, route: Route, ending: Failure) -> None:
        self._endings[route.mesh] = ending
        del self._routes[route.mesh]
        route.view = route.view._replace(ended=ending)
        route.open_accounts.clear()
        self._publish(route)

    def _close_links(self, route: Route) -> None:
        """Close the links to an ended mesh, and fail the calls that have still had no reply."""
        host_link = self._peers.host_link
        if host_link and host_link.is_receiving and self._calls.to_mesh(route.mesh):
            self._later(_LATE_REPLY_SECONDS, self._close_links, route)
            return
        for rank in range(route.view.table.size):
            self._peers.forget(route.view.proc(rank))
        if route.ended:
            self._calls.fail_all(self._calls.to_mesh(route.mesh), route.ended)

    def _later(self, seconds: float, action: Callable[..., None], *args: object) -> None:
        def run() -> None:
            self._timers.discard(timer)
            action(*args)

        timer = self._loop.call_later(seconds, run)
        self._timers.add(timer)
