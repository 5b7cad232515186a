"""The room through which bytes pass in a host agent, between a proc's memory and a socket."""

import contextlib
import mmap
from collections.abc import Iterator

from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.bulk.registrations import MAX_STEP

MAX_BULK_STEP = 32 * MIB
"""The most that one request on a bulk connection moves."""

_MAX_SPARE = 4


class Room:
    """Memory for one chunk at a time. Its pages take up memory only once they have been used."""

    def __init__(self) -> None:
        self._view = memoryview(mmap.mmap(-1, MAX_STEP, mmap.MAP_PRIVATE))
        self.layout = Layout.of_view(self._view)

    def chunks(self, offset: int, size: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the offset of each chunk of a step, and the room for it. An empty step has one."""
        for done in range(0, size or 1, len(self._view)):
            yield offset + done, self._view[: size - done]


_spare: list[Room] = []


@contextlib.contextmanager
def borrowed_room() -> Iterator[Room]:
    """Lend the block a room that has been used before, if there is one. Any thread may ask."""
    try:
        room = _spare.pop()
    except IndexError:
        room = Room()
    try:
        yield room
    finally:
        if len(_spare) < _MAX_SPARE:
            _spare.append(room)
