"""Fetches segments in chunks over the link to their origin, where no bulk connection can be had."""

import asyncio
import collections
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from mesh_api.v1.endpoints_pb2 import TRANSFER_STEP_ASK, Transfer
from mesh_server.host.network.bulk.pacing import Pacer
from mesh_server.host.network.large_messages.incoming import Incoming
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import CHUNK
from mesh_server.transport import tasks

_MOST_IN_FLIGHT = 16 * CHUNK


@dataclass
class _Fetch:
    incoming: Incoming
    asked_through: int
    done: asyncio.Future[None]


class ChunkFetcher:
    """Asks one origin for chunks, of each segment in turn. Use it on the loop.

    It asks for no more than the link carries in a moment, so the frames behind them wait little.
    """

    def __init__(self, ask: Callable[[Transfer], None]) -> None:
        self._ask = ask
        self._turns: collections.deque[_Fetch] = collections.deque()
        self._asked: collections.deque[tuple[_Fetch, Transfer, float]] = collections.deque()
        self._pacer = Pacer()
        self._in_flight = 0
        self._received = 0
        self._round_trip = math.inf

    async def fetch(self, incoming: Incoming) -> None:
        """Fetch the rest of a segment. Raises `MemoryError` as `Incoming.fill` does."""
        fetch = _Fetch(incoming, incoming.received, asyncio.get_running_loop().create_future())
        self._turns.append(fetch)
        self._ask_for_more()
        await fetch.done

    def on_chunk(self, chunk: Transfer, data: bytes) -> None:
        """Take the answer to the oldest ask."""
        if not self._asked:
            raise ProtocolError("a chunk came that was not asked for")
        fetch, ask, asked_at = self._asked.popleft()
        if (chunk.id, chunk.offset, len(data)) != (ask.id, ask.offset, ask.size):
            raise ProtocolError("a chunk came that is not the one asked for")
        self._in_flight -= len(data)
        self._received += len(data)
        self._round_trip = min(self._round_trip, time.monotonic() - asked_at)

        def copy(room: memoryview) -> int:
            room[:] = data
            return len(data)

        try:
            if not fetch.done.done():
                fetch.incoming.fill(copy, len(data))
        except MemoryError as error:
            fetch.done.set_exception(MemoryError(str(error)))
        if not fetch.incoming.remaining:
            tasks.finish(fetch.done)
        self._ask_for_more()

    def _ask_for_more(self) -> None:
        now = time.monotonic()
        room = self._pacer.room(
            now,
            acknowledged=self._received,
            in_flight=self._in_flight,
            round_trip=self._round_trip if self._received else 0,
            segment=0,
        )
        # Many small chunks would cost more than few large ones, so wait until there is more room.
        if room < min(CHUNK, self._in_flight // 2):
            return
        while self._turns and room > 0 and self._in_flight < _MOST_IN_FLIGHT:
            if (fetch := self._turns.popleft()).done.done():
                continue
            incoming, offset = fetch.incoming, fetch.asked_through
            size = min(room, CHUNK, incoming.size - offset)
            ask = Transfer(step=TRANSFER_STEP_ASK, id=incoming.id, offset=offset, size=size)
            self._asked.append((fetch, ask, now))
            self._ask(ask)
            fetch.asked_through += size
            self._in_flight += size
            room -= size
            if fetch.asked_through < incoming.size:
                self._turns.append(fetch)
            if room < CHUNK and size == CHUNK:
                break
