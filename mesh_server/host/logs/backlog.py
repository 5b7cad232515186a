"""Output that waits for a reader, in bounded memory. No I/O happens here."""

import collections
import heapq
import itertools
import time
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

Source = TypeVar("Source", bound=Hashable)

_OVERHEAD = 256  # Bytes that an entry takes in memory beyond its data.
_MERGED = 32 << 10


class Entry(NamedTuple, Generic[Source]):
    """Bytes of one source, and how many of its lines were dropped just before them."""

    number: int
    source: Source
    data: bytes
    skipped: int
    time: float


class _Queue(Generic[Source]):
    def __init__(self) -> None:
        self.entries: collections.deque[Entry[Source]] = collections.deque()
        self.size = 0
        self.has_overflowed = False

    def pop(self) -> Entry[Source]:
        entry = self.entries.popleft()
        self.size -= len(entry.data) + _OVERHEAD
        return entry

    def drop_oldest(self) -> None:
        """Drop the oldest entry or, if it is the only one, its first half."""
        self.has_overflowed = True
        oldest = self.pop()
        lost = oldest.data
        if self.entries:
            following = self.pop()
        elif len(lost) > _OVERHEAD:
            cut = lost.find(b"\n", len(lost) // 2, -1) + 1 or len(lost) // 2
            lost, following = lost[:cut], oldest._replace(data=lost[cut:], skipped=0)
        else:
            return
        # A line of which only a part is lost counts as one, however many pieces that part had.
        skipped = oldest.skipped + lost.count(b"\n") or 1
        self.entries.appendleft(following._replace(skipped=following.skipped + skipped))
        self.size += len(following.data) + _OVERHEAD


class Backlog(Generic[Source]):
    """Holds `capacity` bytes. Beyond that, the sources that hold most lose their oldest lines.

    So a flood displaces only itself, and the latest lines of every source stay. With `merge`,
    small writes of a source are joined, at the price of their order among other sources.
    """

    def __init__(self, capacity: int, *, merge: bool = False) -> None:
        self._capacity = capacity
        self._merge = merge
        self._queues: collections.OrderedDict[Source, _Queue[Source]] = collections.OrderedDict()
        self._numbers = itertools.count()
        self.size = 0

    def add(self, source: Source, data: bytes, skipped: int = 0) -> None:
        """Queue bytes that came after a gap of `skipped` lines."""
        queue = self._queues.get(source) or self._queues.setdefault(source, _Queue())
        entries, growth = queue.entries, len(data)
        if self._merge and entries and not skipped and len(entries[-1].data) < _MERGED:
            entries[-1] = entries[-1]._replace(data=entries[-1].data + data)
        else:
            entries.append(Entry(next(self._numbers), source, data, skipped, time.time()))
            growth += _OVERHEAD
        queue.size += growth
        self.size += growth
        if self.size > self._capacity:
            self._shrink()

    def take(self, budget: int, overhead: int = _OVERHEAD) -> list[Entry[Source]]:
        """Remove about `budget` bytes, from each source in turn, and return them oldest first."""
        taken = []
        while self._queues and budget > 0:
            source, queue = self._queues.popitem(last=False)
            taken.append(entry := queue.pop())
            self.size -= len(entry.data) + _OVERHEAD
            budget -= len(entry.data) + overhead
            if queue.entries:
                self._queues[source] = queue
        return sorted(taken)

    def take_oldest(self, budget: int) -> list[Entry[Source]]:
        """Remove and return about `budget` bytes, strictly in the order in which they came."""
        queues = list(self._queues.items())
        oldest = [(queue.entries[0].number, index) for index, (_, queue) in enumerate(queues)]
        heapq.heapify(oldest)
        taken, goal = [], self.size - budget
        while oldest and self.size > goal:
            index = heapq.heappop(oldest)[1]
            source, queue = queues[index]
            taken.append(queue.pop())
            self.size -= len(taken[-1].data) + _OVERHEAD
            if queue.entries:
                heapq.heappush(oldest, (queue.entries[0].number, index))
            else:
                del self._queues[source]
        return taken

    def take_source(self, source: Source, tail: int) -> list[Entry[Source]]:
        """Remove one source. Return all of it, or `tail` bytes if it is losing lines anyway."""
        queue = self._queues.pop(source, None) or _Queue()
        self.size -= queue.size
        while queue.has_overflowed and queue.size > tail:
            queue.drop_oldest()
        return list(queue.entries)

    def entries(self) -> list[Entry[Source]]:
        """Return all that is held, oldest first."""
        return sorted(entry for queue in self._queues.values() for entry in queue.entries)

    def sources(self) -> list[Source]:
        """Return the sources of which anything is held."""
        return list(self._queues)

    def _shrink(self) -> None:
        """Free a sixteenth of the room, so that the search for the largest sources is rare."""
        queues = list(self._queues.items())
        largest = [(-queue.size, index) for index, (_, queue) in enumerate(queues)]
        heapq.heapify(largest)
        while self.size > self._capacity - self._capacity // 16:
            negated, index = heapq.heappop(largest)
            source, queue = queues[index]
            queue.drop_oldest()
            self.size += negated + queue.size
            if queue.entries:
                heapq.heappush(largest, (-queue.size, index))
            else:
                del self._queues[source]
