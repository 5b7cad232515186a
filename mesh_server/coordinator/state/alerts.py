"""Tells the user, on the script's stderr, what the coordinator waits for, drops or restarts."""

from collections.abc import Callable

from mesh_api.v1.agent_pb2 import Alert
from mesh_server.coordinator.state.records import ActorRecord, AnyMesh, ProcMeshRecord, ProcRecord
from mesh_server.model.clock import Clock, Timer
from mesh_server.model.failures import name_ranks

_FOLD_SECONDS = 0.1


def rank_of(member: ProcRecord | ActorRecord) -> int:
    """Return a member's rank within its own mesh."""
    return member.mesh.shape.ndslice.index(member.proc.id.rank)


class Alerts:
    """Sends alerts to the controller or, if they are about a guest's meshes, to that guest.

    What several ranks of a mesh have in common is said once.
    """

    def __init__(self, clock: Clock, send: Callable[[Alert, ProcMeshRecord | None], None]) -> None:
        self._clock = clock
        self._send = send
        self._held: dict[tuple[str, str, bool, ProcMeshRecord | None], list[int]] = {}
        self._timer: Timer | None = None

    def say(self, text: str, mesh: AnyMesh | None = None, *, fails_script: bool = False) -> None:
        """Send one alert now, about `mesh` or else about the job."""
        self.flush()
        self._send(Alert(text=text, fails_script=fails_script), mesh.guest if mesh else None)

    def about(
        self, member: ProcRecord | ActorRecord, what: str, *, fails_script: bool = False
    ) -> None:
        """Send an alert in a moment. `what` follows the name of the member, or of several."""
        key = member.mesh.name, what, fails_script, member.mesh.guest
        self._held.setdefault(key, []).append(rank_of(member))
        self._timer = self._timer or self._clock.call_later(_FOLD_SECONDS, self.flush)

    def flush(self) -> None:
        """Send the alerts that are held."""
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, {}, None
        for (name, what, fails_script, guest), ranks in held.items():
            text = f"{name_ranks(ranks)} of {name!r}: {what}"
            self._send(Alert(text=text, fails_script=fails_script), guest)
