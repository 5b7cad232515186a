"""The part of a job that knows its host agents: it attaches them, and replaces lost ones."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from mesh_client.job import repair, saving
from mesh_client.job.attaching import Attacher, Group, groups_of
from mesh_client.job.checks import checked_sizes, checked_spares
from mesh_client.job.renewals import Renewals
from mesh_client.meshes.attach import Dialler
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_server.model.limits import LEASE_SECONDS
from mesh_server.transport.grpc.credentials import Credentials


class JobHosts(ABC):
    """The base class of `JobTrait`, which adds the life cycle and describes the arguments.

    Each host agent has a *position*, which stays the same when it is replaced. A spare that takes
    over a host's ranks keeps its own position: only the coordinator knows which host is where.
    """

    _has_scheduler: ClassVar[bool] = False
    _has_fixed_machines: ClassVar[bool] = False
    """Whether a host's replacement would be on the same machine, so that a live one may stay."""

    _credentials: Credentials

    def __init__(
        self, meshes: Mapping[str, int], *, lease: float = LEASE_SECONDS, spares: int = 0
    ) -> None:
        self._sizes = checked_sizes(meshes)
        self._spares = checked_spares(spares)
        if not (isinstance(lease, int | float) and 0 < lease < math.inf):
            raise ValueError(f"lease must be a positive number of seconds, not {lease!r}")
        self._lease = lease
        self._is_copy = False
        """Whether it was applied by another process, which is the one to restart or end it."""
        self._record: dict[str, Any] = {}
        self._path: Path | None = None
        self._mesh_addresses: dict[str, list[str]] | None = None
        self._attached: dict[str, HostMesh] = {}
        self._spare_addresses: list[str] = []
        self._gaps: set[int] = set()
        """The positions of the lost hosts that `state` has not replaced."""
        self._renewals = Renewals()

    @property
    def _count(self) -> int:
        """The number of host agents. By position, the meshes' come first and then the spares."""
        return sum(self._sizes.values()) + self._spares * len(self._spare_groups())

    @property
    def _known_addresses(self) -> list[str]:
        """The address at each position, once `_addresses` has given them."""
        meshes = self._mesh_addresses or {}
        hosts = (address for name in self._sizes for address in meshes.get(name, ()))
        return [*hosts, *self._spare_addresses]

    @abstractmethod
    def _save(self) -> None:
        """Write the job's file, if it has one."""

    def _lost_positions(self) -> list[int]:
        """Return which hosts of a running job have ended, as indices into `_addresses`."""
        return []

    def _replace_host(self, position: int) -> str | None:
        """End what is left of a host, start another, note it in `_record` and return its address.

        It returns None, or raises `OSError` or `RuntimeError`, if there is none to be had now.
        It may run on any thread, and for several hosts at once.
        """
        return None

    def _spare_groups(self) -> list[list[str]]:
        """Return the names of the meshes whose hosts are alike. Each group has its own spares."""
        return [list(self._sizes)]

    def _explain(self, positions: Sequence[int]) -> list[str]:
        """Return why each of these hosts has ended or is ending, or "" where that is unknown.

        It is called on a thread of its own when they are lost, and only if `_has_scheduler`.
        """
        return [""] * len(positions)

    def _attach(self) -> Mapping[str, HostMesh]:
        is_own, renewals = not self._is_copy, self._renewals
        dialled: dict[int, str] = {}
        attacher = Attacher(
            Dialler(self._credentials, self._lease),
            self._explain if is_own and self._has_scheduler else None,
            (lambda position: self._renew_host(position, dialled, renewals)) if is_own else None,
        )
        groups = groups_of(self._sizes, self._spare_groups(), self._spares)
        groups = [group for group in groups if not attacher.keeps(group, self._attached)]
        if groups and is_own:
            with contextlib.ExitStack() as stack:
                if self._path:
                    self._catch_up(self._path, stack)
                self._replace_lost_hosts(groups)
        dialled |= enumerate(addresses := self._known_addresses)
        for group in groups:
            self._attached |= attacher.attach(group, addresses, self._gaps)
        return {name: self._attached[name] for name in self._sizes}

    def _replace_lost_hosts(self, groups: Sequence[Group]) -> None:
        """Replace the lost hosts for which there is no spare. The others need not be waited for."""
        self._gaps = set(self._lost_positions())
        needed = {at: name for group in groups for at, name in group.uncovered(self._gaps).items()}
        try:
            for position, address in repair.replace_all(needed, self._replace_host):
                self._keep_addresses({position: address})
                self._gaps.remove(position)
        finally:
            self._save()

    def _renew_host(self, position: int, dialled: dict[int, str], renewals: Renewals) -> str | None:
        """Return the address of a host agent that can be a spare. It runs in the background.

        `dialled` has the address that this script last used at each position. Any other host agent
        there was started by another script, whose ranks it may have.
        """
        with renewals.running(), contextlib.ExitStack() as stack:
            if renewals.is_closed:
                return None
            if self._path and not self._catch_up(self._path, stack):
                return None
            present = self._known_addresses[position]
            may_stay = self._has_fixed_machines or present != dialled[position]
            if may_stay and repair.is_alive(present, self._credentials):
                dialled[position] = present
                return present
            address = self._replace_host(position)
            if address and not renewals.is_closed:
                self._keep_addresses({position: address})
                dialled[position] = address
            return address

    def _catch_up(self, path: Path, stack: contextlib.ExitStack) -> bool:
        """Learn what other scripts have done to the saved job. False if they have killed it.

        Where no scheduler would end a host agent that nobody has noted, scripts take turns to
        start them: the lock for that is left on `stack`.
        """
        if not self._has_scheduler:
            stack.enter_context(saving.locked(path.parent))
        saved = saving.read_unless_ending(path)
        if not (saved and saved.record and saved.credentials == self._credentials):
            return False
        self._learn_from(saved)
        return True

    def _has_new_agents(self) -> bool:
        """Read the saved job again, and return whether another script has replaced some hosts."""
        known = self._record
        if self._path:
            with contextlib.suppress(OSError, ValueError):
                self._learn_from(saving.read(self._path))
        return self._record != known

    def _learn_from(self, saved: saving.SavedJob) -> None:
        """Take note of the host agents that other scripts have started, unless a scheduler does."""
        is_same = saved.credentials == vars(self).get("_credentials")
        if saved.record and saved.addresses and is_same and not self._has_scheduler:
            self._record, self._mesh_addresses = saved.record, saved.addresses
            self._spare_addresses = saved.spares

    def _keep_addresses(self, changed: Mapping[int, str]) -> None:
        """Note and save the addresses at some positions."""
        with self._renewals.lock:
            left = iter({**dict(enumerate(self._known_addresses)), **changed}.values())
            self._mesh_addresses = {
                name: list(itertools.islice(left, size)) for name, size in self._sizes.items()
            }
            self._spare_addresses = list(left)
            self._save()
