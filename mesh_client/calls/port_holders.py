"""Ends a call whose response port was handed on, if an actor that was given the port ends.

Whoever sends the port on tells the caller where it went. The caller then watches those actors.
"""

import collections
import functools
import itertools
import threading

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_HANDED_ON, Frame, Holder
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.peers import Peer
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.routes import Target
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto, shape_to_proto
from mesh_server.transport.bulk.segments import Segment

_GRACE_SECONDS = 1.0  # A holder's last reply, or the port's next holder, may still be on its way.

_serials = itertools.count(1)
_pickled: collections.deque[tuple[int, int, ProcId, int, int]] = collections.deque(maxlen=4096)

latest = 0
"""Changes when a response port is pickled, so that a send can tell cheaply that none was."""


def note_pickled(caller: ProcId, call_id: int, rank: int) -> None:
    """Record that this thread is pickling the port of a call."""
    global latest
    serial = next(_serials)
    _pickled.append((serial, threading.get_ident(), caller, call_id, rank))
    latest = max(latest, serial)


def tell_callers(ctx: ProcContext, since: int, target: Target) -> None:
    """Report `target` as the holder of the ports that this thread has pickled after `since`."""
    view, me = target.route.view, threading.get_ident()

    def tell(caller: ProcId, call_id: int, rank: int) -> None:
        holder = Holder(
            proc_mesh=view.mesh,
            generation=(view if view.is_placed else target.route.view).generation,
            actor_mesh=target.actor_mesh,
            ranks=shape_to_proto(target.shape),
        )
        frame = Frame(kind=FRAME_KIND_HANDED_ON, call_id=call_id, rank=rank, holder=holder)
        ctx.proc.loop.call_soon(ctx.router.send_to_port, caller, frame, None)

    for serial, thread, caller, call_id, rank in reversed(_pickled.copy()):
        if serial <= since:
            break
        if thread == me:
            ctx.router.when_routed(target.route, functools.partial(tell, caller, call_id, rank))


class HolderWatches:
    """The holders that one proc watches for its own calls. Use it on the I/O loop."""

    def __init__(self, ctx: ProcContext) -> None:
        self._ctx = ctx
        self._latest: dict[tuple[PendingCall, int], _Watch] = {}
        ctx.proc.on_frame_kind(FRAME_KIND_HANDED_ON, self._on_handed_on)

    def _on_handed_on(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        router, holder = self._ctx.router, frame.holder
        if call := router.calls.pending.get(frame.call_id):
            ranks = shape_from_proto(holder.ranks)
            watch = _Watch(router.target(holder.proc_mesh, holder.actor_mesh, ranks))
            self._latest[call, frame.rank] = watch
            router.when_routed(watch.target.route, lambda: self._begin(watch, holder.generation))
            self._check_later(call, frame.rank, watch)

    def _begin(self, watch: "_Watch", generation: int) -> None:
        states = watch.target.route.view.states
        for rank in watch.waiting:
            if rank in states and states[rank].generation > generation:
                watch.failure = states[rank].failure
        self._ctx.proc.loop.call_soon(self._ctx.router.watch, watch)

    def _check_later(self, call: PendingCall, rank: int, watch: "_Watch") -> None:
        self._ctx.proc.loop.call_later(
            _GRACE_SECONDS, self._check, call, rank, watch, watch.failure
        )

    def _check(
        self, call: PendingCall, rank: int, watch: "_Watch", failure: Failure | None
    ) -> None:
        """`failure` is what the watch had seen at the last check."""
        calls, is_latest = self._ctx.router.calls, self._latest.get((call, rank)) is watch
        if is_latest and failure:
            calls.fail(call, {rank: failure})
        if is_latest and rank in call.waiting:
            self._check_later(call, rank, watch)
            return
        calls.abandon(watch)
        if is_latest:
            del self._latest[call, rank]


class _Watch(PendingCall):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.failure: Failure | None = None

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self.failure = self.failure or frame.failure
