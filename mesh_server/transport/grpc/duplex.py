"""Two-way gRPC streams that batch whatever is queued while a write is under way."""

import asyncio
import collections
import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import CHUNK
from mesh_server.transport.grpc import rpc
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


class Requests:
    """The messages that a servicer reads from a stream, and the call that they belong to."""

    def __init__(self, messages: AsyncIterable[Any], context: rpc.Context) -> None:
        self._messages = messages
        self.context = context

    def __aiter__(self) -> AsyncIterator[Any]:
        return aiter(self._messages)


def stream_handler(
    method: Callable[[Any, Any, rpc.Context], Awaitable[None]],
) -> Callable[[Any, Any, rpc.Context], Any]:
    """Like `rpc.handler`, for a servicer's method that runs a `Duplex`.

    It sends the headers first. gRPC would send them with the first write and, if that is cancelled,
    again with the status. That fails, and the client never learns that the stream has ended.
    """

    @functools.wraps(method)
    async def serving(self: Any, requests: Any, context: rpc.Context) -> None:
        with contextlib.suppress(grpc.aio.BaseError):  # The reader will see that the client left.
            await context.send_initial_metadata(())
        await rpc.until_cancelled(method(self, Requests(requests, context), context))

    return rpc.handler(serving)


class Pipe(Duplex[In, Out], Generic[In, Out, Item]):
    """A `Duplex` that sends items. `wrap` packs about a chunk of them into each message."""

    def __init__(self, wrap: Callable[[list[Item]], Out], handle: Callable[[In], None]) -> None:
        super().__init__(asyncio.get_running_loop())
        self._unsent: collections.deque[Item] = collections.deque()
        self._wrap = wrap
        self._handle = handle

    def send(self, item: Item) -> None:
        """Queue an item. Any thread may call."""
        self._unsent.append(item)
        self.wake()

    def take(self) -> Out | None:
        items, size = [], 0
        while self._unsent and size < CHUNK:
            items.append(self._unsent.popleft())
            size += items[-1].ByteSize()
        return self._wrap(items) if items else None

    def handle(self, message: In) -> None:
        self._handle(message)
