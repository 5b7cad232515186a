"""Bundles the replies of one host's procs, so that a mesh call returns one frame per host."""

from collections.abc import Callable

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_BUNDLE, FRAME_KIND_RESULT, Frame
from mesh_server.model.clock import Clock, Timer
from mesh_server.model.limits import CHUNK

LINGER_SECONDS = 0.05
"""How long a reply waits for the others. Short, so that a timeout names only the silent ranks."""

_MOST_OPEN = 65536  # Calls of one caller. Those that never get a reply must not pile up.

Caller = tuple[int, int, int]
"""The mesh, rank and generation of the proc that made a call."""


class _Gather:
    def __init__(self, expected: int) -> None:
        self.expected = expected
        self.held: list[Frame] = []
        self.size = 0
        self.timer: Timer | None = None


class Gatherer:
    """Holds the RESULT frames of a mesh call, and sends them as one BUNDLE.

    Any other frame for the same caller first releases what is held, so that order is kept.
    """

    def __init__(self, clock: Clock, send: Callable[[Frame], None]) -> None:
        self._clock = clock
        self._send = send
        self._open: dict[Caller, dict[int, _Gather]] = {}
        self._holding: dict[Caller, dict[_Gather, None]] = {}

    def expect(self, call: Frame, replies: int) -> None:
        """Note that `replies` procs of this host were given a call."""
        source = call.source
        calls = self._open.setdefault((source.mesh, source.rank, source.generation), {})
        calls[call.call_id] = _Gather(replies)
        if len(calls) > _MOST_OPEN:
            del calls[next(iter(calls))]

    def hold(self, frame: Frame) -> bool:
        """Hold an outgoing frame for a bundle, or return False if it must be sent at once."""
        if not self._open and not self._holding:
            return False
        caller = frame.proc_mesh, frame.ranks.offset, frame.generation
        gather = self._count(caller, frame.call_id) if not frame.sequence else None
        if gather is None or frame.kind != FRAME_KIND_RESULT or frame.segment_size:
            self._release_all(caller)
            return False
        gather.held.append(frame)
        gather.size += len(frame.payload)
        self._holding.setdefault(caller, {})[gather] = None
        if not gather.expected or gather.size >= CHUNK:
            self._release(caller, gather)
        elif gather.timer is None:
            gather.timer = self._clock.call_later(
                LINGER_SECONDS, lambda: self._release(caller, gather)
            )
        return True

    def reset(self) -> None:
        """Send all that is held, and bundle no more for the calls under way."""
        for caller in list(self._holding):
            self._release_all(caller)
        self._open.clear()

    def _count(self, caller: Caller, call_id: int) -> _Gather | None:
        calls = self._open.get(caller, {})
        if gather := calls.get(call_id):
            gather.expected -= 1
            if not gather.expected:
                del calls[call_id]
                if not calls:
                    del self._open[caller]
        return gather

    def _release_all(self, caller: Caller) -> None:
        for gather in list(self._holding.get(caller, ())):
            self._release(caller, gather)

    def _release(self, caller: Caller, gather: _Gather) -> None:
        del self._holding[caller][gather]
        if not self._holding[caller]:
            del self._holding[caller]
        if gather.timer:
            gather.timer.cancel()
        held, gather.held, gather.size, gather.timer = gather.held, [], 0, None
        first = held[0]
        bundle = Frame(
            kind=FRAME_KIND_BUNDLE,
            generation=first.generation,
            proc_mesh=first.proc_mesh,
            ranks=first.ranks,
            source=first.source,
            hosts=first.hosts,
        )
        for each in held:
            bundle.parts.add(
                kind=each.kind, call_id=each.call_id, rank=each.rank, payload=each.payload
            )
        self._send(bundle)
