"""What every kind of job offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from mesh_client.host_mesh import HostMesh


class JobState:
    """The host meshes of a running job, each as the attribute of its name."""

    def __init__(self, meshes: Mapping[str, HostMesh]) -> None:
        vars(self).update(meshes)

    def __getattr__(self, name: str) -> HostMesh:
        raise AttributeError(f"the job has no host mesh {name!r}, only {list(vars(self))}")

    def __repr__(self) -> str:
        return f"JobState({vars(self)})"


class JobTrait(ABC):
    """A request for machines. A subclass implements `active`, `_create`, `_attach` and `_kill`."""

    @property
    @abstractmethod
    def active(self) -> bool:
        """Whether the job has been applied, and has not ended since."""

    def apply(self) -> None:
        """Ask for the machines, unless the job is active."""
        if not self.active:
            self._create()

    def state(self, cached_path: str | os.PathLike[str] | None = None) -> JobState:
        """Apply the job, and return its host meshes. `cached_path` must be None."""
        if cached_path is not None:
            raise ValueError(
                f"a job cannot be saved, so cached_path must be None, not {cached_path!r}"
            )
        self.apply()
        return JobState(self._attach())

    def kill(self) -> None:
        """Give the machines back. It is harmless to repeat, and the job can be applied again."""
        self._kill()

    @abstractmethod
    def _create(self) -> None:
        """Ask for the machines, and clear away what is left of an earlier run."""

    @abstractmethod
    def _attach(self) -> Mapping[str, HostMesh]:
        """Return the meshes of an active job, by name."""

    @abstractmethod
    def _kill(self) -> None:
        """Give back whatever the job holds, which may be nothing."""


def checked_names(names: Iterable[str]) -> list[str]:
    """Return the names of a job's host meshes, or raise if they are not fit for that."""
    if isinstance(names, str):
        raise TypeError(f"host meshes must be named in a list, such as [{names!r}]")
    if not (listed := list(names)):
        raise ValueError("a job needs at least one host mesh")
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"a host mesh's name must be a string, not {name!r}")
    return listed


def checked_sizes(meshes: Mapping[str, int]) -> dict[str, int]:
    """Return how many hosts each mesh has, or raise if that is no positive number."""
    if not isinstance(meshes, Mapping):
        raise TypeError(f"meshes must map names to sizes, as in {{'trainers': 2}}, not {meshes!r}")
    for name in checked_names(meshes):
        if type(meshes[name]) is not int or meshes[name] < 1:
            raise ValueError(f"{name!r} needs a positive number of hosts, not {meshes[name]!r}")
    return dict(meshes)
