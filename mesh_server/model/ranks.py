"""Reads the lists of ranks that users type."""

import re

_RANK_LIMIT = 1 << 20


def parse_ranks(text: str) -> list[int]:
    """Return [0, 4, 5] for "0,4-5". Raises `ValueError` for anything else."""
    ranks: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not (span and int(span[1]) <= int(span[2] or span[1]) < _RANK_LIMIT):
            raise ValueError(f"{part!r} is not a rank like 3 or a range like 4-7")
        ranks.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return sorted(ranks)
