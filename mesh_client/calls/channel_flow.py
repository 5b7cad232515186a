"""What a channel's senders and its receiver tell each other, beside the values.

After every few megabytes, a sender asks the channel's proc for room, and waits for the reply. So
neither side keeps an account, and the end of either one needs no handling of its own.

A sender also asks before its first value, by which the receiver knows all its senders. Values and a
`close` can take different ways, so at a close it waits for a last word from each of them.
"""

from collections.abc import Callable, Collection

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls.scope import ProcContext
from mesh_client.errors import ChannelClosedError
from mesh_server.agent.peers import Peer
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_STEP, MESSAGE_OVERHEAD
from mesh_server.model.shape import Shape
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

_MOST_CHANNELS = 16384
_FIRST_ASK_SECONDS = 2.0  # A frozen receiver holds up a small value no longer than this.


class _Outlet:
    """What one proc knows of a channel that it sends to."""

    def __init__(self) -> None:
        self.unasked = 0
        """The bytes that it has sent since it last asked for room."""
        self.has_asked = self.is_closed = False


_outlets: dict[tuple[str, ProcId, ProcId, int], _Outlet] = {}


def _outlet(ctx: ProcContext, proc: ProcId, port: int) -> _Outlet:
    key = ctx.job, ctx.proc.id, proc, port
    if key not in _outlets and len(_outlets) > _MOST_CHANNELS:
        _outlets.clear()
    return _outlets.get(key) or _outlets.setdefault(key, _Outlet())


class _Request(PendingCall):
    """Asks one proc something about a channel. `on_answer` gets the kind of its reply, or ENDED."""

    def __init__(
        self, ctx: ProcContext, proc: ProcId, head: Frame, on_answer: Callable[[int], object]
    ) -> None:
        super().__init__(ctx.router.target(proc.mesh, 0, Shape.single(proc.rank)))
        self._on_answer = on_answer
        ctx.router.send(self.target, head.SerializeToString(), (b"", None), self)

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self._on_answer(frame.kind)


def before_send(ctx: ProcContext, proc: ProcId, port: int, size: int, *, asks_first: bool) -> None:
    """Block, if need be, before `size` bytes are sent to a channel. Raise if it is closed."""
    outlet = _outlet(ctx, proc, port)
    is_full = outlet.unasked >= CREDIT_STEP
    if (is_full or (asks_first and not outlet.has_asked)) and not outlet.is_closed:
        _ask_for_room(ctx, proc, port, outlet, None if is_full else _FIRST_ASK_SECONDS)
    if outlet.is_closed:
        raise ChannelClosedError("the channel has been closed, so the value was not sent")
    outlet.unasked += size + MESSAGE_OVERHEAD


def _ask_for_room(
    ctx: ProcContext, proc: ProcId, port: int, outlet: _Outlet, timeout: float | None
) -> None:
    def on_answer(kind: int) -> None:
        outlet.is_closed |= kind == frames.FRAME_KIND_CLOSE
        answered.set()

    if waiting.can_block():
        answered = waiting.Flag()
        _Request(ctx, proc, Frame(kind=frames.FRAME_KIND_ASK_ROOM, port=port), on_answer)
        answered.wait(timeout)
        outlet.unasked, outlet.has_asked = 0, True


def note_closed(ctx: ProcContext, proc: ProcId, port: int) -> None:
    """Have this proc's later sends to a channel raise."""
    _outlet(ctx, proc, port).is_closed = True


def flush_senders(
    ctx: ProcContext, port: int, senders: Collection[ProcId], done: Callable[[], object]
) -> None:
    """Tell a channel's senders of its close, and call `done` once their values have arrived."""
    left = len(senders)

    def on_answer(kind: int) -> None:
        nonlocal left
        if not (left := left - 1):
            done()

    for sender in senders:
        _Request(ctx, sender, Frame(kind=frames.FRAME_KIND_FLUSH_CHANNEL, port=port), on_answer)
    if not senders:
        done()


def serve_flushes(ctx: ProcContext) -> None:
    """Have a proc answer `flush_senders`, by the way that its values take."""

    def on_flush(peer: Peer, frame: Frame, segment: Segment | None) -> None:
        note_closed(ctx, peer.id, frame.port)
        answer = Frame(kind=frames.FRAME_KIND_RESULT, call_id=frame.call_id, port=frame.port)
        answer.rank = ctx.proc.id.rank
        ctx.router.send_to_port(peer.id, answer, None)

    ctx.proc.on_frame_kind(frames.FRAME_KIND_FLUSH_CHANNEL, on_flush)
