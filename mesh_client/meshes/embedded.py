"""The procs of a `LocalAllocator`, which run inside their parent proc's process."""

import asyncio
import contextlib
import weakref

from mesh_api.v1 import common_pb2
from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.common_pb2 import Failure
from mesh_client.actors.proc_runner import ProcRunner
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.proc import Proc
from mesh_server.agent.server import ProcServer
from mesh_server.model import failures
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory

_FLUSH_SECONDS = 0.25


class EmbeddedRunner(ProcRunner):
    """Joins the job like any other proc, with sockets and threads of its own."""

    owns_process = False

    def __init__(self, job_dir: JobDirectory, me: ProcId) -> None:
        super().__init__(ThreadExecutor())
        self._server = ProcServer(job_dir, me, self)
        self._ending = asyncio.Event()
        self._must_flush = False

    def abort(self, failure: Failure | None = None) -> None:
        """Make `run` end now."""
        self._must_flush = False
        self._ending.set()

    async def run(self) -> None:
        """Be the proc until it ends. Await this on the I/O loop."""
        try:
            await self._server.start()
            await self._ending.wait()
            while self._must_flush:  # Until its last replies have left, or it is evicted.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._server.flush(), _FLUSH_SECONDS)
                    break
        finally:
            await self._server.stop(failures.stopped("", "its proc has ended"))
            if supervisor := self._supervisor:
                supervisor.submit(supervisor.close)

    def _exit(self) -> None:
        self._must_flush = True
        self._ending.set()


_parents: weakref.WeakSet[Proc] = weakref.WeakSet()


def accept_embedded_procs(parent: Proc) -> None:
    """Have `parent` run the procs that the coordinator places inside it. Any thread may call."""
    parent.loop.call_soon_threadsafe(_accept, parent)


def _accept(parent: Proc) -> None:
    procs: dict[ProcId, EmbeddedRunner] = {}

    async def run(me: ProcId, proc: EmbeddedRunner) -> None:
        try:
            await proc.run()
        finally:
            del procs[me]
            parent.emit(ProcEvent(evicted=me.to_proto()))

    def embed(named: common_pb2.ProcId) -> None:
        me = ProcId.from_proto(named)
        procs[me] = EmbeddedRunner(parent.job_dir, me)
        parent.tasks.start(run(me, procs[me]))

    def evict(named: common_pb2.ProcId) -> None:
        if proc := procs.get(ProcId.from_proto(named)):
            proc.abort()

    if parent not in _parents:
        _parents.add(parent)
        parent.on_command("embed", embed)
        parent.on_command("evict", evict)
