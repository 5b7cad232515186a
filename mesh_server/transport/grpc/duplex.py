"""Two-way gRPC streams that batch whatever is queued while a write is under way."""

import asyncio
import collections
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from mesh_server.model.limits import CHUNK
from mesh_server.transport.wakeup import Wakeup

In = TypeVar("In")
Out = TypeVar("Out")
Item = TypeVar("Item", bound=Message)

WRITE_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)
"""What a write raises once its stream has ended."""


class Duplex(ABC, Generic[In, Out]):
    """One end of a stream: a subclass supplies what to write, and handles what is read."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wake_writer = Wakeup(loop.call_soon_threadsafe, self._rouse_writer)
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
        """Act on a message that was read."""

    def wake(self) -> None:
        """Say that `take` has something. Any thread may call."""
        if self.carrier:
            self.carrier.wake()
        else:
            self.idle = False
            self._wake_writer.request()

    def _rouse_writer(self) -> None:
        if self._more and not self._more.done():
            self._more.set_result(None)

    async def run(
        self, messages: AsyncIterable[In], write: Callable[[Out], Awaitable[None]]
    ) -> None:
        """Read and write until the other end finishes or the stream breaks."""
        writer = asyncio.create_task(self._write_all(write))
        try:
            async for message in messages:
                self.handle(message)
        except grpc.RpcError:
            pass
        finally:
            writer.cancel()
            await asyncio.wait([writer])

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
            except WRITE_ERRORS:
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
