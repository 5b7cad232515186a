"""How long a process keeps the namespace and classes that a guest has sent to it.

While the guest is in the job, they are kept as any script's are, since its next call may rely on
what an earlier one assigned. After that, only references to its functions and classes keep them.
"""

import gc
from collections.abc import Callable

from mesh_server.transport.codec import unpickling
from mesh_server.transport.codec.script import owners
from mesh_server.transport.codec.script.records import Visit

watchers: dict[str, Callable[[Visit], object]] = {}
"""For the id of this proc's job, a function that has `on_left` called when a visit has ended."""

_watched: set[Visit] = set()


def join(visit: Visit) -> None:
    """In a guest, have its messages say that it is in a job."""
    owners.set_own_visits((*owners.own_visits(), visit))


def leave(visit: Visit) -> None:
    """Undo `join`."""
    owners.set_own_visits(tuple(each for each in owners.own_visits() if each != visit))


def on_received(owner: owners.Owner, visits: tuple[Visit, ...]) -> None:
    """Keep a guest's owner until its visits to this proc's job have ended. Hold the lock."""
    for visit in visits:
        if watch := watchers.get(visit[0]):
            owner.visits = {visit, *(owner.visits or ())}
            owners.keep(owner)
            if visit not in _watched:
                _watched.add(visit)
                watch(visit)


def on_left(visit: Visit) -> None:
    """Stop keeping what a guest has sent, unless it has joined again."""
    with unpickling.lock:
        _watched.discard(visit)
        group = []
        for owner in owners.by_id.copy().values():
            if owner.visits and visit in owner.visits:
                owner.visits.remove(visit)
                group += [] if owner.visits else [owner]
        owners.release(group)


def collect() -> None:
    """Free what guests have left. It is in cycles, and a steady program may never collect those."""
    if owners.any_released():
        gc.collect()
