"""A link whose two ends are in one process."""

import asyncio

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link


class Loopback(Link):
    """A proc's link to itself. Frames go through the loop, like those from anywhere else."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Have the loop deliver the frame."""
        if not self.closed:
            self._loop.call_soon_threadsafe(self._deliver, frame, segment)

    def _deliver(self, frame: bytes, segment: Segment | None) -> None:
        self.receiver.on_frame(Frame.FromString(frame), segment)

    def connect(self, address: str) -> None:
        """Do nothing: there is no other end to dial."""

    @property
    def flushed(self) -> bool:
        """Always true: nothing needs to leave the process."""
        return True

    def _release(self) -> None:
        pass
