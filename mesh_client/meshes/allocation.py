"""The interface of allocators: what is asked of one, and what it gives back."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mesh_client.calls.future import Future, Promise, mapped, raising
from mesh_client.calls.scope import FailureCallback, here
from mesh_client.meshes import lifecycle
from mesh_client.meshes.context import Context, context
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh, start_procs
from mesh_client.meshes.launch_options import Restart
from mesh_client.meshes.placement import CommandChoice, Layout, SpawnOptions
from mesh_server.model.extent import Extent
from mesh_server.model.shape import Shape


@dataclass(frozen=True)
class AllocConstraints:
    """Labels that select hosts. A `RemoteAllocInitializer` gives them their meaning."""

    match_labels: Mapping[str, str] = field(default_factory=dict)


class AllocSpec:
    """A request for procs: the size of each dimension, and constraints on their hosts.

    Example:
        AllocSpec(AllocConstraints({"zone": "a"}), hosts=2, gpus=4)
    """

    def __init__(self, constraints: AllocConstraints | None = None, **sizes: int) -> None:
        self.constraints = AllocConstraints() if constraints is None else constraints
        if not isinstance(self.constraints, AllocConstraints):
            raise TypeError(f"the first argument must be AllocConstraints, not {constraints!r}")
        self.extent = Shape.from_sizes(sizes).extent

    @property
    def hosts(self) -> int:
        """The number of hosts: a leading `hosts` dimension, or else all dimensions but the last."""
        labels, sizes = self.extent.labels, self.extent.sizes
        if labels[:1] in (["hosts"], ["host"]):
            return sizes[0]
        if misplaced := {"hosts", "host"}.intersection(labels):
            raise ValueError(f"{misplaced.pop()!r} must be the first dimension of {self.extent}")
        return self.extent.nelements // (sizes[-1] if sizes else 1)

    def __repr__(self) -> str:
        return f"AllocSpec({self.constraints}, {self.extent})"


@dataclass(frozen=True)
class Provision:
    """The hosts that an `Allocator` has found. The ranks are divided among them in equal blocks.

    `command` and `proc_bind` are the `bootstrap_command` and `proc_bind` of `spawn_procs`.
    """

    hosts: HostMesh
    command: CommandChoice | None = None
    proc_bind: Sequence[Mapping[str, str]] | None = None


class InThisProcess(Provision):
    """A `Provision` whose procs run inside the spawner's own process."""


class AllocHandle(lifecycle.Startable):
    """An allocation, whose hosts may not be found yet. `ProcMesh.from_alloc` starts its procs."""

    def __init__(
        self, job: str, extent: Extent, provision: Future[Provision], stream_logs: bool
    ) -> None:
        self._job = job
        self._provision = provision
        self.extent = extent
        self.stream_logs = stream_logs
        """Whether the procs' output has to cross the network to reach the terminal."""

    @property
    def initialized(self) -> Future[bool]:
        """A future of True, once the hosts are found. It raises what the allocator raised."""
        return mapped(self._provision, lambda _: True)

    def reshape(self, extent: Mapping[str, int]) -> Self:
        """Return this allocation with other dimensions. `ValueError` if its size would change."""
        wanted = Shape.from_sizes(extent).extent
        if wanted.nelements != self.extent.nelements:
            raise ValueError(f"{self.extent} cannot be reshaped to {wanted}: the sizes differ")
        return type(self)(self._job, wanted, self._provision, self.stream_logs)

    def spawn_procs(
        self,
        setup: Callable[..., object] | None = None,
        *,
        name: str | None = None,
        restart: Restart | None = None,
        on_failure: FailureCallback | None = None,
    ) -> ProcMesh:
        """Start the procs. `ProcMesh.from_alloc(self, ...)` is the same, and has the details."""
        if setup is not None and _needs_an_argument(setup):
            setup = functools.partial(_with_context, setup)
        layout, shape = mapped(self._provision, _layout_of), Shape.from_sizes(self.extent)
        return start_procs(self._job, shape, layout, SpawnOptions(setup, name, restart, on_failure))


def _layout_of(found: Provision) -> Layout:
    return Layout(
        found.hosts.info, found.command, found.proc_bind, isinstance(found, InThisProcess)
    )


def _needs_an_argument(function: Callable[..., object]) -> bool:
    if not callable(function):
        raise TypeError(f"setup must be a function, not {function!r}")
    signature = inspect.signature(function)
    for arguments in ((), (None,)):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return bool(arguments)
    raise TypeError(f"setup must take no argument or the context, not {signature}")


def _with_context(setup: Callable[[Context], object]) -> object:
    return setup(context())


class Allocator(ABC):
    """Finds hosts for procs. A subclass implements `provide`.

    Example:
        class OnMyHosts(Allocator):
            async def provide(self, spec):
                return Provision(attach_to_workers(workers=ADDRESSES[: spec.hosts]))

        procs = ProcMesh.from_alloc(OnMyHosts().allocate(AllocSpec(hosts=2, gpus=8)))
    """

    stream_logs = False

    @abstractmethod
    async def provide(self, spec: AllocSpec) -> Provision:
        """Return hosts for `spec`. It runs in the caller's process, on a thread of its own."""

    def allocate(self, spec: AllocSpec) -> AllocHandle:
        """Start `provide(spec)`, and return a handle without waiting for it."""
        if not isinstance(spec, AllocSpec):
            raise TypeError(f"allocate() takes an AllocSpec, not {spec!r}")
        job, provision = self._job(), Promise[Provision]()

        def run() -> None:
            try:
                found = _checked(asyncio.run(self.provide(spec)), spec)
            except Exception as error:
                provision.settle(raising(error))
            except BaseException as error:  # Such as a cancellation. It must not hit the waiters.
                ended = RuntimeError(f"{type(self).__name__} was ended by {error!r}")
                provision.settle(raising(ended))
            else:
                provision.settle(lambda: found)

        run_here = functools.partial(contextvars.copy_context().run, run)
        threading.Thread(target=run_here, name="mesh-allocator", daemon=True).start()
        return AllocHandle(job, spec.extent, provision, self.stream_logs)

    def _job(self) -> str:
        return here().ctx.job


def _checked(provision: object, spec: AllocSpec) -> Provision:
    if not isinstance(provision, Provision):
        raise TypeError(f"provide() must return a Provision, not {provision!r}")
    if not isinstance(provision.hosts, HostMesh):
        raise TypeError(f"a Provision's hosts must be a HostMesh, not {provision.hosts!r}")
    if spec.extent.nelements % len(provision.hosts):
        raise ValueError(f"{spec.extent} cannot be divided among {len(provision.hosts)} hosts")
    return provision
