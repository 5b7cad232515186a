"""Limits what a connection has in flight, so that it does not fill the queue of a slow link.

A full queue would delay the heartbeats and calls of every connection that shares the link. No I/O
happens here, and the limit holds under any congestion control.
"""

import collections

_LEAST_BYTES = 16 * 1024
_LEAST_SEGMENTS = 4  # A receiver delays its acknowledgement of fewer than two.
_QUEUE_SECONDS = (0.02, 0.1)
_MEMORY_SECONDS = 1.0


class Pacer:
    """Allows as many bytes in flight as were acknowledged in the last round trip and a little more.

    On a link with room to spare, the allowance grows with each round trip. On a full one, a byte
    waits in the queue for about that little more. The highest allowance is remembered for a second,
    so that a transfer which follows another need not start slowly again.
    """

    def __init__(self) -> None:
        self._readings: collections.deque[tuple[float, int]] = collections.deque()
        self._peak = 0
        self._peak_at = 0.0

    def room(
        self, now: float, *, acknowledged: int, in_flight: int, round_trip: float, segment: int
    ) -> int:
        """Return how many bytes may be sent now, or zero if that would be too few to bother.

        `acknowledged` counts from the start of the connection, `round_trip` is the shortest seen,
        in seconds, and `segment` is the size of a TCP segment.
        """
        shortest, longest = _QUEUE_SECONDS
        since = now - round_trip - min(max(round_trip, shortest), longest)
        readings = self._readings
        readings.append((now, acknowledged))
        while readings[0][0] < since:
            readings.popleft()
        recent = acknowledged - readings[0][1]
        if recent >= self._peak or now - self._peak_at > _MEMORY_SECONDS:
            self._peak, self._peak_at = recent, now
        least = max(_LEAST_BYTES, _LEAST_SEGMENTS * segment)
        room = least + self._peak - in_flight
        return room if room >= least // 2 else 0
