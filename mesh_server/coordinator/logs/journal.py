"""The job's output: what is kept of it, and what waits for each reader."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import NamedTuple

from mesh_api.v1.logs_pb2 import Output, Writing
from mesh_server.coordinator.logs.folding import LineFolder, Ranks
from mesh_server.coordinator.state.records import ProcMeshRecord, ProcRecord
from mesh_server.coordinator.state.teardown import when_ended
from mesh_server.host.logs.backlog import Backlog, Entry
from mesh_server.host.logs.output import BACKLOG_BYTES
from mesh_server.model.clock import Clock

_BATCH_BYTES = 128 << 10
_PAUSE_SECONDS = 0.002  # Between batches, which leaves the loop and the reader's GIL to others.


class Source(NamedTuple):
    """The origin of some output: a proc mesh, its ranks, and stdout (1) or stderr (2)."""

    mesh: int
    mesh_name: str
    ranks: Ranks
    descriptor: int


Filter = Callable[[Source], bool]


class Reader:
    """The output that one client has yet to read. It is read oldest first, as folding requires."""

    def __init__(self) -> None:
        self._backlog: Backlog[Source] = Backlog(BACKLOG_BYTES)
        self._grew = asyncio.Event()
        self._closed = False
        self.end = 0
        """How many writings have been queued."""
        self.position = 0
        """How many of them have been yielded or skipped."""

    def add(self, source: Source, data: bytes, skipped: int) -> None:
        """Queue output."""
        self._backlog.add(source, data, skipped)
        self.end += 1
        self._grew.set()

    def close(self) -> None:
        """End `batches` once all has been read."""
        self._closed = True
        self._grew.set()

    async def batches(self) -> AsyncIterator[list[Writing]]:
        """Yield the output as it comes."""
        while self._backlog.size or not self._closed:
            if entries := self._backlog.take_oldest(_BATCH_BYTES):
                self.position = entries[-1].number + 1
                yield [_writing(entry) for entry in entries]
                await asyncio.sleep(_PAUSE_SECONDS if self._backlog.size else 0)
            else:
                self._grew.clear()
                await self._grew.wait()


class Journal:
    """Keeps the latest output of every proc, and passes it on as its mesh's options say."""

    def __init__(self, clock: Clock) -> None:
        self.kept: Backlog[Source] = Backlog(BACKLOG_BYTES)
        self.forwarded = Reader()
        """The output that the controller prints."""
        self._to_guests: dict[ProcMeshRecord, Reader] = {}
        self._clock = clock
        self._followers: dict[Reader, Filter] = {}
        self._muted: set[int] = set()
        self._folders: dict[int, dict[int, LineFolder]] = {}
        self._closed = False

    def add(self, proc: ProcRecord, output: Output) -> None:
        """Record a proc's output, and queue it for the readers that want it."""
        mesh, data, skipped = proc.mesh, output.data, output.skipped
        source = Source(mesh.id, mesh.name, (proc.id.rank,), output.descriptor)
        self.kept.add(source, data, skipped)
        for reader, wants in self._followers.items():
            if wants(source):
                reader.add(source, data, skipped)
        if folder := self._folders.get(mesh.id, {}).get(output.descriptor):
            folder.add(proc.id.rank, data, skipped)
        elif mesh.id not in self._muted:
            self.forwarded_to(mesh.guest).add(source, data, skipped)

    def forwarded_to(self, guest: ProcMeshRecord | None) -> Reader:
        """Return the output that a guest prints, or with None the controller."""
        if guest is None:
            return self.forwarded
        if (reader := self._to_guests.get(guest)) is None:
            reader = self._to_guests[guest] = Reader()
            when_ended([guest], lambda: self._to_guests.pop(guest).close())
        return reader

    def configure(self, mesh: ProcMeshRecord, *, is_forwarded: bool, window: float) -> None:
        """Set whether a mesh's later output is forwarded, and its folding window in seconds."""
        if mesh.id not in self._folders:
            mesh.on_ended.append(functools.partial(self._forget, mesh.id))
        self._forget(mesh.id)
        if not is_forwarded:
            self._muted.add(mesh.id)
        self._folders[mesh.id] = {
            descriptor: LineFolder(
                self._clock, window, functools.partial(self._show, mesh, descriptor)
            )
            for descriptor in ((1, 2) if window else ())
        }

    def flush(self, mesh: int) -> None:
        """Forward the lines of a mesh that wait to be folded."""
        for folder in self._folders.get(mesh, {}).values():
            folder.flush()

    def flush_all(self) -> None:
        """Forward all lines that wait to be folded."""
        for mesh in self._folders:
            self.flush(mesh)

    def close(self) -> None:
        """End every reader's stream, after all that has been written."""
        self._closed = True
        self.flush_all()
        for reader in (self.forwarded, *self._followers):
            reader.close()

    async def read(self, wants: Filter, *, follow: bool) -> AsyncGenerator[list[Writing], None]:
        """Yield what is kept, oldest first, and with `follow` all that comes later."""
        reader = Reader()
        if follow and not self._closed:
            self._followers[reader] = wants
        else:
            reader.close()
        try:
            for batch in _batched(each for each in self.kept.entries() if wants(each.source)):
                yield batch
            async for batch in reader.batches():
                yield batch
        finally:
            self._followers.pop(reader, None)

    def _show(
        self, mesh: ProcMeshRecord, descriptor: int, ranks: Ranks, data: bytes, skipped: int
    ) -> None:
        source = Source(mesh.id, mesh.name, ranks, descriptor)
        self.forwarded_to(mesh.guest).add(source, data, skipped)

    def _forget(self, mesh: int) -> None:
        self.flush(mesh)
        self._folders.pop(mesh, None)
        self._muted.discard(mesh)


def _batched(entries: Iterable[Entry[Source]]) -> Iterator[list[Writing]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(_writing(entry))
        size += batch[-1].ByteSize()
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _writing(entry: Entry[Source]) -> Writing:
    text = entry.data.decode(errors="replace")
    return Writing(**entry.source._asdict(), text=text, skipped=entry.skipped, time=entry.time)
