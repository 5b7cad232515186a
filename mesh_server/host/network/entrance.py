"""The `Entrance` service: takes a guest on another machine to a job's socket on this one."""

import asyncio
from collections.abc import Callable
from typing import Any

from mesh_api.v1 import guests_pb2_grpc
from mesh_api.v1.guests_pb2 import ConnectResponse
from mesh_server.model.errors import NotFoundError
from mesh_server.model.limits import CHUNK
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import stream_handler
from mesh_server.transport.grpc.splice import splice


class EntranceService(guests_pb2_grpc.EntranceServicer):
    """See `guests.proto`. `find` returns the socket for a call, or refuses its caller."""

    def __init__(self, find: Callable[[rpc.Context], str]) -> None:
        self._find = find

    @stream_handler
    async def Connect(self, requests: Any, context: rpc.Context) -> None:
        path = self._find(context)
        try:
            reader, writer = await asyncio.open_unix_connection(path, limit=CHUNK)
        except OSError:
            raise NotFoundError("the job has ended") from None
        await splice(
            reader, writer, requests, lambda data: context.write(ConnectResponse(data=data))
        )
