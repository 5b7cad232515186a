"""The job that needs no other machine."""

from collections.abc import Iterable, Mapping

from mesh_client.host_mesh import HostMesh
from mesh_client.job.base import JobTrait, checked_names
from mesh_client.whereabouts import this_host


class LocalJob(JobTrait):
    """Gives `this_host()` under each of the names in `hosts`. Killing it stops no proc."""

    def __init__(self, hosts: Iterable[str] = ("hosts",)) -> None:
        self._names = checked_names(hosts)
        self._active = False

    @property
    def active(self) -> bool:
        """Whether the job has been applied, and not killed since."""
        return self._active

    def _create(self) -> None:
        self._active = True

    def _attach(self) -> Mapping[str, HostMesh]:
        return dict.fromkeys(self._names, this_host())

    def _kill(self) -> None:
        self._active = False
