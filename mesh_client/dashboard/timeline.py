"""The page's timeline: the rate and latency of each endpoint, in all and over time."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any

from mesh_client.dashboard.activity import Calls, Period
from mesh_client.dashboard.recording import Recording
from mesh_server.history.timings import quantile

SPANS = {"all": math.inf, "hour": 3600.0, "minutes": 300.0}
"""How far back from a job's present or end the page can look, in seconds."""

_FEWEST_BINS, _MOST_BINS = 32, 200
_MOST_ENDPOINTS = 100
_SHORTEST_SECONDS = 0.1


def timeline(recording: Recording, span: str) -> dict[str, Any]:
    """Return the endpoints with calls in one of the `SPANS`, from the one that took the most time.

    Meshes of one name count as one.
    """
    job = recording.job
    whole = Period(max(job.started, job.updated - SPANS[span]), max(job.updated, job.started + 1))
    by_name: dict[str, list[tuple[Period, Calls]]] = collections.defaultdict(list)
    for (mesh, endpoint), periods in recording.activity.calls.items():
        if mesh in recording.meshes:
            name = f"{recording.meshes[mesh].name}.{endpoint}"
            by_name[name] += [item for item in periods.items() if item[0].end > whole.start]
    totals = {name: _sum(calls for _, calls in items) for name, items in by_name.items() if items}
    busiest = sorted(totals, key=lambda name: -totals[name].seconds)[:_MOST_ENDPOINTS]
    known_until = max([recording.activity.until, *(p.end for n in totals for p, _ in by_name[n])])
    bins = _Bins(whole, known_until)
    return {
        "range": whole,
        "times": bins.middles,
        "endpoints": [
            {"name": name, **_summary(totals[name], by_name[name]), **bins.series(by_name[name])}
            for name in busiest
        ],
    }


def _sum(parts: Iterable[Calls]) -> Calls:
    total = Calls()
    for calls in parts:
        total.add(calls)
    return total


def _summary(total: Calls, items: Sequence[tuple[Period, Calls]]) -> dict[str, float]:
    in_use = max(period.end for period, _ in items) - min(period.start for period, _ in items)
    return {
        "calls": total.count,
        "errors": total.errors,
        "rate": total.count / max(in_use, _SHORTEST_SECONDS),
        "seconds": total.seconds,
        "mean": total.seconds / total.count,
        "median": quantile(total.histogram, 0.5),
        "p99": quantile(total.histogram, 0.99),
    }


class _Bins:
    """Equal parts of a period. Their edges are round times, so a live chart does not shimmer."""

    def __init__(self, whole: Period, known_until: float) -> None:
        length = whole.end - whole.start
        # Samples are a second apart, but a short job still needs enough points for a line.
        narrowest = max(length / _MOST_BINS, min(1.0, length / _FEWEST_BINS))
        self._width = 2.0 ** math.ceil(math.log2(narrowest))
        first = math.floor(whole.start / self._width)
        starts = (n * self._width for n in range(first, math.ceil(known_until / self._width)))
        self._bins = [Period(start, min(start + self._width, known_until)) for start in starts]
        self.middles = [start + self._width / 2 for start, _ in self._bins]

    def series(self, items: Sequence[tuple[Period, Calls]]) -> dict[str, list[float | None]]:
        """Return the rate and mean latency in each bin. Calls spread evenly over their period."""
        counts, seconds = [0.0] * len(self._bins), [0.0] * len(self._bins)
        for (start, end), calls in items:
            start = min(start, end - _SHORTEST_SECONDS)
            first = max(0, math.floor((start - self._bins[0].start) / self._width))
            for index in range(first, len(self._bins)):
                overlap = min(end, self._bins[index].end) - max(start, self._bins[index].start)
                if overlap <= 0:
                    break
                counts[index] += calls.count * overlap / (end - start)
                seconds[index] += calls.seconds * overlap / (end - start)
        lengths = (end - start for start, end in self._bins)
        return {
            "rates": [_short(n / length) for n, length in zip(counts, lengths, strict=True)],
            "latencies": [
                _short(s / n) if n else None for n, s in zip(counts, seconds, strict=True)
            ],
        }


def _short(value: float) -> float:
    return float(f"{value:.4g}")
