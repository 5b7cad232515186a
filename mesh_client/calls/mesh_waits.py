"""The stops and starts that an actor waits for, which must not wait for that actor in turn."""

from collections.abc import Callable

from mesh_server.agent.mailbox import Message
from mesh_server.agent.routes import Target
from mesh_server.model.shape import Shape


class MeshWait:
    """The `Source` of a stop's or a start's future. The search for deadlocks follows it."""

    takes_results_early = False
    noun: str

    def __init__(self, target: Target) -> None:
        self.target = target
        self.is_awaited = False

    @property
    def title(self) -> str:
        """Names the wait in the report of a deadlock."""
        return f"a {self.noun}"

    def targets(self) -> list[Target]:
        """Return the actors that it waits for."""
        return [self.target]

    def timeout_message(self, timeout: float | None) -> str:
        """Say that it is not done."""
        return f"the {self.noun} did not finish within {timeout} s"

    def before_wait(self, *, blocking: bool) -> None:
        """Record that someone waits."""
        self.is_awaited = True

    def on_wait_given_up(self) -> None:
        """Do nothing: the work goes on."""

    def cancel(self) -> None:
        """Do nothing. The work cannot be taken back, so `Future.cancel` refuses."""


class PendingStop(MeshWait):
    """A stop, which waits for the running messages of its `target`.

    Args:
        message: The message that asked for the stop, or None if other code of the actor did.
        end_wait: Finishes the future, although the stop goes on.
    """

    noun = "stop"

    def __init__(
        self, target: Target, message: Message | None, end_wait: Callable[[], None]
    ) -> None:
        super().__init__(target)
        self.message = message
        self.end_wait = end_wait

    @property
    def mesh(self) -> int:
        """The id of the mesh that is being stopped."""
        return self.target.actor_mesh or self.target.route.mesh


class PendingStart(MeshWait):
    """A wait for the constructors of its `target`."""

    noun = "start"


class PendingRespawn(PendingStart):
    """A wait for the constructors of those of its `target`'s procs that are replaced."""

    noun = "respawn"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._before = target.route.view

    def targets(self) -> list[Target]:
        """Return the procs that have been replaced since the request."""
        route, before = self.target.route, self._before
        ranks = [rank for rank in self.target.ranks if route.view.proc(rank) != before.proc(rank)]
        return [Target(route, 0, Shape.single(rank)) for rank in ranks]
