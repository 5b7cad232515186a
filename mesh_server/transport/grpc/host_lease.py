"""Decides when a silent host is dialled again, and when it is lost. No I/O happens here."""

import math

PROBE_SECONDS = 2.0
"""How long a host has to answer when another dials it only to see whether it can."""

REFUSAL_SECONDS = 2.0
"""How long a port must refuse every attempt before its host agent counts as gone."""

_FEWEST_REFUSALS = 3  # Two could lie on either side of a pause of this process.
_MOST_LEASES_CROWDED_OUT = 10


def beat_seconds(lease: float) -> float:
    """Return the time between two heartbeats."""
    return min(1.0, lease / 8)


def link_lease(lease: float) -> float:
    """Return the lease of a link. The other host may have a longer one, and beat once a second."""
    return max(lease, 3.0)


def redial_seconds(lease: float) -> float:
    """Return how long a stream may take to resume once the network works again."""
    return 4 * beat_seconds(lease)


class HostLease:
    """Tracks how long the other end of a stream between hosts has been silent.

    Each end sends a heartbeat every `beat_seconds`. Any message renews the lease, and so does part
    of one, or a transfer on another connection between the same hosts. All times are readings of
    one monotonic clock, in seconds.
    """

    def __init__(self, seconds: float, now: float) -> None:
        self.seconds = seconds
        self.beat_seconds = beat_seconds(seconds)
        self.last_heard = self._connected_at = now
        self.dial_seconds = 3 * self.beat_seconds
        """How long a new connection gets to answer."""
        self._redial_after = self.dial_seconds
        self._crowded_at = -math.inf
        self._refusals: list[float] = []

    def on_connected(self, now: float) -> None:
        """Note that a new connection has begun. That alone does not renew the lease."""
        self._connected_at = now

    def on_message(self, now: float) -> None:
        """Renew the lease. Messages in quick succession show that the connection is fast again."""
        if now - self.last_heard < self.beat_seconds / 2:
            self._redial_after = self.dial_seconds
        self.last_heard = now

    def on_bytes(self, now: float) -> None:
        """Renew the lease for part of a message. A new connection would have to begin it again."""
        self._redial_after = max(self._redial_after, self.seconds)
        self.last_heard = now

    def on_other_transfer(self, time: float) -> None:
        """Renew the lease for a transfer between the same hosts, which may crowd this stream out.

        That has a limit, so that a stream which can never resume does not hang.
        """
        limit = self.last_heard + _MOST_LEASES_CROWDED_OUT * self.seconds
        self._crowded_at = min(time, limit)

    def on_beat(self, delay: float) -> None:
        """Extend the lease if our timer ran `delay` late, since this process was the silent one."""
        if delay > self.beat_seconds:
            self.last_heard += delay

    def on_attempt_ended(self, now: float, *, was_refused: bool) -> None:
        """Note the end of a connection, or of an attempt to make one."""
        self._refusals = [*self._refusals[: _FEWEST_REFUSALS - 1], now] if was_refused else []

    @property
    def is_refused(self) -> bool:
        """Whether the port has refused every attempt for `REFUSAL_SECONDS`."""
        times = self._refusals
        return len(times) == _FEWEST_REFUSALS and times[-1] - times[0] >= REFUSAL_SECONDS

    def silence(self, now: float) -> float:
        """Return the seconds since the lease was renewed."""
        return now - max(self.last_heard, self._crowded_at)

    def has_expired(self, now: float) -> bool:
        """Whether the other end is lost. The time that it takes to dial again does not count."""
        return self.silence(now) > self.seconds + redial_seconds(self.seconds)

    def peer_expiry(self) -> float:
        """Return when the other end's lease has run out too, if no more is sent to it.

        It may have heard a few heartbeats after the last of its own got through.
        """
        return (
            max(self.last_heard, self._crowded_at) + self.seconds + 2 * redial_seconds(self.seconds)
        )

    def should_redial(self, now: float, *, is_established: bool) -> bool:
        """Whether to try a new connection in place of the present one.

        TCP takes long to notice that a partition has healed, so a silent connection is replaced.
        One that is established or crowded out may only be slow, so the next gets twice as long.
        """
        is_crowded = self._crowded_at > max(self.last_heard, now - self.dial_seconds)
        if is_crowded:
            limit = self._redial_after
        else:
            limit = min(self._redial_after, self.seconds) if is_established else self.dial_seconds
        if now - max(self.last_heard, self._connected_at) <= limit:
            return False
        longer = self._redial_after * (2 if is_established or is_crowded else 1)
        self._redial_after = longer if is_crowded else min(longer, self.seconds / 2)
        return True
