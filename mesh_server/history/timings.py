"""Arithmetic on the timings of endpoints, which count from an actor's construction."""

from collections.abc import Mapping

from mesh_api.v1.history_pb2 import EndpointTiming
from mesh_server.model.timing import bucket_bound

__all__ = ["bucket_bound", "quantile", "subtract"]


def subtract(later: EndpointTiming, earlier: EndpointTiming) -> EndpointTiming:
    """Return the timing of the calls that ended between two samples of one actor."""
    counts = {n: count - earlier.histogram.get(n, 0) for n, count in later.histogram.items()}
    return EndpointTiming(
        endpoint=later.endpoint,
        calls=later.calls - earlier.calls,
        errors=later.errors - earlier.errors,
        seconds=later.seconds - earlier.seconds,
        histogram={n: count for n, count in counts.items() if count},
    )


def quantile(histogram: Mapping[int, int], share: float) -> float:
    """Estimate the seconds within which `share` of the calls ended. Zero if there are none."""
    left = share * sum(histogram.values())
    for bucket, count in sorted(histogram.items()):
        if count and left <= count:
            return bucket_bound(bucket - 1 + left / count)
        left -= count
    return 0.0
