"""Starts a store's keepers on demand, and notices when one has ended. It runs in the directory."""

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from mesh_api.v1 import inspection_pb2, inspection_pb2_grpc
from mesh_client.calls.future import finished
from mesh_client.calls.scope import here
from mesh_client.calls.watching import end_of
from mesh_client.errors import SupervisionError
from mesh_client.meshes.actor_mesh import actors_of
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.meshes.placement import HostSet, Layout, SpawnOptions, allocate_procs
from mesh_client.store.keeper import Keeper
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc import rpc

_MAX_FAILED_STARTS = 3


class Keepers:
    """At most one keeper on each host.

    Args:
        on_lost: Is given the host of a keeper that has ended, and the cause.
        start_task: Runs a coroutine that must not raise in the background.
    """

    def __init__(
        self,
        store: str,
        on_lost: Callable[[int, SupervisionError], None],
        start_task: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self.running: dict[int, Any] = {}
        """By host, the keepers that are not known to have ended."""
        self._procs: dict[int, ProcMesh] = {}
        self._started: set[Any] = set()
        self._had_keepers: set[int] = set()
        self._name = f"{store}.keeper"
        self._on_lost = on_lost
        self._start_task = start_task
        self._pythons: dict[int, str] = {}
        """The interpreter of the procs that have used the store on each host. It has torch."""

    def note_user(self, host: int, python: str) -> None:
        """Record that a proc of a host uses the store."""
        self._pythons[host] = python

    async def on(self, host: int) -> Any:
        """Return a host's keeper, once it is up. `RuntimeError` if none can start there."""
        for _ in range(_MAX_FAILED_STARTS):
            keeper = self.running.get(host) or self._spawn(host)
            if keeper in self._started:
                return keeper
            try:
                await keeper.initialized
            except SupervisionError as error:
                self.lose(host, keeper, error)
                cause = str(error)
            else:
                if self.running.get(host) is keeper:
                    self._started.add(keeper)
                    return keeper
                cause = "it ended at once"
        raise RuntimeError(f"{self._name!r} could not be started: {cause}")

    def lose(self, host: int, keeper: Any, cause: SupervisionError) -> None:
        """Forget a keeper that has ended, unless that is known already."""
        if self.running.get(host) is keeper:
            del self.running[host]
            self._started.discard(keeper)
            self._start_task(_stop(self._procs.pop(host)))
            self._on_lost(host, cause)

    async def hosts_of_job(self, *, busy_only: bool = False) -> list[int]:
        """Return the job's live hosts. The script's counts only if it has had a keeper."""
        ctx = here().ctx

        async def get_status() -> Any:
            async with rpc.local_channel(ctx.proc.job_dir.grpc_socket()) as channel:
                stub: Any = inspection_pb2_grpc.InspectionStub(channel)
                return await stub.GetStatus(inspection_pb2.GetStatusRequest())

        status = await ctx.start(get_status)
        return [
            host.id
            for host in status.hosts
            if host.state in (inspection_pb2.CONDITION_RUNNING, inspection_pb2.CONDITION_SILENT)
            and (host.id != LOCAL_HOST or LOCAL_HOST in self._had_keepers)
            and not host.replaced_by
            and (host.procs or not busy_only)
        ]

    def _spawn(self, host: int) -> Any:
        remote = [python for each, python in self._pythons.items() if each != LOCAL_HOST]
        python = "" if host == LOCAL_HOST else self._pythons.get(host, remote[0] if remote else "")
        job, shape = here().ctx.job, Shape.unity()
        layout = finished(Layout(HostSet(job, [host], shape, python), needs_torch=False))
        options = SpawnOptions(None, self._name, restart=None, on_failure=None, auxiliary=True)
        procs = ProcMesh(allocate_procs(job, shape, layout, options), shape)
        keeper = self.running[host] = procs.spawn(self._name, Keeper, host)
        self._procs[host] = procs
        self._had_keepers.add(host)
        self._start_task(self._watch(host, keeper))
        return keeper

    async def _watch(self, host: int, keeper: Any) -> None:
        info = actors_of(keeper).info
        await end_of(here().ctx, ProcId(info.proc_mesh, 0), info.mesh)
        try:
            await keeper.pid.call_one()  # Only a call's error gives the cause.
        except SupervisionError as error:
            self.lose(host, keeper, error)


async def _stop(procs: ProcMesh) -> None:
    with contextlib.suppress(RuntimeError, ConnectionError):  # The job may be ending.
        await procs.stop(timeout=0)
