"""How a job waits for its machines, and tells the user meanwhile."""

import sys
from collections.abc import Iterator


def tell(news: str) -> None:
    """Print a line for the user."""
    print(f"actormesh: {news}", file=sys.stderr, flush=True)


class Bulletin:
    """Tells the user of a state only when it has changed."""

    def __init__(self) -> None:
        self._shown = ""

    def post(self, news: str) -> bool:
        """Tell `news` unless it is the same as last time, and return whether it was new."""
        is_new, self._shown = news != self._shown, news
        if is_new:
            tell(news)
        return is_new


def pauses(growth: float, longest: float) -> Iterator[float]:
    """Yield the seconds to sleep between questions, each `growth` times the last."""
    pause = 0.1
    while True:
        yield pause
        pause = min(growth * pause, longest)
