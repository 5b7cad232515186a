"""Folds a line that several ranks write into one line that names them all. It does no I/O."""

import collections
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence

from mesh_server.model.clock import Clock, Timer
from mesh_server.model.limits import MIB

LINES_PER_SECOND = 50_000
"""Output beyond this rate passes unfolded, which bounds the time that folding takes."""

_HELD_LINES = 50_000
_HELD_BYTES = 4 * MIB
_RUN_BYTES = 64 << 10

Ranks = tuple[int, ...]
Show = Callable[[Ranks, bytes, int], object]
"""Takes the ranks, what they wrote, and the count of lines that were skipped before it."""


class LineFolder:
    """Buffers one mesh's stdout or stderr for a window, then shows each line with all its ranks.

    Every rank's text comes out whole and in its own order, repeats included.
    """

    def __init__(self, clock: Clock, window: float, show: Show) -> None:
        self._clock = clock
        self._window = window
        self._show = show
        self._timer: Timer | None = None
        self._held: dict[int, bytearray] = {}
        self._lines = self._bytes = 0
        self._in_mid_line: set[int] = set()
        self._allowance, self._allowed_at = float(LINES_PER_SECOND), clock.time()

    def add(self, rank: int, data: bytes, skipped: int = 0) -> None:
        """Add what a rank wrote. `skipped` lines of its output were dropped just before `data`."""
        lines = data.count(b"\n")
        if skipped or not self._is_within_rate(lines):
            if rank in self._held:
                self.flush()
            self._pass(rank, data, skipped)
            return
        if rank in self._in_mid_line:  # The start of the line has been shown, so its rest is due.
            end = data.find(b"\n") + 1 or len(data)
            self._pass(rank, data[:end])
            data = data[end:]
        if data:
            self._hold(rank, data, lines)

    def flush(self) -> None:
        """End the window now."""
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, {}, None
        self._lines = self._bytes = 0
        lines = {rank: bytes(data).split(b"\n") for rank, data in held.items()}
        unfinished = {rank: each.pop() for rank, each in lines.items()}
        for ranks, data in _runs(_fold(lines)):
            self._show(ranks, data, 0)
        for rank, data in unfinished.items():
            if data:
                self._pass(rank, data)

    def _hold(self, rank: int, data: bytes, lines: int) -> None:
        self._held.setdefault(rank, bytearray()).extend(data)
        self._lines += lines
        self._bytes += len(data)
        if self._lines >= _HELD_LINES or self._bytes >= _HELD_BYTES:
            self.flush()
        elif self._timer is None:
            self._timer = self._clock.call_later(self._window, self.flush)

    def _pass(self, rank: int, data: bytes, skipped: int = 0) -> None:
        if data.endswith(b"\n"):
            self._in_mid_line.discard(rank)
        else:
            self._in_mid_line.add(rank)
        self._show((rank,), data, skipped)

    def _is_within_rate(self, lines: int) -> bool:
        now = self._clock.time()
        earned, self._allowed_at = (now - self._allowed_at) * LINES_PER_SECOND, now
        self._allowance = min(LINES_PER_SECOND, self._allowance + earned)
        if lines > self._allowance:
            return False
        self._allowance -= lines
        return True


def _fold(lines: Mapping[int, Sequence[bytes]]) -> Iterator[tuple[Ranks, bytes]]:
    """Merge the ranks' lines. The nth time that one writes a line matches the others' nth time.

    A line is due when all that wrote it have reached it. If ranks disagree on the order, so that
    none is due, one is shown for the ranks that have reached it.
    """
    numbers: dict[tuple[bytes, int], int] = {}
    remaining = {rank: _numbered(each, numbers) for rank, each in lines.items()}
    texts = [line for line, _ in numbers]
    absent = collections.Counter(number for sequence in remaining.values() for number in sequence)
    reached: dict[int, list[int]] = {}
    due: list[int] = []
    moving = list(remaining)
    while True:
        for rank in moving:
            if sequence := remaining[rank]:
                number = sequence.pop()
                reached.setdefault(number, []).append(rank)
                absent[number] -= 1
                if not absent[number]:
                    heapq.heappush(due, number)
        if not reached:
            return
        number = heapq.heappop(due) if due else next(iter(reached))
        moving = reached.pop(number)
        yield tuple(sorted(moving)), texts[number]


def _numbered(lines: Sequence[bytes], numbers: dict[tuple[bytes, int], int]) -> list[int]:
    """Return the ids of one rank's lines, last first. `numbers` gains an id for each new line."""
    times: dict[bytes, int] = {}
    sequence = []
    for line in lines:
        times[line] = nth = times.get(line, 0) + 1
        sequence.append(numbers.setdefault((line, nth), len(numbers)))
    return sequence[::-1]


def _runs(folded: Iterator[tuple[Ranks, bytes]]) -> Iterator[tuple[Ranks, bytes]]:
    """Join neighbouring lines of the same ranks."""
    current: Ranks = ()
    run = bytearray()
    for ranks, line in folded:
        if run and (ranks != current or len(run) >= _RUN_BYTES):
            yield current, bytes(run)
            run.clear()
        current = ranks
        run += line + b"\n"
    if run:
        yield current, bytes(run)
