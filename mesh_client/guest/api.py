"""`connect`, and the `Guest` that it returns."""

import contextlib
import math
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any, Self

from mesh_api.v1.guests_pb2 import FindMeshesRequest, FoundMesh, ListHostsRequest
from mesh_client.calls import scope
from mesh_client.calls.actor_ref import ActorMeshInfo
from mesh_client.controller import root
from mesh_client.guest import lookup, proc
from mesh_client.meshes import lifecycle
from mesh_client.meshes.actor_mesh import ActorMesh
from mesh_client.meshes.context import describe_procs
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh
from mesh_client.meshes.placement import HostSet
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport.loop import refuse_forked

FIND_SECONDS = 30.0

_HINTS = lookup.Hints("give one of these ids", "address= reaches one elsewhere")
_lock = threading.RLock()


class Guest:
    """This script's place in another's job. Get one from `connect`.

    Leaving a `with` block closes it, as the script's end does.

    Example:
        with connect("4f1c09a7") as job:
            print(job.actors("trainers").loss.call().get())
    """

    def __init__(self, here: scope.Scope, proc: root.RootProc | None) -> None:
        self.id = here.ctx.job
        """The job's id."""
        self._ctx = here.ctx
        self._proc = proc

    def actors(self, name: str, *, timeout: float | None = FIND_SECONDS) -> Any:
        """Return the handle of an actor mesh. It needs none of the actors' code.

        Args:
            name: The name that it was spawned with, or its id from `mesh status`.
            timeout: The seconds to wait for the job to spawn it, or None for no limit.

        Returns:
            An `ActorMesh`.

        Raises:
            LookupError: There is no such mesh, or there are several.
            ConnectionError: The job has ended.
        """
        found = self._find(name, timeout, of_procs=False)
        if not found.interface:
            raise LookupError(f"{name!r} was not spawned from Python, so it has no handle")
        shape, interface = shape_from_proto(found.shape), pickle.loads(found.interface)
        where = self.id, found.proc_mesh, found.mesh
        return ActorMesh(ActorMeshInfo(*where, found.name, shape, interface, found.procs), shape)

    def procs(self, name: str, *, timeout: float | None = FIND_SECONDS) -> ProcMesh:
        """Return the handle of a proc mesh, as `actors` does for an actor mesh.

        Procs that were given no name have that of their first actors.
        """
        found = self._find(name, timeout, of_procs=True)
        shape = shape_from_proto(found.shape)
        return ProcMesh(describe_procs(self.id, found.mesh, shape, found.hosts), shape)

    def hosts(self) -> HostMesh:
        """Return the hosts that the job has attached so far, or else its script's host."""
        ctx = self._ctx
        found = ctx.run(lambda: ctx.proc.coordinator.guests.ListHosts(ListHostsRequest()))
        ids = list(found.hosts) or [LOCAL_HOST]
        return HostMesh(HostSet(self.id, ids, Shape.from_sizes({"hosts": len(ids)})))

    def close(self) -> None:
        """Stop what this script has spawned in the job, and leave it. It is harmless to repeat."""
        self._close(has_failed=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._close(has_failed=not is_clean)

    def __repr__(self) -> str:
        return f"Guest({self.id!r})"

    def _close(self, *, has_failed: bool) -> None:
        with _lock:
            if self._proc in root.running:
                root.running.remove(self._proc)
                self._proc.close(lifecycle.AFTER_ERROR if has_failed else None)

    def _find(self, name: str, timeout: float | None, *, of_procs: bool) -> FoundMesh:
        ctx, seconds = self._ctx, math.inf if timeout is None else timeout
        request = FindMeshesRequest(name=str(name), of_procs=of_procs, timeout_seconds=seconds)
        response = ctx.run(lambda: ctx.proc.coordinator.guests.FindMeshes(request))
        found: Sequence[FoundMesh] = response.meshes
        if len(found) > 1:
            ids = [each.mesh for each in found]
            raise LookupError(f"several meshes are named {name!r}; give one of the ids {ids}")
        return found[0]


def connect(
    job: str | None = None,
    *,
    address: str | None = None,
    credentials: str | os.PathLike[str] | None = None,
) -> Guest:
    """Join a running job as a guest, which can call its actors and spawn meshes of its own.

    The guest's exit or death does not affect the job, and what it has spawned ends with it. This
    waits for a submitted job that is queued, or whose script has not used a mesh yet.

    Args:
        job: The id of a job that runs on this machine, or was submitted from it. It may be left
            out if there is only one. Text with a colon is taken for `address`.
        address: Where a host agent of a job on other machines listens, such as "node0:7777".
        credentials: The directory that holds that agent's `credentials.json`.

    Raises:
        LookupError: There is no such job, or it has ended.
        PermissionError: The host agent has refused this user or these credentials.
        ConnectionError: The job cannot be reached.

    Example:
        trainers = connect("4f1c09a7").actors("trainers")
    """
    refuse_forked()
    if job is not None and not isinstance(job, str):
        raise TypeError(f"job must be a string, such as '4f1c09a7', not {job!r}")
    if job and ":" in job and address is None:
        job, address = None, job
    place = lookup.find_job(job and job.strip().lower(), address, credentials, _HINTS)
    place = lookup.confirmed(place) if isinstance(place, lookup.RemoteJob) else place
    with _lock:
        for each in [each for each in root.running if isinstance(each, proc.GuestProc)]:
            if each.scope.ctx.proc.closed:  # As when a notebook's cell is run again.
                with contextlib.suppress(ConnectionError):
                    Guest(each.scope, each).close()
            elif each.scope.ctx.job == place.job:
                return Guest(each.scope, each)
        if member := scope.process_scopes.get(place.job):
            return Guest(member, None)
        root.running.append(joined := proc.GuestProc(place))
        return Guest(joined.scope, joined)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
