"""The counters in which an actor times one endpoint. See `EndpointTiming` in `history.proto`."""


def bucket_bound(bucket: float) -> float:
    """Return the longest time, in seconds, that a bucket of the histogram holds."""
    return float(2 ** (bucket / 2 - 16))


BOUNDS = [bucket_bound(bucket) for bucket in range(64)]
SHORTEST = BOUNDS[0]


class Timing:
    """Only the actor's thread writes to it."""

    __slots__ = ("counts", "errors", "seconds")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.errors = 0
        self.seconds = 0.0
