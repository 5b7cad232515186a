"""Ports: addresses that any proc can send values to, outside any actor's mailbox."""

import json
import weakref
from typing import Generic, NamedTuple, TypeVar

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls import channel_flow, port_holders, scope
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_server.agent.mailbox import Mailbox, Message
from mesh_server.agent.router import Payload
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MAX_JSON
from mesh_server.transport import codec
from mesh_server.transport import loop as io
from mesh_server.transport.bulk.segments import Segment

T = TypeVar("T")


def encode_json(value: object) -> Payload:
    """Encode the reply to a call that came as JSON."""
    data = json.dumps(value, allow_nan=False).encode()
    if len(data) > MAX_JSON:
        raise ValueError(f"the result takes {len(data)} bytes as JSON; the limit is {MAX_JSON}")
    return data, None


class PortAddress(NamedTuple):
    """Where the values that are sent to a port go."""

    job: str
    proc: ProcId
    port: int
    """The id of a channel or a call in that proc. What is sent to zero is dropped."""
    rank: int | None = None
    """For the port of a call, the rank whose reply it takes."""
    as_json: bool = False
    is_open_ended: bool = False
    """Whether it is a channel for any number of values, whose receiver must know its senders."""


class Port(Generic[T]):
    """Sends values to one receiver. It can itself be sent to any proc.

    Get one from `Channel.open`, or as the first argument of an endpoint that has
    `explicit_response_port=True`. The values of each sender arrive in the order sent.

    Example:
        port, receiver = Channel.open()
        workers.report_to.broadcast(port)  # Each calls port.send(...).
        first = receiver.recv().get()
    """

    def __init__(self, address: PortAddress) -> None:
        self._address = address

    def send(self, value: T, /) -> None:
        """Send a copy of `value`. `TypeError` if it cannot be pickled.

        It blocks while a channel holds 64 MiB that have not been read. A reply never blocks.

        Raises:
            ChannelClosedError: The channel has been closed.
        """
        payload = encode_json(value) if self._address.as_json else codec.encode(value)
        self._post(frames.FRAME_KIND_RESULT, payload)

    def exception(self, error: BaseException, /) -> None:
        """Have the receiver raise `error`. `TypeError` unless that is an `Exception`."""
        if not isinstance(error, Exception):
            raise TypeError(f"a port takes an Exception, not {error!r}")
        payload: Payload
        if self._address.as_json:
            payload = RemoteException.of(error).traceback.encode(), None
        else:
            payload = codec.encode(error, "the exception")
        self._post(frames.FRAME_KIND_RAISE, payload)

    def close(self) -> None:
        """Close the channel, for all its senders. Closing it again does nothing.

        The receiver still gets every value whose `send` has returned, and then its loop ends.

        Raises:
            TypeError: This is the response port of a call.
        """
        address = self._address
        if address.rank is not None:
            raise TypeError("only a channel can be closed; a response port takes one reply")
        channel_flow.note_closed(scope.scope_in(address.job).ctx, address.proc, address.port)
        self._send_frame(Frame(kind=frames.FRAME_KIND_CLOSE), None)

    def _post(self, kind: "frames.FrameKind.ValueType", payload: Payload) -> None:
        data, segment = payload
        size = segment.size if segment else 0
        job, proc, port, rank, _, is_open_ended = self._address
        if rank is None:
            ctx = scope.scope_in(job).ctx
            channel_flow.before_send(ctx, proc, port, len(data) + size, asks_first=is_open_ended)
        self._send_frame(Frame(kind=kind, payload=data, segment_size=size), segment)

    def _send_frame(self, frame: Frame, segment: Segment | None) -> None:
        job, proc, port, rank, _, _ = self._address
        router = scope.scope_in(job).ctx.router
        frame.call_id = port
        if rank is not None:
            frame.rank = rank
        if port:
            router.send_to_port(proc, frame, segment)

    def __reduce__(self) -> tuple[object, ...]:
        _, proc, port, rank, _, _ = self._address
        if port and rank is not None:
            port_holders.note_pickled(proc, port, rank)
        return Port, (self._address,)

    def __repr__(self) -> str:
        return f"Port({self._address.port} of proc {self._address.proc})"


def forward(port: Port[T], reply: Frame, segment: Segment | None) -> None:
    """Send the reply of another call to `port`, without unpickling it."""
    port._send_frame(reply, segment)  # noqa: SLF001 (this module's class)


class ResponsePort(Port[T]):
    """The port that an endpoint is given. Its caller gets an error if it is dropped unused."""

    def __init__(
        self, ctx: scope.ProcContext, message: Message, mailbox: Mailbox, is_concurrent: bool
    ) -> None:
        self._peer = peer = message.sender.peer
        super().__init__(
            PortAddress(ctx.job, peer.id, message.call_id, mailbox.rank, message.frame.json)
        )
        self._loop = ctx.proc.loop
        self._mailbox = mailbox
        self._endpoint = message.frame.endpoint
        self._answered = (
            weakref.WeakMethod(message.excuse) if is_concurrent and message.call_id else None
        )
        self._is_unused = bool(message.call_id)

    def _send_frame(self, frame: Frame, segment: Segment | None) -> None:
        """Reply on the link that the call came by, ahead of any report of the actor's end."""
        io.refuse_forked()
        self._is_unused = False
        if excuse := self._answered and self._answered():  # What it does now, nobody waits for.
            excuse()
        if self._address.port:
            frame.call_id, frame.rank = self._address.port, self._mailbox.rank
            self._peer.send(frame, segment)

    def __reduce__(self) -> tuple[object, ...]:
        self._is_unused = False
        return super().__reduce__()

    def __del__(self) -> None:
        if self._is_unused and not self._mailbox.sealed and not io.forked:
            self._is_unused = False
            error = RuntimeError(f"{self._endpoint}() dropped its response port without answering")
            self._loop.call_soon_threadsafe(self.exception, error)
