"""A link over gRPC: the `Endpoints.Deliver` stream."""

import asyncio
import collections
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from mesh_api.v1 import endpoints_pb2_grpc
from mesh_api.v1.endpoints_pb2 import (
    Batch,
    CallRequest,
    CallResponse,
    DeliverRequest,
    DeliverResponse,
    Frame,
)
from mesh_server.model.countdown import Callback
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import CHUNK, MAX_FRAME
from mesh_server.transport.bulk.segments import Segment, SegmentWriter
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Duplex, stream_handler
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler, Tasks

Envelope = DeliverRequest | DeliverResponse
JsonCaller = Callable[[CallRequest, rpc.Context], Awaitable[CallResponse]]

_IMPOSSIBLE_SIZE = 1 << 50


class Packer:
    """Packs frames into batches, and cuts their segments into chunks."""

    def __init__(self) -> None:
        self.queue: collections.deque[tuple[bytes | None, Segment | None]] = collections.deque()
        """Frames with their segments. None, in place of a frame, sets the batch's `confirm`."""
        self._chunks: Iterator[bytes] = iter(())

    def fill(self, batch: Batch) -> bool:
        """Put what comes next into `batch`. False if there is nothing."""
        if chunk := next(self._chunks, None):
            batch.chunk = chunk
            return True
        frames, size, segment = [], 0, None
        while self.queue and size < CHUNK and segment is None:
            frame, segment = self.queue.popleft()
            if frame is None:
                batch.confirm = True
                break
            frames.append(frame)
            size += len(frame)
        if segment is not None:
            self._chunks = segment.chunks(CHUNK)
        batch.frames.extend(frames)
        return bool(frames) or batch.confirm


class IncomingSegment:
    """Collects chunks into shared memory. If memory runs out, it only counts the rest of them."""

    def __init__(self, size: int) -> None:
        self._writer: SegmentWriter | None = None
        self.remaining = size
        with contextlib.suppress(OSError):
            self._writer = SegmentWriter(size)

    def write(self, chunk: bytes) -> None:
        """Append a chunk. One that goes past the end loses the segment, too."""
        self.remaining -= len(chunk)
        try:
            if self._writer:
                self._writer.write(chunk)
        except (OSError, ValueError):
            self._writer = None

    def finish(self) -> Segment | None:
        """Return the complete segment, or None if it was lost."""
        return self._writer.finish() if self._writer else None


class Unpacker:
    """Turns batches back into frames. Raises `ProtocolError` for what no `Packer` would send."""

    def __init__(self) -> None:
        self._incoming: tuple[Frame, IncomingSegment] | None = None

    @property
    def is_in_segment(self) -> bool:
        """Whether a segment has begun to arrive, and is not complete."""
        return self._incoming is not None

    def feed(self, batch: Batch) -> Iterator[tuple[Frame, Segment | None]]:
        """Yield the frames that `batch` completes."""
        for encoded in batch.frames:
            if self._incoming or len(encoded) > MAX_FRAME:
                raise ProtocolError("a frame was too large, or came in the middle of a segment")
            try:
                frame = Frame.FromString(encoded)
            except DecodeError:
                raise ProtocolError("a frame could not be decoded") from None
            if size := frame.segment_size:
                if size > _IMPOSSIBLE_SIZE:
                    raise ProtocolError(f"no machine can have sent a segment of {size} bytes")
                self._incoming = frame, IncomingSegment(size)
            else:
                yield frame, None
        if chunk := batch.chunk:
            if self._incoming is None or len(chunk) > self._incoming[1].remaining:
                raise ProtocolError("a chunk came that belongs to no segment")
            frame, incoming = self._incoming
            incoming.write(chunk)
            if not incoming.remaining:
                self._incoming = None
                if (segment := incoming.finish()) is None:  # Only this frame's call fails.
                    frame.credit, frame.segment_size = frame.segment_size, 0
                yield frame, segment


