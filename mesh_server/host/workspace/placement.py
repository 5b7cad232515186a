"""Chooses the workspace in which a job's trees replace nothing of another project's. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

MAX_WORKSPACES = 8
"""With this many, a host reuses a workspace that no running job needs, rather than add one."""


class Claim(NamedTuple):
    """A tree's path in a workspace, and the directory `source` on `machine` that it mirrors."""

    tree: str
    machine: str
    source: str

    def overlaps(self, other: "Claim") -> bool:
        """Whether one of the two trees is, or holds, the other."""
        ours, theirs = PurePosixPath(self.tree), PurePosixPath(other.tree)
        return ours.is_relative_to(theirs) or theirs.is_relative_to(ours)

    def resembles(self, other: "Claim") -> bool:
        """Whether only the machines differ, as those of two login nodes or containers do."""
        return (self.tree, self.source) == (other.tree, other.source)


Occupants = Mapping[Claim, bool]
"""The trees of one workspace, and for each whether another running job uses it."""


def choose(
    workspaces: Mapping[str, Occupants],
    current: str,
    held: Collection[Claim],
    wanted: Sequence[Claim],
) -> str | None:
    """Return the workspace for a job that has the trees `held`, or None if it needs a new one.

    A tree that another job uses is only ever shared with the same source. An unused tree of
    another source is replaced only when there are `MAX_WORKSPACES`, and then always in the same
    workspace if possible. Otherwise the one that has the most of `wanted` wins, and then `current`.
    """
    claims = merged(held, wanted)

    def is_blocked(name: str) -> bool:
        busy = [other for other, is_used in workspaces[name].items() if is_used]
        return any(claim != other and claim.overlaps(other) for claim in claims for other in busy)

    def has(name: str, claim: Claim) -> bool:
        return any(map(claim.resembles, workspaces[name]))

    def displaces(name: str) -> bool:
        others = [other for other in workspaces[name] if other not in held]
        return any(not has(name, claim) and any(map(claim.overlaps, others)) for claim in claims)

    usable = [name for name in workspaces if not is_blocked(name)]
    if free := [name for name in usable if not displaces(name)]:
        return max(free, key=lambda name: (sum(has(name, c) for c in wanted), name == current))
    return usable[-1] if usable and len(workspaces) >= MAX_WORKSPACES else None


def merged(held: Collection[Claim], wanted: Sequence[Claim]) -> list[Claim]:
    """Return a job's claims once it has `wanted` too, which replace those of the same trees."""
    return list({claim.tree: claim for claim in [*held, *wanted]}.values())
