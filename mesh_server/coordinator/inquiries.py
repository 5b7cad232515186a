"""Asks why a host is lost or draining. Only a scheduler knows, and only a client can reach it."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from mesh_server.coordinator.condition import Condition

ANSWER_SECONDS = 10.0
"""The longest that the report of a lost host is held back for an answer."""


class Informant:
    """A client that can ask a scheduler about some hosts, which it knows by position."""

    def __init__(self) -> None:
        self._open: dict[int, asyncio.Future[str]] = {}
        self._changed = Condition()
        self.is_closed = False

    async def ask(self, position: int) -> str:
        """Return the cause of a host's end, or "" if none is known in time."""
        if self.is_closed:
            return ""
        answer = self._open.setdefault(position, asyncio.get_running_loop().create_future())
        self._changed.notify_all()
        await asyncio.wait([answer], timeout=ANSWER_SECONDS)
        return answer.result() if answer.done() else ""

    async def questions(self) -> list[int]:
        """Wait for questions, and return all that are open. There are none once it is closed."""
        await self._changed.wait_for(lambda: self._open or self.is_closed)
        return sorted(self._open)

    def answer(self, positions: Sequence[int], causes: Sequence[str]) -> None:
        """Settle the questions that `questions` has returned."""
        for position, cause in zip(positions, causes, strict=True):
            if answer := self._open.pop(position, None):
                answer.set_result(cause)

    def close(self) -> None:
        """Leave every question without a cause, now and later."""
        self.is_closed = True
        self.answer(list(self._open), [""] * len(self._open))
        self._changed.notify_all()


class Inquiries:
    """Knows which client to ask about each host, and keeps the causes that it has been given."""

    def __init__(self) -> None:
        self._informants: dict[int, tuple[Informant, int]] = {}
        self._causes: dict[int, str] = {}

    @contextlib.contextmanager
    def informant_for(self, hosts: Sequence[int]) -> Iterator[Informant]:
        """Within the block, questions about these hosts go to a new informant."""
        informant = Informant()
        self.dismiss(hosts)
        self._informants.update({host: (informant, at) for at, host in enumerate(hosts)})
        try:
            yield informant
        finally:
            self.dismiss([host for host, (who, _) in self._informants.items() if who is informant])

    def dismiss(self, hosts: Sequence[int] | None = None) -> None:
        """Ask no more about these hosts, or any. An informant that has none left is closed."""
        hosts = list(self._informants) if hosts is None else hosts
        former = {self._informants.pop(host)[0] for host in hosts if host in self._informants}
        for informant in former - {who for who, _ in self._informants.values()}:
            informant.close()

    def hand_over(self, host: int, successor: int) -> None:
        """Note that a lost host's machine has been dialled again, under a new id."""
        if host in self._informants:
            self._informants[successor] = self._informants.pop(host)

    def can_ask(self, host: int) -> bool:
        """Whether somebody may know a cause that is not known yet."""
        return host in self._informants and not self._causes.get(host)

    async def ask(self, host: int) -> None:
        """Wait a short while for the cause of a host's end. The first one that is given stays."""
        if self.can_ask(host):
            informant, position = self._informants[host]
            cause = await informant.ask(position)
            self._causes[host] = self._causes.get(host) or cause

    def with_cause(self, host: int, reason: str) -> str:
        """Return `reason`, followed by the scheduler's word on the host if there is one."""
        return f"{reason}; {cause}" if (cause := self._causes.get(host)) else reason
