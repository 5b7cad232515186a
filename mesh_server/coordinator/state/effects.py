"""What the state machine asks of the world."""

from collections.abc import Sequence
from typing import Protocol

from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.supervision_pb2 import EventKind
from mesh_server.coordinator.state.records import AnyMesh, ProcMeshRecord, ProcRecord


class Effects(Protocol):
    """Actions take effect in the order asked, and none calls back into the state machine."""

    def host_name(self, host: int) -> str:
        """Return the name by which reports call a host."""

    def expect(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        """Tell the mesh's hosts of its generation, and of the lives that begin in it."""

    def launch(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        """Start processes for these procs, and have them run the mesh's bootstrap."""

    def tell(self, procs: Sequence[ProcRecord], command: ProcCommand) -> None:
        """Send a command to procs."""

    def send_pickle(self, mesh: AnyMesh, procs: Sequence[ProcRecord]) -> None:
        """Send procs the pickle of a proc mesh's bootstrap, or of an actor mesh's constructor."""

    def kill(self, proc: ProcRecord) -> None:
        """End a proc's process. Its exit is reported in turn."""

    def publish(self, mesh: ProcMeshRecord, ranks: Sequence[int] = ()) -> None:
        """Send the mesh's view to those who follow it. `ranks` have just lost a life."""

    def announce(
        self,
        mesh: AnyMesh,
        kind: "EventKind.ValueType",
        ranks: Sequence[int] = (),
        failure: Failure | None = None,
    ) -> None:
        """Record an event."""

    def changed(self, mesh: AnyMesh) -> None:
        """Learn that a member of `mesh` has started or failed."""
