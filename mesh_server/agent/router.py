"""Where a proc's messages are sent: each is numbered, addressed and put on its links.

Sending takes no lock, and shares no unfinished state with any other send. So a signal handler or a
finalizer may send, or send and wait, in the middle of a send on its own thread.

- A send only reads the route's immutable plan. If the plan needs work that only the I/O loop may
  do, such as making a link, the message goes into the route's backlog for the loop to send.
- Each send that is under way has a slot to itself, and sequence numbers rise within a slot. That
  lets a mailbox match a rank's own arguments to their call, and drop a repeat, whatever other
  messages come in between.
"""

import asyncio
import collections
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import (
    FRAME_KIND_CANCEL,
    FRAME_KIND_ITEM,
    FRAME_KIND_PROBE,
    FRAME_KIND_WATCH,
    Frame,
    Wait,
)
from mesh_server.agent.peers import Peers
from mesh_server.agent.pending_calls import PendingCall, PendingCalls, PortListener
from mesh_server.agent.route_table import RouteTable
from mesh_server.agent.routes import MeshView, Plan, Route, Target
from mesh_server.model.failures import name_ranks, report
from mesh_server.model.ids import NO_HOST, ProcId
from mesh_server.model.limits import MESSAGE_OVERHEAD
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link

_log = logging.getLogger("actormesh")

CREDIT_WARNING_SECONDS = 10.0

PROBE_SECONDS = 1.0
"""How long a wait lasts before it is checked for a deadlock, and how often a blocked send is."""

Payload = tuple[bytes, Segment | None]
"""An encoded value, and the shared memory that holds it if it is large."""


class Sender(NamedTuple):
    """Who is sending, as far as flow control cares. Outside any actor it has only a name."""

    name: str
    rank: int = 0
    actor_mesh: int = 0


class _Item(NamedTuple):
    """One rank's own arguments, as the body of an ITEM frame."""

    body: bytes
    segment: Segment | None
    cost: int


