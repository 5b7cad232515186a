"""Relays gRPC calls to the coordinator over the control stream, since nothing can dial it."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from mesh_api.v1.endpoints_pb2 import CallRequest, CallResponse
from mesh_api.v1.host_pb2 import Outcome, Tunnelled
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import Tasks

_AHEAD = 4  # Responses that may be on their way to a client that has not taken them.

Send = Callable[[Tunnelled], None]


class Entrance(grpc.GenericRpcHandler):
    """The host agent's end. It serves every method of the coordinator's services, unopened."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._ids = itertools.count(1)
        self._answers: dict[int, asyncio.Queue[Tunnelled]] = {}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """Return the handler of a call, if it is for the coordinator."""
        method = handler_call_details.method

        async def serve(requests: AsyncIterator[bytes], context: rpc.Context) -> None:
            await self.relay(method, requests, context)

        return grpc.stream_stream_rpc_method_handler(serve) if is_relayed(method) else None

    async def relay(
        self, method: str, requests: AsyncIterator[bytes], context: rpc.Context
    ) -> None:
        """Serve one call of any kind: on the wire, they are all two-way streams."""
        await self._run(method, requests, context.write, context)

    async def call(self, request: CallRequest, context: rpc.Context) -> CallResponse:
        """Relay an `Endpoints.Call`, whose service is otherwise the host agent's own."""
        response = CallResponse()

        async def only() -> AsyncIterator[bytes]:
            yield request.SerializeToString()

        async def keep(encoded: bytes) -> None:
            response.ParseFromString(encoded)

        await self._run("/mesh_api.v1.Endpoints/Call", only(), keep, context)
        return response

    def on_answer(self, step: Tunnelled) -> None:
        """Take a step from the coordinator."""
        if answers := self._answers.get(step.call):
            answers.put_nowait(step)

    def close(self) -> None:
        """End the calls under way, since the coordinator will answer no more."""
        details = "the job has ended, or this host has lost its coordinator"
        end = Outcome(code=grpc.StatusCode.UNAVAILABLE.value[0], details=details)
        for answers in self._answers.values():
            answers.put_nowait(Tunnelled(end=end))

    async def _run(
        self, method: str, requests: AsyncIterator[bytes], write: Any, context: rpc.Context
    ) -> None:
        call = next(self._ids)
        answers = self._answers.setdefault(call, asyncio.Queue())
        self._send(Tunnelled(call=call, open=method))
        uploading = asyncio.create_task(self._upload(call, requests))
        try:
            while (step := await answers.get()).HasField("message"):
                await write(step.message)
                self._send(Tunnelled(call=call, taken=True))
        finally:
            uploading.cancel()
            del self._answers[call]
            self._send(Tunnelled(call=call, end=Outcome()))
        if step.end.code:
            await context.abort(rpc.STATUS_BY_NUMBER[step.end.code], step.end.details)

    async def _upload(self, call: int, requests: AsyncIterator[bytes]) -> None:
        async for request in requests:
            self._send(Tunnelled(call=call, message=request))
        self._send(Tunnelled(call=call, half_close=True))


def is_relayed(method: str) -> bool:
    """Whether a method, given by its full path, is one of the coordinator's."""
    return method.startswith(tuple(f"/mesh_api.v1.{name}/" for name in rpc.COORDINATOR_SERVICES))


class _Outgoing:
    def __init__(self) -> None:
        self.requests: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.room = asyncio.Semaphore(_AHEAD)
        self.task: asyncio.Task[None] | None = None

    async def read(self) -> AsyncIterator[bytes]:
        while (request := await self.requests.get()) is not None:
            yield request


class Exit:
    """The coordinator's end. It makes each call on `channel`, which leads to its own server."""

    def __init__(self, channel: grpc.aio.Channel, send: Send) -> None:
        self._channel = channel
        self._send = send
        self._calls: dict[int, _Outgoing] = {}
        self._tasks = Tasks()

    def on_step(self, step: Tunnelled) -> None:
        """Take a step from the host agent."""
        kind = step.WhichOneof("kind")
        if kind == "open":
            self._calls[step.call] = opened = _Outgoing()
            opened.task = self._tasks.start(self._make(step.call, step.open, opened))
        elif kind == "end":
            self._drop(step.call)
        elif call := self._calls.get(step.call):
            if kind == "taken":
                call.room.release()
            else:
                call.requests.put_nowait(step.message if kind == "message" else None)

    def close(self) -> None:
        """Cancel the calls under way."""
        for call in list(self._calls):
            self._drop(call)

    def _drop(self, number: int) -> None:
        if (call := self._calls.pop(number, None)) and call.task:
            call.task.cancel()

    async def _make(self, number: int, method: str, outgoing: _Outgoing) -> None:
        start: Any = self._channel.stream_stream(method, None, None)
        call = start(outgoing.read())
        outcome = Outcome()
        try:
            async for response in call:
                await outgoing.room.acquire()
                self._send(Tunnelled(call=number, message=response))
        except grpc.aio.AioRpcError as error:
            outcome = Outcome(code=error.code().value[0], details=error.details() or "")
        finally:
            call.cancel()
        self._send(Tunnelled(call=number, end=outcome))
