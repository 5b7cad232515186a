"""Procs that run inside another proc's process. They join the job like any other."""

import asyncio
import contextlib

from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.common_pb2 import Failure
from mesh_client.actors.proc_runner import ProcRunner
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.proc import Proc
from mesh_server.agent.server import ProcServer
from mesh_server.model import failures
from mesh_server.model.ids import ProcId
from mesh_server.transport.tasks import Tasks

_FLUSH_SECONDS = 0.25


class _Guest(ProcRunner):
    is_outermost = False

    def __init__(self, landlord: Proc, me: ProcId) -> None:
        super().__init__(ThreadExecutor())
        self._server = ProcServer(landlord.job_dir, me, self)
        self._ending = asyncio.Event()
        self._is_polite = False

    def exit(self) -> None:
        self._is_polite = True
        self._ending.set()

    def abandon(self, failure: Failure | None = None) -> None:
        self._is_polite = False
        self._ending.set()

    async def live(self) -> None:
        try:
            await self._server.start()
            await self._ending.wait()
            while self._is_polite:  # Until its last answers have left, or it is evicted.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._server.flush(), _FLUSH_SECONDS)
                    break
        finally:
            await self._server.stop(failures.stopped("", "its proc has ended"))
            self.retire()


class _Guests:
    def __init__(self, landlord: Proc) -> None:
        self._landlord = landlord
        self._guests: dict[ProcId, _Guest] = {}
        self._tasks = Tasks()

    def embed(self, proc: ProcId) -> None:
        self._guests[proc] = guest = _Guest(self._landlord, proc)
        self._tasks.start(guest.live()).add_done_callback(lambda _: self._on_ended(proc))

    def evict(self, proc: ProcId) -> None:
        if guest := self._guests.get(proc):
            guest.abandon()

    def _on_ended(self, proc: ProcId) -> None:
        del self._guests[proc]
        self._landlord.emit(ProcEvent(evicted=proc.to_proto()))


def make_room(landlord: Proc) -> None:
    """Have `landlord` take the procs that the coordinator puts inside it."""
    landlord.loop.call_soon_threadsafe(_open, landlord)


def _open(landlord: Proc) -> None:
    landlord.guests = landlord.guests or _Guests(landlord)
