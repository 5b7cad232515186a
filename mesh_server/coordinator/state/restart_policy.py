"""Decides whether a failure in a proc mesh leads to a restart. `deaths.py` carries it out."""

import collections
import enum

from mesh_api.v1.allocation_pb2 import RestartPolicy
from mesh_server.model.clock import Clock


class Restart(enum.Enum):
    """Which procs to replace after a failure."""

    NONE = enum.auto()  # The failure is reported to the owners instead.
    FAILED_PROCS = enum.auto()
    WHOLE_MESH = enum.auto()


class RestartDecider:
    """Applies one proc mesh's policy: at most `max_restarts` in any `within_seconds`.

    Each decision to restart counts once, however many procs it replaces. A mesh that is being
    stopped is never restarted. If a replacement fails while it `was_starting`, no earlier restart
    expires, so a rank that dies in every start uses up the budget however slowly it dies.
    """

    def __init__(self, policy: RestartPolicy, clock: Clock) -> None:
        self.max_restarts = policy.max_restarts
        self._window = policy.within_seconds
        self._scope = Restart.WHOLE_MESH if policy.whole_mesh else Restart.FAILED_PROCS
        self._clock = clock
        self._restart_times: collections.deque[float] = collections.deque()

    def on_procs_failed(
        self,
        *,
        is_stopping: bool,
        has_host: bool,
        was_starting: bool = False,
        is_free: bool = False,
    ) -> Restart:
        """Decide for procs that failed together. Without a host, nothing can replace them.

        A restart that `is_free` needs a policy, but does not count against its limit.
        """
        if is_stopping or not (has_host and self.max_restarts):
            return Restart.NONE
        return self._scope if is_free else self._decide(was_starting)

    def on_actor_failed(
        self, *, is_stopping: bool, shares_owner: bool, was_starting: bool = False
    ) -> Restart:
        """Decide for a failed actor. Its proc is replaced only if both have the same owner."""
        return self._decide(was_starting) if shares_owner and not is_stopping else Restart.NONE

    def has_restarts_left(self) -> bool:
        """Whether the limit allows a restart now."""
        oldest = self._clock.time() - self._window
        return sum(time > oldest for time in self._restart_times) < self.max_restarts

    def _decide(self, was_starting: bool) -> Restart:
        now, times = self._clock.time(), self._restart_times
        while times and times[0] <= now - self._window and not was_starting:
            times.popleft()
        if len(times) >= self.max_restarts:
            return Restart.NONE
        times.append(now)
        return self._scope