class GrpcLink(Link, Duplex[Envelope, Any]):
    """One end of a `Deliver` stream. `envelope` is the type of message that this end writes.

    A `ProtocolError`, from here or from the receiver, only closes the link. Any other exception
    goes to `on_error` first.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        envelope: type[Envelope],
        on_error: ErrorHandler,
    ) -> None:
        Link.__init__(self)
        Duplex.__init__(self, loop)
        self._envelope = envelope
        self._on_error = on_error
        self._tasks = Tasks(on_error)
        self._packer = Packer()
        self._unpacker = Unpacker()
        self._task: asyncio.Task[Any] | None = None
        self._awaiting_confirmation: collections.deque[Callback] = collections.deque()
        self._confirmations_owed = 0
        self._has_unconfirmed_frames = False
        """Whether frames have been written since the last `confirm`."""

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        if not self.closed:
            try:
                self._packer.queue.append((frame, segment))
                self.wake()
            except BaseException:  # An interrupt must not leave the frame in the queue unnoticed.
                self.wake()
                raise

    @property
    def flushed(self) -> bool:
        """Whether the other end has handled every frame. If that is not known, it is asked.

        Having written them is not enough: gRPC drops what it has not delivered when we exit.
        """
        if self._has_unconfirmed_frames and not self._awaiting_confirmation:
            self.when_delivered(lambda: None)
        return self.closed or not (self._packer.queue or self._awaiting_confirmation)

    def when_delivered(self, then: Callback) -> None:
        """Call `then` once the other end has handled the frames sent so far, or the link ends."""
        if self.closed:
            then()
        else:
            self._awaiting_confirmation.append(then)
            self._packer.queue.append((None, None))
            self.wake()

    @property
    def is_receiving(self) -> bool:
        return self._unpacker.is_in_segment

    def take(self) -> Envelope | None:
        message = self._envelope()
        batch = message.batch
        if self._confirmations_owed:
            self._confirmations_owed -= 1
            batch.confirmed = True
        elif self._packer.fill(batch):
            self._has_unconfirmed_frames = not batch.confirm
        else:
            return None
        return message

    def handle(self, message: Envelope) -> None:
        batch = message.batch
        for frame, segment in self._unpacker.feed(batch):
            self.receiver.on_frame(frame, segment)
        if batch.confirmed and self._awaiting_confirmation:
            self._awaiting_confirmation.popleft()()
        if batch.confirm:
            self._confirmations_owed += 1
            self.wake()

    def connect(self, address: str) -> None:
        """Dial the gRPC socket at `address`."""
        if not self.closed:
            self._task = self._tasks.start(self._dial(address))

    async def _dial(self, address: str) -> None:
        async with rpc.local_channel(address) as channel:
            call = endpoints_pb2_grpc.EndpointsStub(channel).Deliver()
            await self.carry(call, call.write)

    async def carry(self, messages: Any, write: Any) -> None:
        """Run the link over a stream, and close it when that ends."""
        self._task, reason = asyncio.current_task(), "the other end closed it"
        try:
            await self.run(messages, write)
        except ProtocolError as error:
            reason = str(error)
        except Exception as error:
            reason = "this end had an internal error"
            self._on_error(error)
        finally:
            self._task = None
            self.close(reason)

    def _release(self) -> None:
        self._packer, self._unpacker = Packer(), Unpacker()  # Either may hold a segment.
        while self._awaiting_confirmation:
            self._loop.call_soon(self._awaiting_confirmation.popleft())
        if self._task:
            self._task.cancel()


class GrpcNetwork(endpoints_pb2_grpc.EndpointsServicer):
    """Accepts `Deliver` streams, and makes links that dial them.

    `accept` takes each new link, and `on_error` any bug that a link or its receiver meets. `call`
    serves `Endpoints.Call`.
    """

    def __init__(
        self, accept: Callable[[Link], None], on_error: ErrorHandler, call: JsonCaller | None = None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._accept = accept
        self._on_error = on_error
        self._call = call

    def new_link(self) -> GrpcLink:
        return GrpcLink(self._loop, DeliverRequest, self._on_error)

    @stream_handler
    async def Deliver(self, requests: Any, context: rpc.Context) -> None:
        link = GrpcLink(self._loop, DeliverResponse, self._on_error)
        try:
            self._accept(link)
        except Exception as error:
            self._on_error(error)
            raise
        await link.carry(requests, context.write)

    @rpc.handler
    async def Call(self, request: CallRequest, context: rpc.Context) -> CallResponse:
        """Pass the call on. A proc cannot, since only the coordinator knows actors by name."""
        if self._call is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "send Call to the job's coordinator")
        return await self._call(request, context)
