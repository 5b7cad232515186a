"""The ids of procs, and the ids that every job reserves."""

from typing import NamedTuple, Self

from mesh_api.v1 import common_pb2

LOCAL_HOST = 0
"""The host that the controller and the coordinator run on."""

NO_HOST = -1
"""Stands for the machine of a guest that is on none of the job's hosts."""


class ProcId(NamedTuple):
    """Identifies one proc. A replacement keeps `mesh` and `rank`, and has a later `generation`."""

    mesh: int
    rank: int
    generation: int = 0

    @classmethod
    def from_proto(cls, message: common_pb2.ProcId) -> Self:
        """Read an id from its wire form."""
        return cls(message.mesh, message.rank, message.generation)

    def to_proto(self) -> common_pb2.ProcId:
        """Return the wire form."""
        return common_pb2.ProcId(mesh=self.mesh, rank=self.rank, generation=self.generation)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read an id from the text that `str` gives."""
        return cls(*map(int, text.split(".")))

    def __str__(self) -> str:
        return f"{self.mesh}.{self.rank}.{self.generation}"


CONTROLLER = ProcId(1, 0)
"""The proc of the user's script, and the root of the job's owners."""

GATEWAY = ProcId(2, 0)
"""A proc without actors inside the coordinator, which sends the calls of `Endpoints.Call`."""
