"""The two ends of `Memory.Offer`, over which hosts reach buffers on the coordinator's host."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse, OfferRequest, OfferResponse
from mesh_server.model.errors import UnreachableError
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import WRITE_ERRORS
from mesh_server.transport.tasks import Tasks

_ASK_AGAIN_SECONDS = 5.0


class _Stream:
    """One `Offer` call. Steps are written one at a time, so one that is given up is not queued."""

    def __init__(self, write: Callable[[OfferResponse], Awaitable[None]]) -> None:
        self.waiting: dict[int, asyncio.Future[OfferRequest | None]] = {}
        self.steps: asyncio.Queue[OfferResponse] = asyncio.Queue()
        self._write = write

    async def write_all(self) -> None:
        try:
            while True:
                step = await self.steps.get()
                if step.id in self.waiting:
                    await self._write(step)
        except WRITE_ERRORS:
            self.fail()

    def settle(self, step: int, answer: OfferRequest | None) -> None:
        if (waiter := self.waiting.get(step)) and not waiter.done():
            waiter.set_result(answer)

    def fail(self) -> None:
        for step in self.waiting:
            self.settle(step, None)


class Backchannel:
    """The host agent's end. `ask` has the coordinator make the call."""

    def __init__(self, ask: Callable[[], object]) -> None:
        self._ask = ask
        self._ask_after = 0.0
        self._ids = itertools.count(1)
        self._stream: _Stream | None = None
        self._connected = asyncio.Event()

    async def serve(self, answers: Any, write: Callable[[OfferResponse], Awaitable[None]]) -> None:
        """Carry steps over one call, until it ends."""
        self._stream = stream = _Stream(write)
        self._connected.set()
        writer = asyncio.create_task(stream.write_all())
        try:
            async for answer in answers:
                stream.settle(answer.id, answer)
        finally:
            writer.cancel()
            stream.fail()
            if self._stream is stream:
                self.close()

    def close(self) -> None:
        """Fail the steps under way. The next one asks for a new call."""
        if self._stream:
            self._stream.fail()
        self._stream, self._ask_after = None, 0.0
        self._connected.clear()

    async def apply(self, request: ApplyRequest) -> ApplyResponse:
        """Have the coordinator carry out a step."""
        stream, step = await self._connect(), next(self._ids)
        stream.waiting[step] = waiter = asyncio.get_running_loop().create_future()
        stream.steps.put_nowait(OfferResponse(id=step, request=request))
        try:
            answer: OfferRequest | None = await waiter
        finally:
            del stream.waiting[step]
        if answer is None:
            raise UnreachableError("the connection to the controller's host was lost")
        if answer.code:
            raise rpc.error_of(rpc.STATUS_BY_NUMBER[answer.code], answer.details)
        return answer.response

    async def _connect(self) -> _Stream:
        while self._stream is None:
            if (now := asyncio.get_running_loop().time()) >= self._ask_after:
                self._ask_after = now + _ASK_AGAIN_SECONDS
                self._ask()
            with contextlib.suppress(TimeoutError):  # A call may break before it gets here.
                async with asyncio.timeout_at(self._ask_after):
                    await self._connected.wait()
        return self._stream


async def offer(call: Any, apply: Callable[[ApplyRequest], Awaitable[ApplyResponse]]) -> None:
    """The coordinator's end: answer the steps that come on `call`, until it ends."""
    tasks, turn = Tasks(), asyncio.Lock()

    async def answer(step: OfferResponse) -> None:
        try:
            reply = OfferRequest(id=step.id, response=await apply(step.request))
        except Exception as error:
            code, details = rpc.status_of(error)
            reply = OfferRequest(id=step.id, code=code.value[0], details=details)
        async with turn:
            try:
                await call.write(reply)
            except WRITE_ERRORS:
                call.cancel()

    try:
        async for step in call:
            tasks.start(answer(step))
    except grpc.RpcError:
        pass
    finally:
        call.cancel()
        await tasks.close()
