"""Pauses all the actors of a proc between messages, so that none sees half of a reload."""

import contextlib
import time
from collections.abc import Collection, Iterator

from mesh_client.calls.scope import ProcContext, RunningActor
from mesh_server.transport.waiting import Flag, Listeners, block_until, notify

_HOLD_SECONDS = 0.5  # A busy actor may be waiting for one that is paused.
_WAKE_SECONDS = 5.0  # One with no message may be slow to wake, or still in its constructor.
_POLL_SECONDS = 0.05  # An actor that ends notifies nobody.


class _Pause:
    """Stops one actor before its next message, until `resume` is set."""

    def __init__(self, actor: RunningActor, on_pause: Listeners) -> None:
        self.actor = actor
        self.resume = Flag()
        self._has_begun = False

        def wait() -> None:
            self._has_begun = True
            notify(on_pause)
            self.resume.wait()

        actor.between_messages(wait)

    @property
    def is_in_effect(self) -> bool:
        return self._has_begun or self.actor.has_ended


def _wait_for_all(pauses: Collection[_Pause], on_pause: Listeners) -> bool:
    def are_in_effect() -> bool:
        return all(each.is_in_effect for each in pauses)

    if block_until(are_in_effect, on_pause, _HOLD_SECONDS):
        return True
    is_busy = any(not each.is_in_effect and each.actor.running() for each in pauses)
    return not is_busy and block_until(are_in_effect, on_pause, _WAKE_SECONDS)


@contextlib.contextmanager
def actors_paused(ctx: ProcContext, exempt: int) -> Iterator[None]:
    """Wait until every actor but that of mesh `exempt` is between messages, and keep them so."""
    on_pause: Listeners = []
    pauses: dict[int, _Pause] = {}
    try:
        while True:
            for actor in ctx.actors():
                if actor.mesh != exempt and actor.mesh not in pauses:
                    pauses[actor.mesh] = _Pause(actor, on_pause)
            if _wait_for_all(pauses.values(), on_pause):
                break
            # Let the others work on, and try again when a busy one has finished its message.
            for mesh in [mesh for mesh, each in pauses.items() if each.is_in_effect]:
                pauses.pop(mesh).resume.set()
            while pauses and not any(each.is_in_effect for each in pauses.values()):
                time.sleep(_POLL_SECONDS)
        yield
    finally:
        for each in pauses.values():
            each.resume.set()
