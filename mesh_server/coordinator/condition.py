"""Lets tasks wait for a condition on state that callbacks change."""

import asyncio
import contextlib
from collections.abc import Callable


class Condition:
    """Like `asyncio.Condition` but without a lock, so that a plain callback can notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        """Wake every waiter. Call it after each change to the state that they wait on."""
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        """Wait for the next `notify_all`."""
        await self._event.wait()

    async def wait_for(self, done: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait until `done()` is true, and return False if `seconds` run out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not done():
                    await self.wait()
                return True
        return False
