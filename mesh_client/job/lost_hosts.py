"""Tells the coordinator what a scheduler knows about a host that is lost or draining."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import grpc

from mesh_api.v1.supervision_pb2 import ExplainHostsRequest, ExplainHostsResponse
from mesh_client.calls.scope import ProcContext
from mesh_client.job.polling import in_daemon_thread
from mesh_server.model.failures import printable

Explain = Callable[[Sequence[int]], Sequence[str]]
"""Is given the positions of some hosts, and returns why each has ended, or "". It may block."""


def answer_for(ctx: ProcContext, ids: Sequence[int], explain: Explain) -> None:
    """Answer the coordinator's questions about these hosts, until the job has released them."""

    async def serve() -> None:
        call = ctx.proc.coordinator.supervision.ExplainHosts()
        await call.write(ExplainHostsRequest(hosts=ids))
        while isinstance(question := await call.read(), ExplainHostsResponse):
            causes = await _ask(explain, list(question.positions))
            await call.write(ExplainHostsRequest(causes=map(printable, causes)))

    async def serve_until_closed() -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await serve()

    ctx.proc.loop.call_soon_threadsafe(lambda: ctx.proc.tasks.start(serve_until_closed()))


async def _ask(explain: Explain, positions: Sequence[int]) -> Sequence[str]:
    try:
        return await in_daemon_thread(lambda: explain(positions))
    except Exception as error:  # The loss is the news, and must be reported all the same.
        return [f"its scheduler could not be asked why: {error}"] * len(positions)
