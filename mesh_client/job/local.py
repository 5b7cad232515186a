"""The job that needs no other machine."""

from collections.abc import Iterable, Mapping
from typing import Any

from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_names
from mesh_client.meshes.context import this_host
from mesh_client.meshes.host_mesh import HostMesh


class LocalJob(JobTrait):
    """Gives `this_host()` under each of the names in `hosts`. Killing it stops no proc."""

    kind = "local"
    _saved_by_default = False

    def __init__(self, hosts: Iterable[str] = ("hosts",)) -> None:
        super().__init__(dict.fromkeys(checked_names(hosts), 1))

    def _spec(self) -> dict[str, Any]:
        return {"hosts": list(self._sizes)}

    def _prepare(self) -> None:
        """With no agent, there is no use for credentials."""

    def _create(self) -> dict[str, Any]:
        return {}

    def _is_running(self) -> bool:
        return True

    def _addresses(self) -> list[str]:
        return ["localhost:0"] * len(self._sizes)

    def _attach(self, addresses: Mapping[str, list[str]]) -> Mapping[str, HostMesh]:
        return dict.fromkeys(self._sizes, this_host())

    def _kill(self) -> None:
        """This machine is not the job's to give back."""
