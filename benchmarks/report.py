"""Turns the outcomes of all rounds into a Markdown table of medians."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.cases import CASES, Case
from benchmarks.sandbox import Outcome
from benchmarks.systems import SYSTEMS

BySystem = Mapping[str, Sequence[Outcome]]

_OURS = "actormesh"
_PEERS = [name for name in SYSTEMS if any(name in case.peers for case in CASES.values())]
_SCALES = {
    "seconds": [("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)],
    "bytes": [("MB", 2.0**20)],
    "memcpys": [("memcpys", 1.0)],
}


def table(outcomes: Mapping[str, BySystem]) -> str:
    """Return a row for each case and each of our systems that ran it, or else for the peers."""
    peers = [SYSTEMS[name].title for name in _PEERS]
    header = ["case", _OURS, *peers, "ratio to the better peer", "target", "verdict"]
    rows = [header, ["---", *["---:"] * (len(header) - 2), "---"]]
    for name, by_system in outcomes.items():
        ours = [system for system in CASES[name].targets if system in by_system] or [_OURS]
        rows += [_row(CASES[name], system, by_system) for system in ours]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(case: Case, ours: str, by_system: BySystem) -> list[str]:
    ratio, target = _ratio(case, ours, by_system), case.targets[ours]
    return [
        case.title if ours == _OURS else f"{case.title}, {SYSTEMS[ours].title}",
        *(_cell(by_system.get(system, []), case.unit) for system in [ours, *_PEERS]),
        "" if ratio is None else f"{ratio:.2f}x",
        "" if target is None else f"{target:.3g}x",
        "" if ratio is None or target is None else "met" if ratio >= target else "**missed**",
    ]


def _median(outcomes: Sequence[Outcome]) -> float | None:
    figures = [each for each in outcomes if not isinstance(each, str)]
    return statistics.median(figures) if figures else None


def _ratio(case: Case, ours: str, by_system: BySystem) -> float | None:
    figure = _median(by_system.get(ours, []))
    if case.unit == "memcpys":
        return 1 / figure if figure else None
    peers = [median for peer in _PEERS if (median := _median(by_system.get(peer, [])))]
    return min(peers) / figure if peers and figure else None


def _cell(outcomes: Sequence[Outcome], unit: str) -> str:
    median = _median(outcomes)
    troubles = Counter(each for each in outcomes if isinstance(each, str))
    notes = [f"{trouble} in {count} of {len(outcomes)}" for trouble, count in troubles.items()]
    return ", ".join(notes if median is None else [_quantity(median, unit), *notes])


def _quantity(value: float, unit: str) -> str:
    scales = _SCALES[unit]
    label, scale = next((each for each in scales if value >= each[1]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {label}"
