"""Tells the coordinator what a scheduler knows about a host that is lost or draining."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Sequence

import grpc

from mesh_api.v1.supervision_pb2 import ExplainHostsRequest, ExplainHostsResponse
from mesh_client.calls.scope import scope_in
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_server.model.failures import printable

Explain = Callable[[Sequence[int]], Sequence[str]]
"""Is given the positions of some hosts, and returns why each has ended, or "". It may block."""


def answer_for(meshes: Sequence[HostMesh], explain: Explain) -> None:
    """Answer the coordinator's questions about these hosts, until the job has released them."""
    ctx = scope_in(meshes[0].info.job).ctx
    ids = [host for hosts in meshes for host in hosts.info.ids]

    async def serve() -> None:
        call = ctx.proc.coordinator.supervision.ExplainHosts()
        await call.write(ExplainHostsRequest(hosts=ids))
        while isinstance(question := await call.read(), ExplainHostsResponse):
            causes = await _in_daemon_thread(explain, list(question.positions))
            await call.write(ExplainHostsRequest(causes=map(printable, causes)))

    async def serve_until_closed() -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await serve()

    ctx.proc.loop.call_soon_threadsafe(lambda: ctx.proc.tasks.start(serve_until_closed()))


async def _in_daemon_thread(explain: Explain, positions: Sequence[int]) -> Sequence[str]:
    """Ask the scheduler. An executor's thread would hold up the script's exit while that hangs."""
    answer: concurrent.futures.Future[Sequence[str]] = concurrent.futures.Future()

    def ask() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(explain(positions))
            except Exception as error:
                answer.set_exception(error)

    try:
        threading.Thread(target=ask, name="mesh-scheduler", daemon=True).start()
        return await asyncio.wrap_future(answer)
    except Exception as error:  # The loss is the news, and must be reported all the same.
        return [f"its scheduler could not be asked why: {error}"] * len(positions)
