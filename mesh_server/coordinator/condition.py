"""Lets tasks wait for a condition on state that callbacks change."""

import asyncio
import contextlib
from collections.abc import Callable


class Condition:
    """Whoever changes the state calls `spread`."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        """Have every waiter look at its condition again."""
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        """Wait for the next `spread`."""
        await self._event.wait()

    async def wait_for(self, done: Callable[[], object], seconds: float | None = None) -> bool:
        """Wait until `done()` is true, and return False if `seconds` run out first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not done():
                    await self.wait()
                return True
        return False
