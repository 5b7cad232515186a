"""Adds to our classes the members of Monarch's that its libraries use, private ones included."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from mesh_client.actors.actor import Actor, options_of
from mesh_client.meshes.actor_mesh import ActorMesh, actors_of
from mesh_client.meshes.context import ActorInstance
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh, on_spawn
from mesh_client.meshes.placement import ProcMeshInfo
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.mesh import Mesh
from mesh_server.model.recent import Recent

_spawned: Recent[tuple[str, int], ProcMeshInfo] = Recent(4096)
"""The proc meshes that this process has spawned. An actor's handle lacks their hosts."""


class ActorId(str):
    """An actor's id, such as "trainers.4[0]", with the attribute that Monarch's has."""

    @property
    def actor_name(self) -> str:
        """The name that the actor was spawned with. The script's is "client"."""
        name, _, numbers = self.rpartition(".")
        return "client" if numbers.startswith(f"{CONTROLLER.mesh}[") else name


class _ProcMeshOfActors:
    """`actors._proc_mesh`. It is no property, because libraries also assign to it."""

    def __get__(self, actors: ActorMesh | None, owner: type) -> Any:
        if actors is None:
            return self
        info = actors_of(actors).info
        known = _spawned.get((info.job, info.proc_mesh))
        return ProcMesh(
            known or ProcMeshInfo(info.job, info.proc_mesh, info.procs, None), info.whole
        )


def _remember(procs: ProcMesh) -> None:
    _spawned[procs.info.job, procs.info.mesh] = procs.info


def _keeping_class(spawn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `ProcMesh.spawn` whose result has `_class`. Its slices and copies do not."""

    @functools.wraps(spawn)
    def spawn_and_keep(procs: ProcMesh, name: str, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        actors = spawn(procs, name, cls, *args, **kwargs)
        vars(actors)["_class"] = cls
        return actors

    return spawn_and_keep


def _name_methods(cls: type[Actor], /, **options: object) -> None:
    """Give each endpoint of a new class `_method`, which on Monarch is the undecorated function."""
    super(Actor, cls).__init_subclass__(**options)
    for _, member in inspect.getmembers_static(cls, inspect.isfunction):
        if options_of(member):
            vars(member)["_method"] = member


async def _enter_hosts(hosts: HostMesh) -> HostMesh:
    return hosts


async def _leave_hosts(hosts: HostMesh, *_: object) -> None:
    await hosts.shutdown()


def install() -> None:
    """Add the members, in this process."""
    plain_id = vars(ActorInstance)["actor_id"].fget
    added: dict[type, dict[str, object]] = {
        Actor: {"__init_subclass__": classmethod(_name_methods)},
        ActorInstance: {
            "actor_id": property(lambda self: ActorId(plain_id(self))),
            "name": property(lambda self: self.actor_id.actor_name),
        },
        ActorMesh: {
            "__class_getitem__": classmethod(types.GenericAlias),
            "_proc_mesh": _ProcMeshOfActors(),
        },
        HostMesh: {
            "__aenter__": _enter_hosts,
            "__aexit__": _leave_hosts,
            "is_fake_in_process": False,
        },
        ProcMesh: {"spawn": _keeping_class(ProcMesh.spawn)},
        Mesh: {"_labels": property(lambda self: list(self.extent))},
    }
    for cls, members in added.items():
        for name, member in members.items():
            setattr(cls, name, member)
    on_spawn.register(_remember)
