"""The actions that the state machine asks for. `Job` carries them out; tests use a fake."""

from collections.abc import Sequence
from typing import Protocol

from mesh_api.v1.agent_pb2 import ProcCommand, World
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.supervision_pb2 import EventKind
from mesh_server.coordinator.state.records import AnyMesh, ProcMeshRecord, ProcRecord


class Effects(Protocol):
    """Actions take effect in the order asked, and none calls back into the state machine."""

    def host_name(self, host: int) -> str:
        """Return a host's name, for failure reports."""

    def successor_of(self, host: int) -> int:
        """Return the host that has this one's place now: itself, a spare, or a later connection."""

    def expect(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        """Tell all the mesh's hosts its generation, and which of the new `procs` each will run."""

    def launch(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        """Start processes for these procs, and have them run the mesh's bootstrap."""

    def tell(self, procs: Sequence[ProcRecord], command: ProcCommand) -> None:
        """Send a command to procs."""

    def send_pickle(self, mesh: AnyMesh, procs: Sequence[ProcRecord]) -> None:
        """Send procs the pickle of a proc mesh's bootstrap, or of an actor mesh's constructor."""

    def kill(self, proc: ProcRecord) -> None:
        """Kill a proc's process. Its exit comes back later as an event."""

    def hold_port(self, leader: ProcRecord, world: World) -> None:
        """Have the host of a world's rank 0 hold its port. The reply comes later, as an event."""

    def publish(self, mesh: ProcMeshRecord, ranks: Sequence[int] = ()) -> None:
        """Send the mesh's view to the procs that watch it. `ranks` just died or were replaced."""

    def announce(
        self,
        mesh: AnyMesh,
        kind: "EventKind.ValueType",
        ranks: Sequence[int] = (),
        failure: Failure | None = None,
        detail: str = "",
    ) -> None:
        """Record an event for `Supervision.Watch`."""

    def changed(self, mesh: AnyMesh) -> None:
        """Wake the clients that wait for `mesh`: a member has started or failed, or it ended."""
