"""Gives the coordinator spare hosts, and new ones for those that leave the job."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from mesh_api.v1.spares_pb2 import AddSparesRequest, WaitGoneRequest
from mesh_client.calls.scope import ProcContext
from mesh_server.model.errors import RefusedError, UnreachableError

Renew = Callable[[int], Awaitable[int | None]]
"""Attaches a new host agent for the machine at a position, and returns its host's id.

It returns None if there is none yet, and is then called again later.
"""

_FIRST_DELAY = 0.5
_LONGEST_DELAY = 10.0
_STEADY_SECONDS = 60.0  # A machine whose host agents end sooner is given more and more time.


def add_spares(ctx: ProcContext, hosts: Sequence[int], spares: Sequence[int]) -> int:
    """Let `spares` take the place of any of `hosts`, and return the id of their pool."""
    request = AddSparesRequest(hosts=hosts, spares=spares)
    return ctx.run(lambda: ctx.proc.coordinator.spares.AddSpares(request)).pool


def keep_supplied(
    ctx: ProcContext, pool: int, machines: Mapping[int, int | None], renew: Renew
) -> None:
    """Turn each machine that leaves the job into a spare again, until the pool is released.

    `machines` has the host id at each position, or None where there is no host now.
    """
    supplier = _Supplier(ctx, pool, dict(machines), renew)
    ctx.proc.loop.call_soon_threadsafe(lambda: ctx.proc.tasks.start(supplier.run()))


class _Supplier:
    """The background work of `keep_supplied`. It runs on the I/O loop."""

    def __init__(
        self, ctx: ProcContext, pool: int, machines: dict[int, int | None], renew: Renew
    ) -> None:
        self._coordinator = ctx.proc.coordinator
        self._pool = pool
        self._machines = machines
        self._renew = renew
        self._renewing: dict[int, asyncio.Task[None]] = {}
        self._last_renewal: dict[int, tuple[float, float]] = {}
        """For each position, when it was renewed and after what delay."""

    async def run(self) -> None:
        try:
            with contextlib.suppress(RefusedError, UnreachableError):  # The job has ended.
                while await self._wait_for_change():
                    pass
        finally:
            for task in self._renewing.values():
                task.cancel()
            await asyncio.gather(*self._renewing.values(), return_exceptions=True)

    async def _wait_for_change(self) -> bool:
        """Wait until a machine has left or come back. Return False if the pool is released."""
        for position, host in self._machines.items():
            if host is None and position not in self._renewing:
                self._renewing[position] = asyncio.create_task(self._bring_back(position))
        request = WaitGoneRequest(pool=self._pool, hosts=filter(None, self._machines.values()))
        wait = functools.partial(self._coordinator.spares.WaitGone, request)
        watching = asyncio.create_task(self._coordinator.call(wait))
        try:
            await asyncio.wait(
                [watching, *self._renewing.values()], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            if not (has_news := watching.done()):
                watching.cancel()
        gone = set(watching.result().hosts) if has_news else set()
        for position in [at for at, task in self._renewing.items() if task.done()]:
            self._renewing.pop(position).result()
        self._machines |= {at: None for at, host in self._machines.items() if host in gone}
        return bool(gone) or not has_news

    async def _bring_back(self, position: int) -> None:
        then, delay = self._last_renewal.get(position, (-math.inf, 0.0))
        delay, host = delay if time.monotonic() < then + _STEADY_SECONDS else 0.0, None
        while host is None:
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY)
            host = await self._renew(position)
        request = AddSparesRequest(pool=self._pool, spares=[host])
        await self._coordinator.call(lambda: self._coordinator.spares.AddSpares(request))
        self._machines[position], self._last_renewal[position] = host, (time.monotonic(), delay)
