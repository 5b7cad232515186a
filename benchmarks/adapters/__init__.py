"""What the measurements need of a system.

Each module here provides `spawn(count) -> Workers`, `spawn_mortal(restarts) -> Workers`, and
`DEATH`, the error that a call to a dead worker raises. One whose system has host agents also
provides `spawn_on_hosts(hosts, count) -> Workers`, and one with distributed tensors
`spawn_for_tensors(count)` and `tensor_api()`. `time_awaited_calls(at_once)` starts two
`AsyncWorker`s, and has one time its calls to the other.

The bare adapters have only as much of this as their cases use.

Importing an adapter imports its system and starts whatever that system starts explicitly.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self


class Workers(Protocol):
    """A `Worker` in each of several processes. Calls wait for their replies."""

    def call_one(self, method: str, *args: object) -> Any:
        """Call the only worker."""

    def begin(self, method: str, *args: object) -> Callable[[], Any]:
        """Send the only worker a call, and return the function that waits for its reply."""

    def call(self, method: str, *args: object) -> list[Any]:
        """Call every worker, and return the replies in rank order."""

    def pipeline(self, method: str, arguments: Iterable[object]) -> list[Any]:
        """Send the only worker a call for each argument, and only then wait for the replies."""

    def share(self, value: object) -> object:
        """Return the system's cheapest way to pass one large value to all the workers."""

    def puller(self, owner: Self) -> Callable[[], Any]:
        """Return a function by which the only worker gets the memory of `owner` into its own."""

    def first(self, count: int) -> Self:
        """Return a view of the first `count` workers."""

    def last(self) -> Self:
        """Return a view of the last worker."""

    def stop(self) -> None:
        """Ask the processes to end."""


def free_ports(count: int) -> list[int]:
    """Return ports of loopback that nothing listens on."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]
