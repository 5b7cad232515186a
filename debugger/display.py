"""Formats paused sessions and the output of `cast` for the console."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from debugger.sessions import name_ranks
from mesh_api.v1.debugger_pb2 import CastResponse, Pause

_HEADERS = ("actor", "rank", "coordinates", "host", "function", "line", "post-mortem")


def table(pauses: Sequence[Pause]) -> str:
    """Return a table with a row for each paused actor."""
    if not pauses:
        return "No actor is paused."
    width = len(_HEADERS) - (not any(pause.error for pause in pauses))
    return tabulate([_row(p)[:width] for p in pauses], _HEADERS[:width], disable_numparse=True)


def folded(responses: Iterable[CastResponse]) -> str:
    """Return each distinct output once, after the ranks that printed it."""
    groups: dict[str, list[int]] = {}
    for response in sorted(responses, key=lambda each: each.rank):
        text = response.output + (f"({response.ending})" if response.ending else "")
        groups.setdefault(text.rstrip("\n") or "(no output)", []).append(response.rank)
    return "\n".join(_titled(name_ranks(ranks), text) for text, ranks in groups.items())


def _titled(title: str, text: str) -> str:
    return f"{title}:\n{textwrap.indent(text, '  ')}" if "\n" in text else f"{title}: {text}"


def _row(pause: Pause) -> tuple[object, ...]:
    point = ", ".join(f"{name}={pause.coordinates[name]}" for name in pause.dimensions)
    return pause.actor, pause.rank, point, pause.host, pause.function, pause.line, pause.error
