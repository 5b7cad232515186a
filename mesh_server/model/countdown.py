"""Runs a callback after several other callbacks have run."""

from collections.abc import Callable, Collection

Callback = Callable[[], object]


def when_all(subscriptions: Collection[Callable[[Callback], object]], then: Callback) -> None:
    """Call `then` once every subscription has fired, or at once if there is none.

    Each subscription is a function that takes a callback, and calls it once when its event occurs.
    """
    left = len(subscriptions)

    def count_down() -> None:
        nonlocal left
        left -= 1
        if not left:
            then()

    if not left:
        then()
    for subscribe in subscriptions:
        subscribe(count_down)
