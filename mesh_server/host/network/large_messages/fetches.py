"""A receiving host's part: it fetches each offered segment, from the first source that works."""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable, Hashable

from mesh_api.v1.bulk_pb2 import PURPOSE_MESSAGES, SegmentPart, SegmentRequest
from mesh_api.v1.endpoints_pb2 import TRANSFER_STEP_FETCHED, Frame, Transfer
from mesh_server.host.network.bulk.handshake import HANDSHAKE_BYTES
from mesh_server.host.network.bulk.network import BulkNetwork, BulkUnavailableError
from mesh_server.host.network.held_frames import PendingSegment
from mesh_server.host.network.large_messages.chunks import ChunkFetcher
from mesh_server.host.network.large_messages.incoming import Incoming
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler, Tasks

MOST_FETCHES = 64
"""Segments that one host fetches at a time for one job. Each takes a thread and a connection."""

_MOST_ALIKE = 2  # One arrives while the next is asked for.
_ORIGIN_ATTEMPTS = 3  # That bring no byte, before the link is used.
_IMPOSSIBLE_SIZE = 1 << 50

Key = tuple[int, int]
"""An origin, and the id of one of its offers."""


class Fetches:
    """The segments that are offered to this host. But for `find`, use it on the loop.

    A fetch that breaks resumes where it was: from the same host while that makes progress, then
    from the next, and at last over the link to the origin. So it ends only when the segment is
    complete, there is no memory for it, or the origin has left the job.
    """

    def __init__(
        self, host: int, bulk: BulkNetwork, link_to: Callable[[int], Link], on_error: ErrorHandler
    ) -> None:
        self._host = host
        self._bulk = bulk
        self._link_to = link_to
        self._tasks = Tasks(on_error)
        self._running: dict[Key, tuple[asyncio.Task[None], PendingSegment]] = {}
        self._kept: dict[Key, Incoming] = {}
        """The segments that other hosts may fetch from this one."""
        self._kept_changed = threading.Condition()
        self._is_closed = False
        self._chunks: dict[int, ChunkFetcher] = {}
        self._slots = asyncio.Semaphore(MOST_FETCHES)
        self._queues: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = (
            weakref.WeakValueDictionary()
        )

    def on_offer(self, frame: Frame) -> PendingSegment:
        """Begin to fetch a frame's segment, and make the frame what its sender had sent."""
        offer, origin = frame.transfer, frame.source_host
        key = origin, offer.id
        if not 0 < offer.size <= _IMPOSSIBLE_SIZE:
            raise ProtocolError(f"no machine can have sent a segment of {offer.size} bytes")
        if key in self._running or key in self._kept:
            raise ProtocolError("a segment was offered twice")
        incoming, pending = Incoming(origin, offer.id, offer.size), PendingSegment()
        if offer.keep:
            with self._kept_changed:
                self._kept[key] = incoming
                self._kept_changed.notify_all()
        queue = self._queues.setdefault(_queue_of(frame), asyncio.Semaphore(_MOST_ALIKE))
        task = self._tasks.start(self._fetch(incoming, list(offer.relays), queue, pending))
        self._running[key] = task, pending
        frame.segment_size = offer.size
        frame.ClearField("transfer")
        return pending

    def on_chunk(self, origin: int, chunk: Transfer, data: bytes) -> None:
        """Take a chunk that came over the link."""
        self._chunk_fetcher(origin).on_chunk(chunk, data)

    def on_release(self, key: Key) -> None:
        """Let go of a segment that no host will fetch from this one any more."""
        if incoming := self._kept.pop(key, None):
            incoming.fail()

    def find(self, key: Key, timeout: float) -> Incoming | None:
        """Return a segment to pass on, whose offer may still be on its way. Not for the loop."""
        with self._kept_changed:
            self._kept_changed.wait_for(lambda: key in self._kept or self._is_closed, timeout)
            return self._kept.get(key)

    def drop(self, origin: int) -> None:
        """Give up the segments of a host that has left the job."""
        self._chunks.pop(origin, None)
        for key in [key for key in self._kept if key[0] == origin]:
            self.on_release(key)
        for key in [key for key in self._running if key[0] == origin]:
            task, pending = self._running.pop(key)
            task.cancel()
            pending.settle(None, is_abandoned=True)

    async def close(self) -> None:
        """Give up every segment."""
        with self._kept_changed:
            self._is_closed = True
            self._kept_changed.notify_all()
        for origin in {origin for origin, _ in [*self._kept, *self._running]}:
            self.drop(origin)
        await self._tasks.close()

    async def _fetch(
        self,
        incoming: Incoming,
        relays: list[int],
        queue: asyncio.Semaphore,
        pending: PendingSegment,
    ) -> None:
        origin, segment = incoming.origin, None
        try:
            async with queue, self._slots:
                for host in [*relays, origin]:
                    incoming.has_other_sources = host != origin
                    await self._fetch_from(host, incoming)
                if incoming.remaining:
                    await self._chunk_fetcher(origin).fetch(incoming)
            segment = incoming.finish()
        except MemoryError:
            pass
        finally:
            if segment is None:
                incoming.fail()
        del self._running[origin, incoming.id]
        pending.settle(segment)
        self._tell(origin, Transfer(step=TRANSFER_STEP_FETCHED, id=incoming.id))

    async def _fetch_from(self, host: int, incoming: Incoming) -> None:
        """Fetch as much as one host gives over bulk connections."""
        attempts = _ORIGIN_ATTEMPTS if host == incoming.origin else 1
        while attempts and incoming.remaining and self._bulk.may_reach(host):
            before = incoming.received
            try:
                await self._bulk.run(functools.partial(self._receive, host, incoming))
            except BulkUnavailableError:
                return
            except (OSError, ProtocolError):
                attempts -= incoming.received == before

    def _receive(self, host: int, incoming: Incoming) -> None:
        request = SegmentRequest(origin=incoming.origin, id=incoming.id, offset=incoming.received)
        with self._bulk.request(host, PURPOSE_MESSAGES) as connection:
            connection.send_message(request)
            while incoming.remaining:
                left = connection.receive_message(SegmentPart, HANDSHAKE_BYTES).size
                if left > incoming.remaining:
                    raise ProtocolError("more bytes came than the segment has")
                while left:
                    left -= incoming.fill(connection.receive_some, left)

    def _chunk_fetcher(self, origin: int) -> ChunkFetcher:
        if origin not in self._chunks:
            self._chunks[origin] = ChunkFetcher(functools.partial(self._tell, origin))
        return self._chunks[origin]

    def _tell(self, origin: int, step: Transfer) -> None:
        self._link_to(origin).send(Frame(source_host=self._host, transfer=step).SerializeToString())


def _queue_of(frame: Frame) -> Hashable:
    """Return what the segments that are fetched one after another share.

    Fetched side by side, the first would come as late as the last. A reply does not name its actor,
    so its size keeps it from waiting behind another actor's much larger ones.
    """
    source, magnitude = frame.source, frame.transfer.size.bit_length()
    receiver = frame.proc_mesh, frame.ranks.offset, frame.actor_mesh
    return source.mesh, source.rank, receiver, magnitude
