"""Prints the error of a call whose future is dropped, or left at the job's end, unread."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from mesh_client.calls.future import Outcome, value_of


class _Unread:
    """An outcome that raises. It prints its error, unless it is opened."""

    def __init__(self, outcome: Outcome, on_shown: Callable[[], None] | None) -> None:
        self._outcome = outcome
        self._on_shown = on_shown
        self._is_seen = False

    def __call__(self) -> Any:
        self._is_seen = True
        return value_of(self._outcome)

    def show(self) -> None:
        try:
            if not self._is_seen:
                self()
        except Exception as raised:
            print(f"actormesh: nobody read this error of a call: {raised}", file=sys.stderr)
            if self._on_shown:
                self._on_shown()

    __del__ = show


class UnreadErrors:
    """The failed calls of one proc whose futures have not been read."""

    def __init__(self) -> None:
        self._outcomes: weakref.WeakSet[_Unread] = weakref.WeakSet()
        self.on_lost_work: Callable[[], None] | None = None
        """Set when the script ends. It is called for a later error that nobody reads."""

    def watch(self, outcome: Outcome, *, is_lost_work: bool) -> Callable[[], Any]:
        """Return an outcome like `outcome`, which raises, that is printed unless it is opened.

        It `is_lost_work` if an endpoint raised, in a call that a stop would have waited for.
        """
        unread = _Unread(outcome, self.on_lost_work if is_lost_work else None)
        self._outcomes.add(unread)
        return unread

    def show_all(self) -> None:
        """Print the errors that are still unread, because the proc is ending."""
        for unread in list(self._outcomes):
            unread.show()
