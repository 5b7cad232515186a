"""Runs a tunnel on a connection of its own, for transfers to buffers on the controller's host.

On the control stream, their chunks would hold up commands and heartbeats, and be copied for
resending. This stream does not resume: when it breaks, the transfers under way fail.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from mesh_api.v1.host_pb2 import Tunnelled
from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse
from mesh_server.host.network.tunnel import TunnelEntrance
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.grpc.duplex import Duplex
from mesh_server.transport.tasks import ErrorHandler

_ASK_AGAIN_SECONDS = 5.0


class BulkStream(Duplex[Tunnelled, Tunnelled]):
    """One end of a `Host.Tunnel` stream. It passes the steps that it reads to `on_step`."""

    def __init__(self, on_step: Callable[[Tunnelled], None]) -> None:
        super().__init__(asyncio.get_running_loop())
        self._on_step = on_step
        self._unsent: dict[int, Tunnelled] = {}

    def send(self, step: Tunnelled) -> None:
        """Queue a step. The end of a cancelled call replaces its chunk, if that is still queued."""
        self._unsent[step.call] = step
        self.wake()

    def take(self) -> Tunnelled | None:
        return self._unsent.pop(next(iter(self._unsent))) if self._unsent else None

    def handle(self, message: Tunnelled) -> None:
        self._on_step(message)


class BulkTunnel:
    """The host agent's end. When it has no stream, it calls `ask` to have the coordinator dial."""

    def __init__(self, ask: Callable[[], object], on_error: ErrorHandler) -> None:
        self._on_error = on_error
        self._ask = ask
        self._ask_after = 0.0
        self._entrance: TunnelEntrance | None = None
        self._connected = asyncio.Event()

    async def serve(self, steps: Any, write: Any) -> None:
        """Use a stream that the coordinator dialled, until it ends."""
        stream = BulkStream(lambda step: entrance.on_step(step))
        self._entrance = entrance = TunnelEntrance(stream.send)
        self._connected.set()
        try:
            await stream.run(steps, write)
        except ProtocolError:
            raise
        except Exception as error:
            self._on_error(error)
        finally:
            entrance.close("the connection to the controller's host was lost")
            if self._entrance is entrance:
                self._entrance, self._ask_after = None, 0.0
                self._connected.clear()

    async def apply(self, request: ApplyRequest) -> ApplyResponse:
        """Have the coordinator act on a buffer of its host."""
        while self._entrance is None:
            if (now := asyncio.get_running_loop().time()) >= self._ask_after:
                self._ask_after = now + _ASK_AGAIN_SECONDS
                self._ask()
            with contextlib.suppress(TimeoutError):  # The stream may break before it gets here.
                async with asyncio.timeout_at(self._ask_after):
                    await self._connected.wait()
        return await self._entrance.apply(request)
