"""A stop that an actor waits for, which must not wait for that actor in turn."""

from collections.abc import Callable

from mesh_server.agent.mailbox import Message
from mesh_server.agent.routes import Target


class PendingStop:
    """The `Source` of a stop's future. The search for deadlocks follows it to its `target`.

    Args:
        message: The message that asked for the stop, or None if other code of the actor did.
        end_wait: Finishes the future, although the stop goes on.
    """

    takes_results_early = False

    def __init__(
        self, target: Target, message: Message | None, end_wait: Callable[[], None]
    ) -> None:
        self.target = target
        self.message = message
        self.end_wait = end_wait
        self.is_awaited = False

    @property
    def mesh(self) -> int:
        """The id of the mesh that is being stopped."""
        return self.target.actor_mesh or self.target.route.mesh

    def timeout_message(self, timeout: float | None) -> str:
        """Say that the stop is not done."""
        return f"the stop did not finish within {timeout} s"

    def before_wait(self, *, blocking: bool) -> None:
        """Record that someone waits."""
        self.is_awaited = True

    def on_wait_given_up(self) -> None:
        """Do nothing: the stop goes on."""

    def cancel(self) -> None:
        """Do nothing. A stop cannot be taken back, so `Future.cancel` refuses."""