class Router:
    """Sends the frames of one proc. Any thread may use it."""

    def __init__(self, me: ProcId, peers: Peers, emit: Callable[[ProcEvent], None]) -> None:
        self.host = 0
        """The id of the host whose procs share this one's machine. `NO_HOST` if there is none."""
        self.calls = PendingCalls()
        self.routes = RouteTable(peers, self.calls, emit)
        self._loop = asyncio.get_running_loop()
        self._me = me
        self._peers = peers
        self._sequences = itertools.count(1)
        self._free_slots = [0]
        self._new_slots = itertools.count(1)

    def target(
        self, proc_mesh: int, actor_mesh: int, shape: Shape, whole: Shape | None = None
    ) -> Target:
        """Return what `send` needs to reach some ranks. Keep it: it caches the plan."""
        return Target(self.routes.get(proc_mesh), actor_mesh, shape, whole)

    def send(
        self,
        target: Target,
        head: bytes,
        payload: Payload,
        call: PendingCall | None = None,
        items: Sequence[Payload] = (),
    ) -> Failure | None:
        """Send one message to the ranks of `target`, without blocking.

        Args:
            head: The encoded fields that give the frame's kind and endpoint.
            call: Gets each rank's reply or failure. None if no reply is wanted.
            items: The own arguments of each rank, if there are any.

        Returns:
            The failure of a rank that is known to be lost, if nothing was sent because of it.
        """
        route, plan, stopped = target.route, target.plan, target.account.stopped
        if plan.version is not route.version:
            plan = self._plan(target)
        if stopped or (plan.lost and (call is None or call.needs_all)):
            lost = dict.fromkeys(target.ranks, stopped) if stopped else plan.lost
            if call:
                self._loop.call_soon_threadsafe(self.calls.fail, call, lost)
            return next(iter(lost.values()))
        data, segment = payload
        frame = Frame()  # Setting fields is quicker than passing them.
        frame.payload, cost = data, len(data) + MESSAGE_OVERHEAD
        if segment:
            frame.segment_size = segment.size
            cost += segment.size
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = next(self._new_slots)
        if slot:
            frame.slot = slot
        if items:
            frame.has_item = True
        frame.sequence = sequence = next(self._sequences)
        try:
            if call:
                frame.call_id = call.id = sequence
                call.slot, call.view = slot, plan.view
                self.calls.pending[sequence] = call
            body = head + frame.SerializeToString()
            own = _items_by_rank(target, items, sequence, slot) if items else None
            if plan.links is None or route.backlog:
                message = body, segment, own, cost, call
                self.when_routed(
                    route, functools.partial(self._send_deferred, target, plan, *message)
                )
            else:
                self._transmit(target, plan, body, segment, own)
        except BaseException:
            self.calls.pending.pop(sequence, None)
            raise
        finally:
            self._free_slots.append(slot)
            if target.actor_mesh:
                route.sent += 1
        if target.actor_mesh:  # Last, so that an interrupt cannot leave a debt for ever.
            target.account.charge(plan.windows, cost)
            if call is None:
                target.account.unconfirmed.update(target.ranks)
            elif target.account.unconfirmed:
                target.account.unconfirmed.difference_update(target.ranks)
            if own:
                _charge_items(target, plan, own, 1)
        if call and (plan.lost or plan.version is not route.version):
            self._loop.call_soon_threadsafe(self._fail_lost_ranks, call)
        return None

    def send_to_port(self, proc: ProcId, frame: Frame, segment: Segment | None) -> None:
        """Send a frame to a port of `proc`. It is dropped if that proc has ended."""
        target = self.target(proc.mesh, 0, Shape.single(proc.rank))
        self._post(target, frame.SerializeToString(), segment, proc)

    def post(self, target: Target, frame: Frame) -> None:
        """Send a frame that needs no reply and no credit, behind this proc's earlier messages."""
        self._post(target, frame.SerializeToString(), None)

    def watch(self, call: PendingCall) -> None:
        """Give `call` the failure of each of its target's actors that ends. On the I/O loop."""
        if not call.waiting:  # It was abandoned before it began.
            return
        call.id, call.view = next(self._sequences), call.target.route.view
        self.calls.pending[call.id] = call
        if call.target.actor_mesh:  # The end of a proc is in the view.
            self.post(call.target, Frame(kind=FRAME_KIND_WATCH))
        self._fail_lost_ranks(call)

    def when_routed(self, route: Route, action: Callable[[], object]) -> None:
        """Call `action` on the I/O loop, once the mesh is placed and earlier sends have left."""
        try:
            route.backlog.append(action)
            self._loop.call_soon_threadsafe(route.send_backlog)
        except BaseException:  # An interrupt must not leave it in the backlog unnoticed.
            self._loop.call_soon_threadsafe(route.send_backlog)
            raise

    def open_port(self, listener: PortListener) -> int:
        """Return the id of a new port, whose frames go to `listener`."""
        port = next(self._sequences)
        self.calls.ports[port] = listener
        return port

    def cancel(self, call: PendingCall) -> None:
        """Stop waiting for a call, and have its actors drop it. On the I/O loop."""
        if call.waiting:
            self.calls.abandon(call)
            if call.id:  # Otherwise it was never sent.
                self.post(
                    call.target, Frame(kind=FRAME_KIND_CANCEL, call_id=call.id, slot=call.slot)
                )

    def refuse_later_messages(self, target: Target, ending: Failure) -> None:
        """Fail later sends to an actor mesh, or to all on a proc mesh, which is about to stop."""
        accounts = [target.account]
        if not target.actor_mesh:
            target.route.stopped = ending
            accounts = [each for each in target.route.accounts.values() if each not in accounts]
        for account in accounts:
            account.stopped = ending
        waiting.notify(self.routes.listeners)

    def wait_for_credit(
        self, target: Target, sender: Sender, receiver: str, timeout: float = math.inf
    ) -> bool:
        """Block until the mailboxes of `target` have room. False if `timeout` seconds pass first.

        An actor never waits for its own mailbox. Code that cannot block does not wait at all.
        """
        own_rank = sender.rank if sender.actor_mesh == target.actor_mesh else None

        def full_ranks() -> list[int]:
            plan = target.plan if target.plan.version is target.route.version else None
            windows = [] if target.account.stopped else (plan or self._plan(target)).windows
            return [w.rank for w in windows if w.owed >= w.limit and w.rank != own_rank]

        began, has_warned = time.monotonic(), False
        while waiting.can_block():
            seconds = min(PROBE_SECONDS, began + timeout - time.monotonic())
            if waiting.block_until(lambda: not full_ranks(), self.routes.listeners, seconds):
                break
            waited = time.monotonic() - began
            if waited >= timeout:
                return False
            wait = Wait(proc=self._me.to_proto(), actor_mesh=sender.actor_mesh, seconds=waited)
            self.post(target, Frame(kind=FRAME_KIND_PROBE, waits=[wait]))
            if waited >= CREDIT_WARNING_SECONDS and not has_warned and (full := full_ranks()):
                has_warned = True
                _log.warning(
                    "%s has waited %.0f s to send to %s of %r, whose mailbox is full",
                    *(sender.name, CREDIT_WARNING_SECONDS),
                    *(name_ranks(map(target.whole.ndslice.index, full)), receiver),
                )
        return True

    def _transmit(
        self,
        target: Target,
        plan: Plan,
        body: bytes,
        segment: Segment | None,
        own: dict[int, _Item] | None,
    ) -> None:
        """Put a message on the links of `plan`, behind each rank's own arguments."""
        if own:
            for window in plan.windows:
                ranks, item = Shape.single(window.rank), own[window.rank]
                header, links = self._address(plan.view, target.actor_mesh, ranks, [window.rank])
                for link in links or ():  # None means that the proc has just died.
                    link.send(header + item.body, item.segment)
        frame, links = plan.header + body, plan.links or []
        try:
            for link in links:
                link.send(frame, segment)
        except BaseException:  # After a Ctrl-C, either all ranks have the message or none has.
            for link in links if target.actor_mesh else ():
                link.send(frame, segment)
            raise

    def _send_deferred(
        self,
        target: Target,
        first: Plan,
        body: bytes,
        segment: Segment | None,
        own: dict[int, _Item] | None,
        cost: int,
        call: PendingCall | None,
    ) -> None:
        """Send a message from the backlog, on the I/O loop. `first` is the plan that it had."""
        plan = target.plan
        if plan.version is not target.route.version or plan.links is None:
            plan = self._plan(target, dial=True)
        if first.view.is_placed and first.view is not plan.view:  # It is not for replacements.
            plan = self._make_plan(target, None, first.view, target.lost_since(first.view), True)
        self._transmit(target, plan, body, segment, own)
        for charged, sign in ((plan, 1), (first, -1)) if target.actor_mesh else ():
            target.account.charge(charged.windows, sign * cost)
            if own:
                _charge_items(target, charged, own, sign)
        waiting.notify(self.routes.listeners)
        if call:
            call.view = plan.view
            self._loop.call_soon(self.calls.fail, call, plan.lost)
        elif plan.view.ended and plan.view.ended.stop_reason:
            _log.warning("a broadcast was dropped, because %s", report(plan.view.ended))

    def _post(
        self,
        target: Target,
        body: bytes,
        segment: Segment | None,
        only_to: ProcId | None = None,
        is_deferred: bool = False,
    ) -> bool:
        """Send a frame that needs no reply and no credit, in order with the messages.

        Returns False if it was deferred, and must wait on: a port can arrive ahead of the view
        that has its proc.
        """
        plan = self._plan(target, dial=is_deferred)
        known = only_to and plan.view.proc(only_to.rank)
        is_ahead = only_to and known and only_to.generation > known.generation
        if is_deferred and is_ahead and not plan.view.ended:
            return False
        if not is_deferred and (plan.links is None or target.route.backlog or is_ahead):
            later = functools.partial(self._post, target, body, segment, only_to, True)
            self.when_routed(target.route, later)
        elif only_to == known:
            for link in plan.links or ():
                link.send(plan.header + body, segment)
        return True

    def _fail_lost_ranks(self, call: PendingCall) -> None:
        if call.view:
            self.calls.fail(call, call.target.lost_since(call.view))

    def _plan(self, target: Target, *, dial: bool = False) -> Plan:
        """Make and cache the current plan. Only the I/O loop may `dial` missing links."""
        version = target.route.version  # First, so that any later change makes the plan stale.
        view = target.route.view
        target.plan = plan = self._make_plan(target, version, view, target.lost_ranks(view), dial)
        return plan

    def _make_plan(
        self, target: Target, version: object, view: MeshView, lost: dict[int, Failure], dial: bool
    ) -> Plan:
        live = [rank for rank in target.ranks if rank not in lost]
        if live and target.actor_mesh:
            target.route.open_accounts[target.actor_mesh] = target.account
        windows = [target.account.window(view.proc(rank)) for rank in live]
        header, links = self._address(view, target.actor_mesh, target.shape, live, dial)
        return Plan(version, view, lost, windows, header, links)

    def _address(
        self, view: MeshView, actor_mesh: int, shape: Shape, live: list[int], dial: bool = False
    ) -> tuple[bytes, list[Link] | None]:
        """Return the header and the links that take a frame to the `live` ranks of `shape`."""
        if not view.is_placed:
            return b"", [] if view.ended else None
        peers, hosts = self._peers, {rank: view.table.host_of(rank) for rank in live}
        here = NO_HOST if view.is_relayed else self.host
        near = [view.proc(rank) for rank, host in hosts.items() if host == here]
        far = set(hosts.values()) - {here}
        header = Frame(
            generation=view.generation,
            proc_mesh=view.mesh,
            ranks=shape_to_proto(shape),
            actor_mesh=actor_mesh,
            hosts=sorted(far),
        ).SerializeToString()
        found = [peers.dial(proc) if dial else peers.links.get(proc) for proc in near]
        if far:
            found.insert(0, peers.dial_host() if dial else peers.host_link)
            header += peers.source
        links = [link for link in found if link]
        return header, links if len(links) == len(found) else None


def _items_by_rank(
    target: Target, items: Sequence[Payload], sequence: int, slot: int
) -> dict[int, _Item]:
    own, receivers = {}, collections.Counter(segment for _, segment in items if segment)
    for rank, (data, segment) in zip(target.ranks, items, strict=True):
        size = segment.size if segment else 0
        frame = Frame(
            kind=FRAME_KIND_ITEM, sequence=sequence, slot=slot, payload=data, segment_size=size
        )
        if segment:
            frame.shares_segment = receivers[segment] > 1
        own[rank] = _Item(frame.SerializeToString(), segment, len(data) + size + MESSAGE_OVERHEAD)
    return own


def _charge_items(target: Target, plan: Plan, own: dict[int, _Item], sign: int) -> None:
    for window in plan.windows:
        target.account.charge([window], sign * own[window.rank].cost)
