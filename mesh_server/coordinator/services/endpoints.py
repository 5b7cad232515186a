"""`Endpoints.Call`: calls with JSON arguments, sent on behalf of clients that have no pickle."""

import asyncio
import json
from typing import Any, NoReturn

from google.protobuf import json_format

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import CallRequest, CallResponse, Frame, Reply
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.proc import Proc
from mesh_server.agent.router import Sender
from mesh_server.agent.routes import Target
from mesh_server.agent.server import ProcServer
from mesh_server.coordinator.state.ownership import Ownership
from mesh_server.coordinator.state.records import ActorMeshRecord, named
from mesh_server.model import failures
from mesh_server.model.ids import GATEWAY
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MAX_JSON
from mesh_server.transport.bulk.segments import Segment


class Gateway:
    """A proc without actors, which joins the job at the first call."""

    def __init__(self, job_dir: JobDirectory, ownership: Ownership) -> None:
        self._job_dir = job_dir
        self._ownership = ownership
        self._server: ProcServer | None = None
        self._joined = asyncio.Event()

    async def call(self, request: CallRequest) -> CallResponse:
        """Run an endpoint on the selected ranks, and wait for all of them."""
        mesh, payload = self._find(request.actor), _arguments(request)
        try:
            shape = mesh.shape.select(**request.coordinates)
        except (TypeError, IndexError) as error:
            raise ValueError(str(error)) from None
        router = (await self._proc()).router
        call = _JsonCall(router.target(mesh.procs.id, mesh.id, shape, mesh.shape))
        if call.target.account.maybe_full:
            await asyncio.to_thread(
                router.wait_for_credit, call.target, Sender("a gRPC client"), mesh.name
            )
        head = Frame(kind=frames.FRAME_KIND_CALL, endpoint=request.endpoint, json=True)
        router.send(call.target, head.SerializeToString(), (payload, None), call)
        try:
            await call.finished.wait()
        finally:
            router.cancel(call)
        ranks = call.target.ranks
        return CallResponse(replies=[_reply(mesh, rank, call.replies[rank]) for rank in ranks])

    def _find(self, name: str) -> ActorMeshRecord:
        meshes = (
            each for each in self._ownership.meshes.values() if isinstance(each, ActorMeshRecord)
        )
        found = named(meshes, name, "actor mesh")
        if len(found) > 1:
            ids = [mesh.id for mesh in found]
            raise ValueError(f"several actor meshes are named {name!r}; give one of the ids {ids}")
        return found[0]

    async def _proc(self) -> Proc:
        if self._server is None:
            self._server = ProcServer(self._job_dir, GATEWAY, _NoActors(self._joined))
            await asyncio.shield(self._server.start())
        await self._joined.wait()
        return self._server.proc


class _NoActors:
    """The runner of a proc that only sends."""

    def __init__(self, joined: asyncio.Event) -> None:
        self._joined = joined

    def start(self, *_: object) -> None:
        self._joined.set()

    def construct(self, *_: object) -> NoReturn:
        raise ValueError("the gateway runs no actors")

    def _ignore(self, *_: object) -> None:
        pass

    supervise = exit = abort = _ignore


class _JsonCall(PendingCall):
    needs_all = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.replies: dict[int, Frame] = {}
        self.finished = asyncio.Event()

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self.replies[rank] = frame
        if not self.waiting:
            self.finished.set()


def _arguments(request: CallRequest) -> bytes:
    plain = [json_format.MessageToDict(request.args), json_format.MessageToDict(request.kwargs)]
    payload = json.dumps(_with_ints(plain)).encode()
    if len(payload) > MAX_JSON:
        raise ValueError(f"the arguments take {len(payload)} bytes; the limit is {MAX_JSON}")
    return payload


def _with_ints(value: Any) -> Any:
    """Turn whole numbers back into ints, since protobuf's `Value` has only doubles."""
    if isinstance(value, dict):
        return {key: _with_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_ints, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _reply(mesh: ActorMeshRecord, rank: int, frame: Frame) -> Reply:
    reply = Reply(rank=mesh.shape.ndslice.index(rank))
    if frame.kind == frames.FRAME_KIND_ENDED:
        reply.error = failures.report(frame.failure)
    elif frame.kind == frames.FRAME_KIND_RESULT:
        try:
            json_format.Parse(frame.payload, reply.value)
        except (json_format.ParseError, OverflowError) as error:
            reply.error = f"the result does not fit a protobuf Value: {error}"
    else:
        reply.error = frame.payload.decode()
    return reply
