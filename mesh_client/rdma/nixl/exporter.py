"""The owner's side: registers buffers' own memory with the NIXL agent that serves a process."""

import collections
import marshal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.nixl.agent import Agent, extents_of, library
from mesh_client.rdma.regions import Region
from mesh_server.transport.bulk.exports import Export
from mesh_server.transport.bulk.layout import Layout

_GRACE_SECONDS = 3.0  # How long a drop waits for transfers to finish, before it cuts them off.


class Description(NamedTuple):
    """What another proc needs to reach a buffer through NIXL."""

    agent: str
    metadata: list[bytes]
    layout: bytes

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read what `pack` gave in another process of the job."""
        return cls(*marshal.loads(data))

    def pack(self) -> bytes:
        """Return it as bytes."""
        return marshal.dumps(tuple(self))


class _Exporter:
    """The agent that serves this process's buffers. Hold `lock` for each call."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._agent: Agent | None = None
        self._exports: dict[Export, Layout] = {}
        self._uses: collections.Counter[object] = collections.Counter()
        """Buffers share the registration of a stretch, as NIXL could not tell two apart."""

    def add(self, export: Export, layout: Layout) -> None:
        """Serve some memory, and write its description."""
        agent = self._agent = self._agent or Agent()
        extents = extents_of(layout)
        agent.register([each for each in extents if each not in self._uses])
        self._uses.update(extents)
        self._exports[export] = layout
        export.describe(Description(agent.name, agent.metadata(extents), layout.pack()).pack())

    def remove(self, export: Export) -> None:
        """Stop serving some memory. Afterwards no operation of any agent touches it."""
        layout = self._exports.pop(export, None)
        if layout and self._agent and export.is_in_use():
            self._replace(self._agent)
        elif layout and self._agent:
            extents = extents_of(layout)
            self._uses -= collections.Counter(extents)
            self._agent.deregister([each for each in extents if each not in self._uses])
        export.remove()

    def _replace(self, old: Agent) -> None:
        """Cut off a transfer whose proc is dead or frozen. Others go on with the new agent."""
        exports, self._exports, self._agent = self._exports, {}, None
        self._uses.clear()
        try:
            for export, layout in exports.items():
                self.add(export, layout)
        finally:
            old.close()


_exporter = _Exporter()


class ExportedMemory(LocalMemory):
    """Registered memory that NIXL serves too."""

    def __init__(self, regions: Sequence[Region]) -> None:
        library()
        super().__init__(regions)
        self._export: Export | None = None
        self._cut_off_at: float | None = None

    def export(self, registration: Path) -> None:
        """Serve it, as the buffer whose file is `registration`."""
        self.synchronize()
        with _exporter.lock:
            if self.regions:  # Its actor may have ended already.
                self._export = Export(registration)
                _exporter.add(self._export, self.layout)

    def release(self) -> bool:
        self._cut_off_at = self._cut_off_at or time.monotonic() + _GRACE_SECONDS
        if self._export and self._export.is_in_use() and time.monotonic() < self._cut_off_at:
            return False
        if not _exporter.lock.acquire(blocking=False):
            return False
        try:
            if self._export:
                _exporter.remove(self._export)
            return super().release()
        finally:
            _exporter.lock.release()
