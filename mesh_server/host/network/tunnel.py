"""Carries calls from a host agent to the coordinator, which has no port that it could dial.

Each call is a series of `Tunnelled` steps on a stream that the coordinator dialled. That is the
control stream, except for buffer transfers: see `bulk_tunnel.py`.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any

import grpc

from mesh_api.v1.endpoints_pb2 import CallRequest, CallResponse
from mesh_api.v1.host_pb2 import Outcome, Tunnelled
from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import ErrorHandler, Tasks

_AHEAD = 4  # Responses that may be on their way to a client that has not taken them.
_STATUS_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}
_COORDINATOR_PATHS = tuple(f"/mesh_api.v1.{name}/" for name in rpc.COORDINATOR_SERVICES)

Send = Callable[[Tunnelled], None]
Apply = Callable[[ApplyRequest], Awaitable[ApplyResponse]]


class TunnelEntrance:
    """The host agent's end of a tunnel. It sends steps with `send`, and gets them in `on_step`."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._ids = itertools.count(1)
        self._calls: dict[int, asyncio.Queue[Tunnelled]] = {}

    async def relay(
        self, method: str, requests: AsyncIterator[bytes], write: Any, context: rpc.Context
    ) -> None:
        """Relay a gRPC call without decoding it. On the wire, every call is a two-way stream."""
        with self._new_call() as (call, steps):
            self._send(Tunnelled(call=call, open=method))
            upload = asyncio.create_task(self._upload(call, requests, steps))
            try:
                while (step := await steps.get()).HasField("message"):
                    await write(step.message)
                    self._send(Tunnelled(call=call, taken=True))
            finally:
                upload.cancel()
                self._send(Tunnelled(call=call, end=Outcome()))
        if step.end.code:
            await context.abort(*_status(step.end))

    async def call(self, request: CallRequest, context: rpc.Context) -> CallResponse:
        """Relay an `Endpoints.Call`. The host agent serves the rest of that service itself."""
        response = CallResponse()

        async def only() -> AsyncIterator[bytes]:
            yield request.SerializeToString()

        async def keep(encoded: bytes) -> None:
            response.ParseFromString(encoded)

        await self.relay("/mesh_api.v1.Endpoints/Call", only(), keep, context)
        return response

    async def apply(self, request: ApplyRequest) -> ApplyResponse:
        """Relay a `Memory.Apply`. It travels as a typed step, which saves copies of its chunk."""
        with self._new_call() as (call, steps):
            self._send(Tunnelled(call=call, apply=request))
            try:
                step = await steps.get()
            except asyncio.CancelledError:
                self._send(Tunnelled(call=call, end=Outcome()))
                raise
        if not step.HasField("applied"):
            raise rpc.error_of(*_status(step.end))
        return step.applied

    def on_step(self, step: Tunnelled) -> None:
        """Take a step from the coordinator."""
        if steps := self._calls.get(step.call):
            steps.put_nowait(step)

    def close(self, reason: str) -> None:
        """End the calls under way as UNAVAILABLE, because the tunnel's stream has ended."""
        for steps in self._calls.values():
            steps.put_nowait(_end(0, grpc.StatusCode.UNAVAILABLE, reason))

    @contextlib.contextmanager
    def _new_call(self) -> Iterator[tuple[int, asyncio.Queue[Tunnelled]]]:
        call = next(self._ids)
        try:
            yield call, self._calls.setdefault(call, asyncio.Queue())
        finally:
            del self._calls[call]

    async def _upload(
        self, call: int, requests: AsyncIterator[bytes], steps: asyncio.Queue[Tunnelled]
    ) -> None:
        try:
            async for request in requests:
                self._send(Tunnelled(call=call, message=request))
            self._send(Tunnelled(call=call, half_close=True))
        except grpc.aio.BaseError:
            pass  # The client has gone, so gRPC is about to cancel `relay`.
        except Exception as error:
            steps.put_nowait(_end(call, *rpc.status_of(error)))


