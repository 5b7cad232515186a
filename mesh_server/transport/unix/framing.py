"""The framing of a Unix link: each frame follows its length, as a 32-bit number."""

import struct

from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import MAX_FRAME

LENGTH = struct.Struct("<I")


def split(data: bytes) -> tuple[list[bytes], int]:
    """Return the whole frames that `data` starts with, and how many bytes they take."""
    frames, start, size = [], 0, len(data)
    while size - start >= 4:
        end = start + 4 + LENGTH.unpack_from(data, start)[0]
        if end > size:
            break
        frames.append(data[start + 4 : end])
        start = end
    return frames, start


class Splitter:
    """Cuts a stream into frames, wherever its reads end."""

    def __init__(self) -> None:
        self.partial: list[bytes] = []
        """The pieces of the next frame that have been read."""
        self._missing = 0

    def feed(self, data: bytes) -> list[bytes]:
        """Return the frames that `data` completes. `ProtocolError` if one is too large."""
        if self.partial:
            self.partial.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self.partial)
            self.partial.clear()
        frames, used = split(data)
        if used < len(data):
            self._keep(data[used:])
        return frames

    def _keep(self, beginning: bytes) -> None:
        size = LENGTH.unpack_from(beginning)[0] if len(beginning) >= 4 else 0
        if size > MAX_FRAME:
            raise ProtocolError(f"a frame of {size} bytes is past the limit of {MAX_FRAME}")
        self.partial.append(beginning)
        self._missing = 4 + size - len(beginning)
