"""Waiting for several things, with callbacks."""

from collections.abc import Callable, Collection

Callback = Callable[[], object]


def when_all(subscriptions: Collection[Callable[[Callback], object]], then: Callback) -> None:
    """Give each a callback to call once, and call `then` after the last; now, if there is none."""
    left = len(subscriptions)

    def cross_off() -> None:
        nonlocal left
        left -= 1
        if not left:
            then()

    if not left:
        then()
    for subscribe in subscriptions:
        subscribe(cross_off)
