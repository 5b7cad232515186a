"""Cuts a step into the chunks that pass through a host agent, between a proc and a socket."""

from collections.abc import Iterator

from mesh_server.model.limits import MIB

CHUNK = MIB // 2
"""Small enough to be still in the processor's cache when it is copied the second time."""


def chunks(offset: int, size: int, length: int = CHUNK) -> Iterator[tuple[int, memoryview]]:
    """Yield each chunk's offset, and room for it. All share that room. An empty step has one."""
    room = memoryview(bytearray(min(size, length)))
    for done in range(0, size or 1, length):
        yield offset + done, room[: size - done]
