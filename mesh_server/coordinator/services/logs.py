"""The `Logs` service: streams the output of procs, and sets their logging options."""

import collections
import contextlib
import math
from collections.abc import AsyncIterator, Iterable

from mesh_api.v1 import logs_pb2, logs_pb2_grpc
from mesh_api.v1.host_pb2 import HostCommand
from mesh_api.v1.logs_pb2 import LogFile, Output
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.logs.journal import Filter, Journal, Reader, Source
from mesh_server.coordinator.logs.levels import LogLevels
from mesh_server.coordinator.state.records import ProcRecord
from mesh_server.host.logs.output import OVERHEAD, WINDOW
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.recent import Recent
from mesh_server.transport.grpc import rpc

_CREDIT_SECONDS = 0.01
_REMEMBERED_FILES = 16_384


class _OutputCredit:
    """Flow control for output: returns credit to hosts for the output that they have sent.

    All hosts together get about four windows every `_CREDIT_SECONDS`, which bounds the load on the
    coordinator however many of them flood it.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._owed: collections.Counter[int] = collections.Counter()
        self._due: dict[int, None] = {}

    def charge(self, host: int, output: Output) -> None:
        self._owed[host] += len(output.data) + OVERHEAD
        if self._owed[host] >= WINDOW // 4:
            if not self._due:
                self._job.clock.call_later(_CREDIT_SECONDS, self._return_credit)
            self._due[host] = None

    def _return_credit(self) -> None:
        budget = 4 * WINDOW
        while self._due and budget > 0:
            host = next(iter(self._due))
            del self._due[host]
            credit = self._owed.pop(host)
            budget -= credit
            self._job.hosts[host].send(HostCommand(output_credit=credit))
        if self._due:
            self._job.clock.call_later(_CREDIT_SECONDS, self._return_credit)


class _Flusher:
    """Asks hosts to send all their buffered output, and waits until they have, or are lost.

    A host that has not finished an earlier flush is skipped, so that one which is frozen or flooded
    delays only one flush.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pending: set[Host] = set()
        self._changed = Condition()
        job.observers["output_flushed"].append(self._stop_awaiting)
        job.observers["host_lost"].append(self._stop_awaiting)

    async def flush(self, seconds: float) -> None:
        asked = {
            host for host in self._job.hosts.values() if _may_have_output(host)
        } - self._pending
        self._pending |= asked
        for host in asked:
            host.send(HostCommand(flush_output=True))
        await self._changed.wait_for(lambda: asked.isdisjoint(self._pending), seconds)

    def _stop_awaiting(self, host: Host, _: None) -> None:
        self._pending.discard(host)
        self._changed.notify_all()


def _may_have_output(host: Host) -> bool:
    """Whether a host has live procs. A proc's last output always arrives before its exit."""
    return bool(host.procs) and not host.is_joining


