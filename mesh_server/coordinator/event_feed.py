"""The buffer behind `Supervision.Watch`: a stream that many clients read, in bounded memory."""

import collections
import itertools
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from mesh_server.coordinator.condition import Condition
from mesh_server.model.limits import CHUNK

Item = TypeVar("Item", bound=Message)

_OVERHEAD = 512  # Bytes that an item takes in memory beyond its encoding.


class EventFeed(Generic[Item]):
    """Keeps the latest `capacity` bytes. A reader that falls behind is told how much it missed."""

    def __init__(self, capacity: int) -> None:
        self._free_bytes = capacity
        self._items: collections.deque[tuple[Item, int]] = collections.deque()
        self.end = 0
        """The position that the next item will have."""
        self._changed = Condition()
        self._closed = False

    def append(self, item: Item) -> None:
        """Add an item, and drop the oldest if there is no room."""
        size = item.ByteSize() + _OVERHEAD
        self._items.append((item, size))
        self._free_bytes -= size
        while self._free_bytes < 0 and len(self._items) > 1:
            self._free_bytes += self._items.popleft()[1]
        self.end += 1
        self._changed.notify_all()

    def close(self) -> None:
        """End each reader's stream, once it has read everything."""
        self._closed = True
        self._changed.notify_all()

    async def read(self, position: int) -> AsyncIterator[tuple[list[Item], int]]:
        """Yield the items from `position` on in batches, each with the count skipped before it."""
        while position < self.end or not self._closed:
            if position == self.end:
                await self._changed.wait()
                continue
            skipped = max(0, self.end - len(self._items) - position)
            batch = self._batch(self.end - position - skipped)
            position += skipped + len(batch)
            yield batch, skipped

    def _batch(self, unread: int) -> list[Item]:
        newest_first = list(itertools.islice(reversed(self._items), unread))
        batch, total = [], 0
        while newest_first and total < CHUNK:
            item, size = newest_first.pop()
            batch.append(item)
            total += size
        return batch
