"""Prints the error of a call whose future is dropped, or left at the job's end, unread."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from mesh_client.calls.future import Outcome, value_of


class _Unread:
    """An outcome that raises. It prints its error, unless it is opened."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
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

    __del__ = show


class UnreadErrors:
    """The failed calls of one proc whose futures have not been read."""

    def __init__(self) -> None:
        self._outcomes: weakref.WeakSet[_Unread] = weakref.WeakSet()

    def watch(self, outcome: Outcome) -> Callable[[], Any]:
        """Return an outcome like `outcome`, which raises, that is printed unless it is opened."""
        unread = _Unread(outcome)
        self._outcomes.add(unread)
        return unread

    def show_all(self) -> None:
        """Print the errors that are still unread, because the proc is ending."""
        for unread in list(self._outcomes):
            unread.show()