class LogsService(logs_pb2_grpc.LogsServicer):
    """See `logs.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._journal = Journal(job.clock)
        self._levels = LogLevels(job)
        self._credit = _OutputCredit(job)
        self._flusher = _Flusher(job)
        self._files: Recent[ProcId, tuple[str, str, str]] = Recent(_REMEMBERED_FILES)
        self._is_forwarding = False
        job.observers["output"].append(self._on_output)
        job.observers["gone"].append(self._on_gone)
        job.on_end.append(self._journal.close)

    async def Stream(
        self, request: logs_pb2.StreamRequest, context: rpc.Context
    ) -> AsyncIterator[logs_pb2.StreamResponse]:
        try:
            wants = self._filter(request.mesh, request.ranks)
        except NotFoundError as error:
            await context.abort(*rpc.status_of(error))
        async with contextlib.aclosing(self._journal.read(wants, follow=request.follow)) as batches:
            async for writings in batches:
                yield logs_pb2.StreamResponse(writings=writings)

    async def Forward(
        self, request: logs_pb2.ForwardRequest, context: rpc.Context
    ) -> AsyncIterator[logs_pb2.ForwardResponse]:
        if self._is_forwarding and not request.guest:
            refusal = RefusedError("the controller takes this stream; others read Logs.Stream")
            await context.abort(*rpc.status_of(refusal))
        self._is_forwarding |= not request.guest
        reader = self._forwarded(request.guest)
        async for writings in reader.batches():
            yield logs_pb2.ForwardResponse(writings=writings, position=reader.position)

    @rpc.handler
    async def Flush(
        self, request: logs_pb2.FlushRequest, context: rpc.Context
    ) -> logs_pb2.FlushResponse:
        if not 0 <= (seconds := request.timeout_seconds) < math.inf:
            raise ValueError(f"timeout_seconds must be finite and not negative, not {seconds}")
        await self._flusher.flush(seconds)
        self._journal.flush_all()
        return logs_pb2.FlushResponse(position=self._forwarded(request.guest).end)

    @rpc.handler
    async def SetOptions(
        self, request: logs_pb2.SetOptionsRequest, context: rpc.Context
    ) -> logs_pb2.SetOptionsResponse:
        mesh, window = self._job.ownership.procs(request.mesh), request.window_seconds
        if not 0 <= window < math.inf or (window and not request.stream_to_client):
            raise ValueError(f"a window ({window} s) must be positive, and needs stream_to_client")
        if mesh.owner is None:
            raise ValueError(f"the proc of the {mesh.name} has no output to forward")
        self._journal.configure(mesh, is_forwarded=request.stream_to_client, window=window)
        await self._levels.change(mesh, request.level)
        return logs_pb2.SetOptionsResponse()

    @rpc.handler
    async def Confirm(
        self, request: logs_pb2.ConfirmRequest, context: rpc.Context
    ) -> logs_pb2.ConfirmResponse:
        self._levels.confirm(request)
        return logs_pb2.ConfirmResponse()

    @rpc.handler
    async def ListFiles(
        self, request: logs_pb2.ListFilesRequest, context: rpc.Context
    ) -> logs_pb2.ListFilesResponse:
        wants = self._filter(request.mesh, request.ranks)
        return logs_pb2.ListFilesResponse(
            files=[
                LogFile(proc=proc.to_proto(), mesh_name=name, host=host, path=path)
                for proc, (name, host, path) in sorted(self._files.items())
                if wants(Source(proc.mesh, name, (proc.rank,), 1))
            ]
        )

    def _forwarded(self, guest: int) -> Reader:
        """Return the output for the controller or a guest. One that has left gets no more."""
        if not guest:
            return self._journal.forwarded
        if (mesh := self._job.ownership.meshes.get(guest)) and mesh.guest:
            return self._journal.forwarded_to(mesh.guest)
        (nothing := Reader()).close()
        return nothing

    def _on_output(self, proc: ProcRecord, output: Output) -> None:
        if output.path:
            self._files[proc.id] = proc.mesh.name, self._job.host_name(proc.host), output.path
        self._credit.charge(proc.host, output)
        self._journal.add(proc, output)

    def _on_gone(self, proc: ProcRecord, _: None) -> None:
        # A crash ends the folding window. After a clean exit, lines still wait for other ranks.
        if proc.can_fail or proc.failure:
            self._journal.flush(proc.mesh.id)

    def _filter(self, name: str, ranks: Iterable[int]) -> Filter:
        """Return a filter for these ranks of the present and later meshes with this name or id."""
        meshes, chosen = self._meshes_called(name) if name else set(), set(ranks)
        return lambda source: (
            (not name or source.mesh in meshes or source.mesh_name == name)
            and (not chosen or source.ranks[0] in chosen)
        )

    def _meshes_called(self, name: str) -> set[int]:
        known = {(each.mesh_name, each.mesh, each.mesh) for each in self._journal.kept.sources()}
        for mesh in self._job.ownership.meshes.values():
            if mesh.owner:
                known.add((mesh.name, mesh.id, mesh.procs.id))
        if found := {procs for called, mesh, procs in known if name in (called, str(mesh))}:
            return found
        names = ", ".join(sorted({called for called, _, _ in known})) or "none"
        raise NotFoundError(f"the job has no mesh called {name!r}; it has {names}")