class CoordinatorProxy(grpc.GenericRpcHandler):
    """Serves the coordinator's services on a host agent, through the tunnel that `find` returns."""

    def __init__(self, find: Callable[[rpc.Context], TunnelEntrance]) -> None:
        self._find = find

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """Return the handler of a call, or None if the call is not for the coordinator."""
        method = handler_call_details.method

        async def serve(requests: AsyncIterator[bytes], context: rpc.Context) -> None:
            await self._serve((method, requests), context)

        is_relayed = method.startswith(_COORDINATOR_PATHS)
        return grpc.stream_stream_rpc_method_handler(serve) if is_relayed else None

    @rpc.handler
    async def _serve(self, call: tuple[str, AsyncIterator[bytes]], context: rpc.Context) -> None:
        await self._find(context).relay(*call, context.write, context)


class _RelayedCall:
    """The requests of a call that the exit makes, and the credit for its responses."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.credit = asyncio.Semaphore(_AHEAD)

    async def read(self) -> AsyncIterator[bytes]:
        while (request := await self.requests.get()) is not None:
            yield request


class TunnelExit:
    """The coordinator's end of a tunnel.

    It makes each gRPC call on `channel`, which leads to the coordinator's own server. A
    `Memory.Apply` goes straight to `apply`.
    """

    def __init__(
        self, channel: grpc.aio.Channel, apply: Apply, send: Send, on_error: ErrorHandler
    ) -> None:
        self._channel = channel
        self._apply = apply
        self._send = send
        self._tasks = Tasks(on_error)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._relayed: dict[int, _RelayedCall] = {}

    def on_step(self, step: Tunnelled) -> None:
        """Take a step from the host agent."""
        kind, number = step.WhichOneof("kind"), step.call
        if kind in ("open", "apply") and number in self._running:
            raise ProtocolError(f"the tunnelled call {number} was begun twice")
        if kind == "open":
            self._relayed[number] = opened = _RelayedCall()
            self._start(number, self._relay(number, step.open, opened))
        elif kind == "apply":
            self._start(number, self._serve_apply(number, step.apply))
        elif kind == "end" and number in self._running:
            self._running[number].cancel()
        elif call := self._relayed.get(number):
            if kind == "taken":
                call.credit.release()
            else:
                call.requests.put_nowait(step.message if kind == "message" else None)

    def close(self) -> None:
        """Cancel the calls under way."""
        for task in self._running.values():
            task.cancel()

    def _start(self, number: int, work: Coroutine[Any, Any, None]) -> None:
        def forget(_: object) -> None:
            del self._running[number]
            self._relayed.pop(number, None)

        self._running[number] = self._tasks.start(work)
        self._running[number].add_done_callback(forget)

    async def _relay(self, number: int, method: str, relayed: _RelayedCall) -> None:
        start: Any = self._channel.stream_stream(method, None, None)
        call = start(relayed.read())
        try:
            async for response in call:
                await relayed.credit.acquire()
                self._send(Tunnelled(call=number, message=response))
            self._send(Tunnelled(call=number, end=Outcome()))
        except grpc.aio.AioRpcError as error:
            self._send(_end(number, error.code(), error.details() or ""))
        finally:
            call.cancel()
            relayed.requests.put_nowait(None)  # Or gRPC's task would wait for more forever.

    async def _serve_apply(self, number: int, request: ApplyRequest) -> None:
        try:
            self._send(Tunnelled(call=number, applied=await self._apply(request)))
        except Exception as error:
            self._send(_end(number, *rpc.status_of(error)))


def _end(call: int, code: grpc.StatusCode, details: str) -> Tunnelled:
    return Tunnelled(call=call, end=Outcome(code=code.value[0], details=details))


def _status(outcome: Outcome) -> tuple[grpc.StatusCode, str]:
    return _STATUS_BY_NUMBER.get(outcome.code, grpc.StatusCode.UNKNOWN), outcome.details
