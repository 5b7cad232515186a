"""Turns the outcomes of all rounds into rows of medians, and those into a Markdown table."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.cases import CASES, Case
from benchmarks.sandbox import Outcome
from benchmarks.systems import OURS, SYSTEMS

BySystem = Mapping[str, Sequence[Outcome]]

_SCALES = {"seconds": [("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)], "bytes": [("MB", 2.0**20)]}


class Row(NamedTuple):
    """One case on one of our systems, with the other systems' outcomes."""

    case: Case
    ours: str
    outcomes: BySystem

    @property
    def title(self) -> str:
        """The case, and how we ran it."""
        return ", ".join(filter(None, [self.case.title, SYSTEMS[self.ours].way]))

    def median(self, system: str | None) -> float | None:
        """Return a system's figure, if any round gave one."""
        figures = [
            each for each in self.outcomes.get(system or "", []) if not isinstance(each, str)
        ]
        return statistics.median(figures) if figures else None

    def best(self, systems: Iterable[str]) -> str | None:
        """Return the one of `systems` with the least figure."""
        ran = [system for system in systems if system in self.outcomes]
        return min(ran, key=lambda system: self.median(system) or float("inf"), default=None)

    @property
    def rival(self) -> float | None:
        """The figure to beat."""
        return 1.0 if self.case.is_relative else self.median(self.best(self.case.peers))

    def ratio(self, system: str | None) -> float | None:
        """Return how many times better than the rival a system is."""
        figure = self.median(system)
        return self.rival / figure if self.rival and figure else None


def rows(outcomes: Mapping[str, BySystem]) -> list[Row]:
    """Return a row for each case and each of our systems that ran it, or else for the peers."""
    return [
        Row(CASES[name], ours, by_system)
        for name, by_system in outcomes.items()
        for ours in [each for each in CASES[name].targets if each in by_system] or [OURS]
    ]


def table(outcomes: Mapping[str, BySystem]) -> str:
    """Return the table. Each peer is shown in the way that was best for it."""
    header = ["case", OURS, "floor", "Monarch", "Ray", "ratio", "target"]
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *map(_line, rows(outcomes))]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def figure(case: str, outcome: Outcome) -> str:
    """Return one round's outcome, as the table would show it."""
    return outcome if isinstance(outcome, str) else _quantity(outcome, CASES[case].unit)


def _line(row: Row) -> list[str]:
    case, ratio, target = row.case, row.ratio(row.ours), row.case.targets[row.ours]
    floor = case.floor_of(row.ours)
    ray = [name for name in case.peers if SYSTEMS[name].family == "Ray"]
    other = row.best(name for name in case.peers if name not in ray)
    is_missed = ratio is not None and target is not None and ratio < target
    return [
        row.title,
        _cell(row, row.ours, ""),
        _cell(row, floor, SYSTEMS[floor].way or case.floor.title) if floor and case.floor else "",
        *(_cell(row, peer, _way(peer)) if peer else "" for peer in (other, row.best(ray))),
        "" if ratio is None else f"{ratio:.3g}x",
        "" if target is None else f"{target:.3g}x{', **missed**' * is_missed}",
    ]


def _way(peer: str) -> str:
    system = SYSTEMS[peer]
    return system.way if system.is_peer else system.family


def _cell(row: Row, system: str, way: str) -> str:
    median, outcomes = row.median(system), row.outcomes.get(system, [])
    troubles = Counter(each for each in outcomes if isinstance(each, str))
    notes = [f"{trouble} in {count} of {len(outcomes)}" for trouble, count in troubles.items()]
    if median is not None:
        notes.insert(0, _quantity(median, row.case.unit) + (f" ({way})" if way else ""))
    return ", ".join(notes)


def _quantity(value: float, unit: str) -> str:
    if unit not in _SCALES:
        return f"{value:.3f} {unit}"
    label, scale = next((each for each in _SCALES[unit] if value >= each[1]), _SCALES[unit][-1])
    return f"{float(f'{value / scale:.3g}'):g} {label}"
