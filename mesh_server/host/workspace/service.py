"""The gRPC servicer of `Workspace`, which forwards each call to whatever holds the files."""

from collections.abc import Awaitable, Callable
from typing import Any

from mesh_api.v1 import workspace_pb2_grpc
from mesh_server.transport.grpc import rpc

Route = Callable[[str, Any, rpc.Context], Awaitable[Any]]
"""Handles a call, given its method's name, its request and its context."""


class WorkspaceService(workspace_pb2_grpc.WorkspaceServicer):
    """Passes every call to `route`."""

    def __init__(self, route: Route) -> None:
        self._route = route

    @rpc.handler
    async def Reserve(self, request: Any, context: rpc.Context) -> Any:
        return await self._route("Reserve", request, context)

    @rpc.handler
    async def Survey(self, request: Any, context: rpc.Context) -> Any:
        return await self._route("Survey", request, context)

    @rpc.handler
    async def Update(self, request: Any, context: rpc.Context) -> Any:
        return await self._route("Update", request, context)

    @rpc.handler
    async def Publish(self, request: Any, context: rpc.Context) -> Any:
        return await self._route("Publish", request, context)

    @rpc.handler
    async def Read(self, request: Any, context: rpc.Context) -> Any:
        return await self._route("Read", request, context)
