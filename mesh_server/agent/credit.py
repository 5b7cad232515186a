"""Flow control, as a sender sees it: how many of its bytes wait in each actor's mailbox.

Senders and the I/O loop update these counts without a lock. Each update is one `+=` on an
attribute, within which Python runs no other thread, signal handler or finalizer.
"""

from mesh_api.v1.common_pb2 import Failure
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_WINDOW


class Window:
    """What this proc has sent to one actor, and has not had back as credit."""

    __slots__ = ("limit", "owed", "rank")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.owed = 0
        """In bytes. The actor's mailbox is full, for this sender, from `limit` on."""
        self.limit = CREDIT_WINDOW


class Account:
    """What this proc knows of the members of one actor mesh."""

    def __init__(self) -> None:
        self.windows: dict[ProcId, Window] = {}
        self.maybe_full: set[Window] = set()
        """Has every full window, so that a sender need not look at any while this is empty."""
        self.unconfirmed: set[int] = set()
        """The ranks whose last message was a broadcast, so that no reply will show it finished."""
        self.ended: dict[int, Failure] = {}
        """Why the actors that have ended did, by proc rank."""
        self.stopped: Failure | None = None
        """Set once this proc has asked for the mesh to stop."""

    def window(self, proc: ProcId) -> Window:
        """Return the window of the member on `proc`."""
        return self.windows.get(proc) or self.windows.setdefault(proc, Window(proc.rank))

    def charge(self, windows: list[Window], cost: int) -> None:
        """Count `cost` bytes against each of `windows`. A negative cost takes a charge back."""
        for window in windows:
            window.owed += cost
            if window.owed >= window.limit:
                self.maybe_full.add(window)

    def return_credit(self, proc: ProcId, credit: int) -> None:
        """Take credit back from a member. It may come before its message has been charged."""
        if window := self.windows.get(proc):
            self.maybe_full.discard(window)
            self.charge([window], -credit)

    def forget(self, proc: ProcId) -> None:
        """Forget the member on a proc, which has ended or been replaced."""
        self.ended.pop(proc.rank, None)
        if window := self.windows.pop(proc, None):
            self.maybe_full.discard(window)
