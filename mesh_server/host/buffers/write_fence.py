"""Keeps a write that was given up from landing after the attempt that replaced it."""

import contextlib
import threading
from collections.abc import Iterator

from mesh_api.v1.memory_pb2 import OPERATION_WRITE, ApplyRequest
from mesh_server.model.errors import RefusedError, UnreachableError
from mesh_server.model.recent import Recent

_REMEMBERED = 4096  # Only writes that were repeated count.


class WriteFence:
    """Admits the attempts at a write one at a time, and none after a later one. Thread-safe.

    The bytes of an attempt may lie in a socket long after its sender has seen the connection break.
    By then the sender may have repeated the write, finished it, and written something else.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: Recent[int, int] = Recent(_REMEMBERED)
        self._copying: set[int] = set()

    @contextlib.contextmanager
    def admitted(self, request: ApplyRequest) -> Iterator[None]:
        """Run a copy of `request`. `UnreachableError` asks its sender to try once more."""
        if request.operation != OPERATION_WRITE or not (write := request.transfer_id):
            yield
            return
        with self._lock:
            if request.attempt < self._latest.get(write, 0):
                raise RefusedError("the write has been tried again")
            if request.attempt:
                self._latest[write] = request.attempt
            if write in self._copying:
                raise UnreachableError("an earlier attempt at the write is still being copied")
            self._copying.add(write)
        try:
            yield
        finally:
            self._copying.discard(write)
