"""Slows the senders of a channel whose reader is slow.

After every few megabytes, a sender asks the channel's proc for room, and waits for the reply. So
neither side keeps an account, and the end of either one needs no handling of its own.
"""

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_ASK_ROOM, Frame
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.routes import Target
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_STEP, MESSAGE_OVERHEAD
from mesh_server.model.shape import Shape
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

_MOST_CHANNELS = 1024

_unasked: dict[tuple[str, ProcId, int], int] = {}
"""For each channel, the bytes that this process has sent since it last asked for room."""


class _RoomRequest(PendingCall):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.replied = waiting.Flag()

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self.replied.set()


def wait_for_room(ctx: ProcContext, proc: ProcId, port: int, size: int) -> None:
    """Block, if need be, before `size` bytes are sent to a channel."""
    key = ctx.job, proc, port
    unasked = _unasked.get(key, 0)
    if unasked >= CREDIT_STEP and waiting.can_block():
        request = _RoomRequest(ctx.router.target(proc.mesh, 0, Shape.single(proc.rank)))
        head = Frame(kind=FRAME_KIND_ASK_ROOM, port=port).SerializeToString()
        ctx.router.send(request.target, head, (b"", None), request)
        request.replied.wait()
        unasked = 0
    if len(_unasked) > _MOST_CHANNELS:
        _unasked.clear()
    _unasked[key] = unasked + size + MESSAGE_OVERHEAD
