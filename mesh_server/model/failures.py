"""Builds `Failure` messages, and formats them as the reports that users read."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence

from mesh_api.v1.common_pb2 import Casualty, Failure

_PLACES_SHOWN = 4
_GROUPS_SHOWN = 8


def stopped(mesh_name: str, reason: str, *, of_procs: bool = False) -> Failure:
    """Return the failure that calls to a stopped mesh end with."""
    return Failure(mesh_name=mesh_name, of_procs=of_procs, stop_reason=reason)


def unreachable(mesh_name: str, rank: int, summary: str) -> Failure:
    """Return the failure that calls end with when a proc is alive but cannot be reached."""
    casualty = Casualty(rank=rank, summary=summary)
    return Failure(mesh_name=mesh_name, of_procs=True, casualties=[casualty])


def printable(text: str) -> str:
    """Return `text` with lone surrogates escaped, since a protobuf string cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 7"."""
    ordered = sorted(set(ranks))
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {rank_ranges(ordered)}"


def rank_ranges(ranks: Iterable[int]) -> str:
    """Return "0-2, 7" for the ranks 0, 1, 2 and 7."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def name_place(coordinates: str, host: str, pid: int) -> str:
    """Return "gpus=3, host a, pid 71", without the parts that are unknown."""
    parts = [coordinates, f"host {host}" if host else "", f"pid {pid}" if pid else ""]
    return ", ".join(filter(None, parts))


def name_places(places: Sequence[str]) -> str:
    """Return the first few places in brackets, or nothing if none is known."""
    shown = list(dict.fromkeys(filter(None, places)))
    if len(shown) > _PLACES_SHOWN:
        shown[_PLACES_SHOWN:] = [f"{len(shown) - _PLACES_SHOWN} more"]
    return f" ({'; '.join(shown)})" if shown else ""


def report(failure: Failure) -> str:
    """Describe a failure, root cause first, with ranks that failed alike folded together."""
    mesh = f"{'proc' if failure.of_procs else 'actor'} mesh {failure.mesh_name!r}"
    if not failure.mesh_name:
        mesh = "the mesh"
    if failure.HasField("stop_reason"):
        return f"{mesh} was stopped: {failure.stop_reason}"
    groups: dict[tuple[str, str], list[Casualty]] = {}
    for casualty in failure.casualties:
        groups.setdefault((casualty.summary, casualty.detail), []).append(casualty)
    alike = list(groups.values())
    parts = [report(failure.cause)] if failure.HasField("cause") else []
    parts += [_describe(mesh, group) for group in alike[:_GROUPS_SHOWN]]
    if rest := [each.rank for group in alike[_GROUPS_SHOWN:] for each in group]:
        parts.append(f"{name_ranks(rest)} of {mesh} failed too")
    return "\n".join(parts)


def _describe(mesh: str, alike: Sequence[Casualty]) -> str:
    places = name_places([name_place(each.coordinates, each.host, each.pid) for each in alike])
    lines = [f"{name_ranks(each.rank for each in alike)} of {mesh}{places} {alike[0].summary}"]
    if actors := dict.fromkeys(name for each in alike for name in each.actors):
        lines.append(f"  Actors lost with it: {', '.join(map(repr, actors))}")
    if alike[0].detail:
        lines.append(textwrap.indent(alike[0].detail.rstrip(), "  "))
    return "\n".join(lines)
