"""The coordinator's services, as a proc calls them."""

import asyncio
import functools
import itertools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import grpc

from mesh_api.v1 import (
    allocation_pb2_grpc,
    guests_pb2_grpc,
    logs_pb2_grpc,
    spares_pb2_grpc,
    spawn_pb2_grpc,
    supervision_pb2_grpc,
    workspace_pb2_grpc,
)
from mesh_api.v1.common_pb2 import Piece
from mesh_api.v1.spawn_pb2 import StageRequest
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CHUNK
from mesh_server.transport.grpc import rpc

T = TypeVar("T")


class CoordinatorClient:
    """The coordinator's stubs, on the channel to the proc's host agent. For the I/O loop.

    Each stub is made on first use. Most procs use none, and all would take a tenth of a
    proc's start.
    """

    def __init__(self, me: ProcId, channel: grpc.aio.Channel) -> None:
        self._me = me
        self._channel = channel
        self.refusal = ""
        """Why `call` fails from now on, as it does once a guest is no longer in its job."""
        self._keys = itertools.count(1)
        self._turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

    @functools.cached_property
    def allocation(self) -> "allocation_pb2_grpc.AllocationAsyncStub":
        """The stub of `Allocation`."""
        return allocation_pb2_grpc.AllocationStub(self._channel)

    @functools.cached_property
    def guests(self) -> "guests_pb2_grpc.GuestsAsyncStub":
        """The stub of `Guests`."""
        return guests_pb2_grpc.GuestsStub(self._channel)

    @functools.cached_property
    def logs(self) -> "logs_pb2_grpc.LogsAsyncStub":
        """The stub of `Logs`."""
        return logs_pb2_grpc.LogsStub(self._channel)

    @functools.cached_property
    def spares(self) -> "spares_pb2_grpc.SparesAsyncStub":
        """The stub of `Spares`."""
        return spares_pb2_grpc.SparesStub(self._channel)

    @functools.cached_property
    def spawn(self) -> "spawn_pb2_grpc.SpawnAsyncStub":
        """The stub of `Spawn`."""
        return spawn_pb2_grpc.SpawnStub(self._channel)

    @functools.cached_property
    def supervision(self) -> "supervision_pb2_grpc.SupervisionAsyncStub":
        """The stub of `Supervision`."""
        return supervision_pb2_grpc.SupervisionStub(self._channel)

    @functools.cached_property
    def workspace(self) -> "workspace_pb2_grpc.WorkspaceAsyncStub":
        """The stub of `Workspace`."""
        return workspace_pb2_grpc.WorkspaceStub(self._channel)

    async def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work()`. A gRPC status comes out as the error that it stands for."""
        if self.refusal:
            raise UnreachableError(self.refusal)
        return await rpc.answer(work())

    async def in_turn(self, key: int, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work()` after the earlier work with this key: gRPC does not order its calls."""
        async with self._turns.setdefault(key, asyncio.Lock()):
            return await work()

    async def stage(self, pieces: Sequence[Piece]) -> tuple[int, list[Piece]]:
        """Upload all of `pieces` but the last chunk or so. Return the key, and what is left."""
        key, batch, size = next(self._keys), [], 0
        for piece in pieces:
            batch.append(piece)
            size += piece.ByteSize()
            if size >= CHUNK:
                await self.spawn.Stage(
                    StageRequest(proc=self._me.to_proto(), key=key, pieces=batch)
                )
                batch, size = [], 0
        return key, batch
