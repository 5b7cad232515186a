"""Decides when a silent host is dialled again, and when it is lost. No I/O happens here."""


class HostLease:
    """Tracks how long the other end of a stream between hosts has been silent.

    Each end sends a heartbeat every `beat_seconds`, and any message renews the lease. All times
    are readings of one monotonic clock, in seconds.
    """

    def __init__(self, seconds: float, now: float) -> None:
        self.seconds = seconds
        self.beat_seconds = min(1.0, seconds / 8)
        self.last_heard = self._connected_at = now
        self._redial_after = self._shortest_wait = 3 * self.beat_seconds

    def on_connected(self, now: float) -> None:
        """Note that a new connection has begun. That alone does not renew the lease."""
        self._connected_at = now

    def on_message(self, now: float) -> None:
        """Renew the lease. Messages in quick succession show that the connection is fast again."""
        if now - self.last_heard < self.beat_seconds / 2:
            self._redial_after = self._shortest_wait
        self.last_heard = now

    def on_beat(self, delay: float) -> None:
        """Extend the lease if our timer ran `delay` late, since this process was the silent one."""
        if delay > self.beat_seconds:
            self.last_heard += delay

    def has_expired(self, now: float) -> bool:
        """Whether the other end is lost. The time that it takes to dial again does not count."""
        return now - self.last_heard > self.seconds + 4 * self.beat_seconds

    def should_redial(self, now: float, *, is_established: bool) -> bool:
        """Whether to drop the present connection for a new one.

        TCP takes long to notice that a partition has healed, so a silent connection is replaced.
        An established one may only be slow, so its successor gets twice as long.
        """
        limit = self._redial_after if is_established else self._shortest_wait
        if now - max(self.last_heard, self._connected_at) <= limit:
            return False
        self._redial_after = min(self._redial_after * (1 + is_established), self.seconds / 2)
        return True
