"""The allocators of real procs, and the shorthands for them."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from mesh_client.calls.scope import here
from mesh_client.meshes.allocation import Allocator, AllocSpec, InThisProcess, Provision
from mesh_client.meshes.attach import Authority, attach_to_workers
from mesh_client.meshes.context import this_host
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.meshes.launch_options import BootstrapCommand
from mesh_server.devices.visible import visible_gpus
from mesh_server.model.limits import ATTACH_SECONDS, LEASE_SECONDS

Setup = Callable[..., object]


class ProcessAllocator(Allocator):
    """Runs every proc as a process on this machine, whatever the spec says of hosts.

    Args:
        cmd: The program that starts each proc. Without `args`, it is a Python interpreter.
        args: Its arguments. The command must end up running `python -m mesh_client.worker`.
        env: More environment variables for the procs.
    """

    def __init__(
        self,
        cmd: str | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(args, str):
            raise TypeError(f"args must be a list of arguments, such as [{args!r}]")
        args = BootstrapCommand.args if args is None else args
        self._command = BootstrapCommand(cmd or "", args, env or {})

    async def provide(self, spec: AllocSpec) -> Provision:
        """Return this host."""
        return Provision(this_host(), self._command)


class LocalAllocator(Allocator):
    """Runs procs inside the current process, where a debugger or a mock reaches their actors."""

    async def provide(self, spec: AllocSpec) -> Provision:
        """Return this process."""
        from mesh_client.meshes import embedded  # It loads gRPC.

        embedded.accept_embedded_procs(here().ctx.proc)
        return InThisProcess(this_host())


class RemoteAllocInitializer(ABC):
    """Finds host agents for a `RemoteAllocator`, such as by asking a scheduler."""

    @abstractmethod
    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """Return the addresses of agents that fit the labels."""


class StaticRemoteAllocInitializer(RemoteAllocInitializer):
    """Gives the same addresses for any labels."""

    def __init__(self, *addresses: str) -> None:
        self._addresses = addresses

    async def initialize_alloc(self, match_labels: dict[str, str]) -> list[str]:
        """Return the addresses."""
        return list(self._addresses)


class RemoteAllocator(Allocator):
    """Runs procs on the first host agents that `initializer` gives, as many as the spec needs.

    `world_id` names it in errors. The other arguments are those of `attach_to_workers`.
    """

    stream_logs = True

    def __init__(
        self,
        world_id: str,
        initializer: RemoteAllocInitializer,
        *,
        ca: Authority = None,
        lease: float = LEASE_SECONDS,
        timeout: float = ATTACH_SECONDS,
    ) -> None:
        self._world_id = world_id
        self._initializer = initializer
        self._attach = functools.partial(attach_to_workers, ca=ca, lease=lease, timeout=timeout)

    async def provide(self, spec: AllocSpec) -> Provision:
        """Attach to the agents, and wait for them."""
        addresses = await self._initializer.initialize_alloc(dict(spec.constraints.match_labels))
        if len(addresses) < spec.hosts:
            raise ValueError(
                f"{spec.extent} needs {spec.hosts} hosts, but the initializer of "
                f"{self._world_id!r} gave {len(addresses)}"
            )
        return Provision(await self._attach(workers=addresses[: spec.hosts]))


def device_count() -> int:
    """Return how many GPUs this process could use, or 1 if none, without starting CUDA."""
    if torch := sys.modules.get("torch"):
        return int(torch.cuda.device_count()) or 1
    return len(visible_gpus()) or 1


def mesh_from(allocator: Allocator, gpus: int | None, hosts: int, setup: Setup | None) -> ProcMesh:
    """Start `{"hosts": hosts, "gpus": gpus}` procs with an allocator."""
    spec = AllocSpec(hosts=hosts, gpus=device_count() if gpus is None else gpus)
    return ProcMesh.from_alloc(allocator.allocate(spec), setup)


def proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Setup | None = None,
) -> ProcMesh:
    """Start a `{"hosts": hosts, "gpus": gpus}` mesh of processes, all on this machine.

    Args:
        gpus: By default, the number of this machine's GPUs, or 1 if it has none.
        env: More environment variables for the procs.
        setup: Runs in each proc before any actor, with no argument or with the `Context`.
    """
    return mesh_from(ProcessAllocator(env=env), gpus, hosts, setup)


def local_proc_mesh(
    *, gpus: int | None = None, hosts: int = 1, setup: Setup | None = None
) -> ProcMesh:
    """Like `proc_mesh`, with the procs inside this process."""
    return mesh_from(LocalAllocator(), gpus, hosts, setup)
