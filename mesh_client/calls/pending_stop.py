"""A stop that an actor waits for, which must not wait for that actor in turn."""

from mesh_server.agent.mailbox import Message
from mesh_server.agent.routes import Target


class PendingStop:
    """The `Source` of a stop's future. The search for deadlocks follows it to its `target`."""

    takes_results_early = False

    def __init__(self, target: Target, own_message: Message | None) -> None:
        self.target = target
        self._own_message = own_message

    def timeout_message(self, timeout: float | None) -> str:
        """Say that the stop is not done."""
        return f"the stop did not finish within {timeout} s"

    def before_wait(self, *, blocking: bool) -> None:
        """Excuse a message that waits for its own actor's stop."""
        if self._own_message:
            self._own_message.excuse()

    def on_wait_given_up(self) -> None:
        """Do nothing: the stop goes on."""

    def cancel(self) -> None:
        """Do nothing. A stop cannot be taken back, so `Future.cancel` refuses."""
