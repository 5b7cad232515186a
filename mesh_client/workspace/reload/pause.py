"""Brings all the actors of a proc to rest at once, so that none sees half of a reload."""

import contextlib
import threading
from collections.abc import Iterator
from typing import cast

from mesh_client.calls import scope
from mesh_client.calls.scope import RunningActor

_HOLD_SECONDS = 0.5  # A busy actor may be waiting for one that is held.
_WAKE_SECONDS = 5.0  # One with no message may be slow to wake, or still in its constructor.
_POLL_SECONDS = 0.05


class _Hold:
    """Keeps one actor between two messages."""

    def __init__(self, actor: RunningActor, news: threading.Condition) -> None:
        self.has_arrived = False
        self.release = threading.Event()
        self._actor = actor
        self._news = news
        actor.between_messages(self._wait)

    @property
    def is_still(self) -> bool:
        return self.has_arrived or self._actor.has_ended

    @property
    def is_busy(self) -> bool:
        return not self.is_still and bool(self._actor.running())

    def _wait(self) -> None:
        with self._news:
            self.has_arrived = True
            self._news.notify()
        self.release.wait()


def _come_to_rest(holds: list[_Hold], news: threading.Condition) -> bool:
    def are_still() -> bool:
        return all(hold.is_still for hold in holds)

    if news.wait_for(are_still, _HOLD_SECONDS):
        return True
    return not any(hold.is_busy for hold in holds) and news.wait_for(are_still, _WAKE_SECONDS)


@contextlib.contextmanager
def between_messages(ctx: scope.ProcContext, exempt: int) -> Iterator[None]:
    """Wait until all the proc's actors are between messages at once, and keep them so."""
    news, holds = threading.Condition(), dict[int, _Hold]()
    try:
        with news:
            while True:
                for mesh, actor in ctx.proc.actors.copy().items():
                    if mesh != exempt and mesh not in holds:
                        holds[mesh] = _Hold(cast(RunningActor, actor), news)
                if _come_to_rest(list(holds.values()), news):
                    break
                for mesh in [mesh for mesh, hold in holds.items() if hold.is_still]:
                    holds.pop(mesh).release.set()
                while holds and not any(hold.is_still for hold in holds.values()):
                    news.wait(_POLL_SECONDS)  # An actor that ends does not notify.
        yield
    finally:
        for hold in holds.values():
            hold.release.set()
