"""Reads, in a script's stderr, which work was named as dropped."""

import re

_RANKS = r"(?P<ranks>\d[\d, -]*)"
_MESH = r"(?P<mesh>\w+)"
_METHOD = r"(?P<method>\w+)\(\)"
_ALERT = rf"^actormesh: ranks? {_RANKS} of '{_MESH}': the stop "
_GROUPS = ("mesh", "ranks", "method", "count")
_NOTICES = (
    rf"{_ALERT}dropped (?P<count>an|\d+) unfinished calls? of {_METHOD}",
    rf"{_ALERT}ran out of time, and dropped (?:{_METHOD}|all that it had to do)",
    rf"^\[{_MESH} {_RANKS}\] .*a stopping actor dropped a broadcast of {_METHOD}",
    rf"^actormesh: the stop of '{_MESH}' dropped messages that were still on their way",
)


def dropped(text):
    """Yield the facts of a `dropped` event for each rank of each notice.

    The rank, method or count is None if the notice does not give it.
    """
    for pattern in _NOTICES:
        for match in re.finditer(pattern, text, re.MULTILINE):
            mesh, ranks, method, count = map(match.groupdict().get, _GROUPS)
            count = count and (1 if count == "an" else int(count))
            for rank in _expand(ranks) if ranks else [None]:
                yield {"mesh": mesh, "rank": rank, "method": method, "count": count}


def _expand(ranks):
    for span in ranks.split(", "):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)
