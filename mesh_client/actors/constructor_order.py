"""Lets each constructor see the script's globals as they were at its own spawn.

A proc's actors share those globals, and are constructed at the same time. So without this, a loop
that edits a global and spawns an actor, or the replay of those spawns in a replacement, could give
the last value to them all.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from mesh_server.transport.codec import script
from mesh_server.transport.waiting import Flag

WAIT_SECONDS = 10.0
"""The longest that a spawn waits for earlier constructors, which might be waiting for it."""


class ConstructorTurn:
    """How far one actor's construction has come. `earlier` gives the turns of earlier spawns."""

    def __init__(self, earlier: Callable[[], Iterable["ConstructorTurn"]]) -> None:
        self.loaded = Flag()
        self.constructed = Flag()
        self._earlier = earlier
        self._deadline = 0.0

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Unpickle the class and its arguments within this."""
        token = script.before_update.set(self._before_update)
        try:
            yield
        finally:
            script.before_update.reset(token)
            self.loaded.set()

    def _before_update(self, replaces_a_value: Callable[[], bool]) -> None:
        """Wait for the earlier constructors, if this spawn changes a global that they have."""
        self._deadline = self._deadline or time.monotonic() + WAIT_SECONDS
        earlier = list(self._earlier())
        self._wait(turn.loaded for turn in earlier)
        if replaces_a_value():
            self._wait(turn.constructed for turn in earlier)

    def _wait(self, flags: Iterable[Flag]) -> None:
        for flag in flags:
            flag.wait(max(self._deadline - time.monotonic(), 0))
