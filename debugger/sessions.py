"""The table of a job's debug sessions. It does no I/O: events go in, and listeners are called."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mesh_api.v1.debugger_pb2 import (
    Criterion,
    DebugEvent,
    DebuggerAttachResponse,
    Pause,
    Prompt,
    Stride,
)

P = TypeVar("P", bound=Hashable)
Listener = Callable[[DebuggerAttachResponse], object]

HAS_EDITOR = "has an editor attached"


class SessionNotFoundError(LookupError):
    """No paused session matches what the user asked for."""


@dataclass(eq=False)
class Session(Generic[P]):
    """One thread of one actor, from its first pause to the end of that call."""

    proc: P
    number: int
    prompt: Prompt
    """pdb's latest prompt."""
    is_paused: bool = False
    is_waiting: bool = False
    """Whether pdb wants a line. A paused session may instead be busy with the last one."""
    listeners: list[Listener] = field(default_factory=list)

    @property
    def pause(self) -> Pause:
        """Where the thread last paused."""
        return self.prompt.pause

    def notify(self, update: DebuggerAttachResponse) -> None:
        """Pass an update to every listener."""
        for listener in list(self.listeners):
            listener(update)


class Sessions(Generic[P]):
    """A job's debug sessions, by proc. `P` is the type that identifies a proc."""

    def __init__(self) -> None:
        self._by_proc: dict[P, dict[int, Session[P]]] = {}

    def on_event(self, proc: P, event: DebugEvent) -> Pause | None:
        """Apply a session's event. Return its pause if the user should be told of it.

        That is so when no session of the same mesh was paused or attached.
        """
        if event.HasField("prompt"):
            return self._on_prompt(proc, event.session, event.prompt)
        if session := self._by_proc.get(proc, {}).get(event.session):
            if event.HasField("output"):
                session.notify(DebuggerAttachResponse(output=event.output))
            elif event.running:
                session.is_paused = session.is_waiting = False
            elif event.finished:
                del self._by_proc[proc][event.session]
                _end(session, "has finished its call")
        return None

    def on_gone(self, proc: P) -> None:
        """Drop the sessions of a proc that has ended."""
        for session in self._by_proc.pop(proc, {}).values():
            _end(session, "is gone: its proc has ended")

    def resume(self) -> list[P]:
        """Count every session as running. Return the procs that may hold a breakpoint."""
        for session in self.paused():
            session.is_paused = session.is_waiting = False
        return list(self._by_proc)

    def paused(self) -> list[Session[P]]:
        """Return the paused sessions by name and rank."""
        found = [each for each in self._all() if each.is_paused]
        return sorted(found, key=lambda each: (each.pause.actor, each.pause.mesh, each.pause.rank))

    def listing(self) -> list[Pause]:
        """Return the pauses. Where meshes share a name, each gets its id as a suffix."""
        pauses = [Pause.FromString(each.pause.SerializeToString()) for each in self.paused()]
        uses = collections.Counter(name for name, _ in {(p.actor, p.mesh) for p in pauses})
        for pause in pauses:
            if uses[pause.actor] > 1:
                pause.actor = _full_name(pause)
        return pauses

    def select(self, actor: str, criteria: Sequence[Criterion]) -> list[Session[P]]:
        """Return the paused sessions that match, or raise `SessionNotFoundError` if none does."""
        members = self._members(actor)
        dimensions = list(members[0].pause.dimensions)
        for criterion in criteria:
            if criterion.dimension and criterion.dimension not in dimensions:
                raise SessionNotFoundError(
                    f"{actor!r} has no dimension {criterion.dimension!r}; it has {dimensions}"
                )
        chosen = [each for each in members if all(_meets(each.pause, c) for c in criteria)]
        if not chosen:
            ranks = name_ranks(each.pause.rank for each in members)
            raise SessionNotFoundError(f"no such rank of {actor!r} is paused, only {ranks}")
        return chosen

    def find(self, actor: str, rank: int) -> Session[P]:
        """Return the paused session of a rank: the oldest, if it has several threads paused."""
        members = self._members(actor)
        if found := [each for each in members if each.pause.rank == rank]:
            return found[0]
        ranks = name_ranks(each.pause.rank for each in members)
        raise SessionNotFoundError(f"rank {rank} of {actor!r} is not paused, only {ranks}")

    def _all(self) -> Iterable[Session[P]]:
        return (each for sessions in self._by_proc.values() for each in sessions.values())

    def _members(self, actor: str) -> list[Session[P]]:
        found = [s for s in self.paused() if actor in (s.pause.actor, _full_name(s.pause))]
        if len({each.pause.mesh for each in found}) == 1:
            return found
        if names := ", ".join(dict.fromkeys(pause.actor for pause in self.listing())):
            problem = "several paused meshes are" if found else "no paused mesh is"
            raise SessionNotFoundError(f"{problem} called {actor!r}; choose from {names}")
        raise SessionNotFoundError("no actor is paused")

    def _on_prompt(self, proc: P, number: int, prompt: Prompt) -> Pause | None:
        sessions = self._by_proc.setdefault(proc, {})
        session = sessions.setdefault(number, Session(proc, number, prompt))
        mesh = prompt.pause.mesh
        is_known = any(
            each.pause.mesh == mesh and (each.is_paused or each.listeners) for each in self._all()
        )
        session.prompt, session.is_paused, session.is_waiting = prompt, True, not prompt.has_editor
        if prompt.has_editor:
            session.notify(DebuggerAttachResponse(ending=HAS_EDITOR))
            return None
        session.notify(DebuggerAttachResponse(prompt=prompt.text))
        return None if is_known else prompt.pause


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 7"."""
    unique = set(ranks)
    firsts = sorted(rank for rank in unique if rank - 1 not in unique)
    lasts = sorted(rank for rank in unique if rank + 1 not in unique)
    runs = (f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return f"{'rank' if len(unique) == 1 else 'ranks'} {', '.join(runs)}"


def _end(session: Session[P], ending: str) -> None:
    session.is_paused = session.is_waiting = False
    session.notify(DebuggerAttachResponse(ending=ending))


def _full_name(pause: Pause) -> str:
    return f"{pause.actor}.{pause.mesh}"


def _meets(pause: Pause, criterion: Criterion) -> bool:
    number = pause.coordinates[criterion.dimension] if criterion.dimension else pause.rank
    return any(_holds(stride, number) for stride in criterion.strides)


def _holds(stride: Stride, number: int) -> bool:
    stop = stride.stop if stride.HasField("stop") else number + 1
    return number in range(stride.start, stop, stride.step or 1)
