"""Two-way gRPC streams that batch whatever is queued while a write is under way."""

import asyncio
import collections
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import CHUNK
from mesh_server.transport.wakeup import Wakeup

In = TypeVar("In")
Out = TypeVar("Out")
Item = TypeVar("Item", bound=Message)

_STREAM_ENDED = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
"""What a read or a write raises once its stream has ended."""


class Duplex(ABC, Generic[In, Out]):
    """One end of a stream: a subclass supplies what to write, and handles what is read."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wakeup = Wakeup(loop.call_soon_threadsafe, self._resume_writer)
        self._more: asyncio.Future[None] | None = None
        self.carrier: Duplex[Any, Any] | None = None
        """Another stream that writes this one's messages, and so is the one to wake."""
        self.idle = True
        """False from the moment that something is queued until all of it is written."""

    @abstractmethod
    def take(self) -> Out | None:
        """Return the next message to write, if any."""

    @abstractmethod
    def handle(self, message: In) -> None:
        """Act on a message that was read. Raise `ProtocolError` if it is malformed."""

    def wake(self) -> None:
        """Tell the writer that `take` has a message. Any thread may call."""
        if self.carrier:
            self.carrier.wake()
        else:
            self.idle = False
            self._wakeup.request()

    def _resume_writer(self) -> None:
        if self._more and not self._more.done():
            self._more.set_result(None)

    async def run(
        self, messages: AsyncIterable[In], write: Callable[[Out], Awaitable[None]]
    ) -> None:
        """Read and write until the other end finishes or the stream breaks.

        Raises `ProtocolError` if the other end sent something malformed. Any other exception is a
        bug in `handle` or `take`, which the caller must pass to its owner.
        """
        try:
            async with asyncio.TaskGroup() as group:
                writer = group.create_task(self._write_all(write))
                await self._read_all(aiter(messages))
                writer.cancel()
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__

    async def _read_all(self, messages: AsyncIterator[In | None]) -> None:
        while True:
            try:
                message = await anext(messages)
            except (StopAsyncIteration, *_STREAM_ENDED):
                return
            except DecodeError:  # gRPC raises this in a server, and yields None in a client.
                message = None
            if message is None:
                raise ProtocolError("a message could not be decoded")
            self.handle(message)

    async def _write_all(self, write: Callable[[Out], Awaitable[None]]) -> None:
        while True:
            self.idle = True  # Before `take`, so that nothing queued after it goes unnoticed.
            message = self.take()
            if message is None:
                self._more = self._loop.create_future()
                await self._more
                continue
            self.idle = False
            try:
                await write(message)
            except _STREAM_ENDED:
                return  # The stream has ended, and the reader is about to see that.


async def send_headers(context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    """Begin a server's side of a stream. Call this before a `Duplex` runs on it.

    gRPC would send the headers with the first write. If that write is cancelled it sends them
    again with the status, which fails, and the client never learns that the stream has ended.
    """
    with contextlib.suppress(grpc.aio.BaseError):  # The client has gone, as the reader will see.
        await context.send_initial_metadata(())


class Outbox(Generic[Item]):
    """Messages that wait for a stream, taken about a chunk at a time."""

    def __init__(self) -> None:
        self._items: collections.deque[Item] = collections.deque()
        self.put = self._items.append

    def take(self) -> list[Item]:
        """Remove and return the oldest messages."""
        batch, size = [], 0
        while self._items and size < CHUNK:
            batch.append(self._items.popleft())
            size += batch[-1].ByteSize()
        return batch


class Pipe(Duplex[In, Out], Generic[In, Out, Item]):
    """A `Duplex` whose outgoing messages are lists of items, which `wrap` packs."""

    def __init__(self, wrap: Callable[[list[Item]], Out], handle: Callable[[In], None]) -> None:
        super().__init__(asyncio.get_running_loop())
        self._outbox: Outbox[Item] = Outbox()
        self._wrap = wrap
        self._handle = handle

    def send(self, item: Item) -> None:
        """Queue an item. Any thread may call."""
        self._outbox.put(item)
        self.wake()

    def take(self) -> Out | None:
        """Pack what is queued."""
        items = self._outbox.take()
        return self._wrap(items) if items else None

    def handle(self, message: In) -> None:
        """Pass the message on."""
        self._handle(message)
