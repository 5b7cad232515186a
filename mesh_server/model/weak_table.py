"""A table of weakly held values that is safe without a lock."""

import weakref
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakTable(Generic[K, V]):
    """Like a `WeakValueDictionary`, but `setdefault` gives racing threads the same value."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def get(self, key: K) -> V | None:
        """Return the value of `key`, if it is still alive."""
        reference = self._references.get(key)
        return reference() if reference else None

    def setdefault(self, key: K, value: V) -> V:
        """Return the live value of `key`, which becomes `value` if there is none."""
        references = self._references

        def remove(dead: weakref.ref[V]) -> None:
            if key in references and references[key] is dead:
                del references[key]

        while True:
            reference = references.setdefault(key, weakref.ref(value, remove))
            if (found := reference()) is not None:
                return found
            remove(reference)

    def values(self) -> list[V]:
        """Return the values that are alive."""
        found = (reference() for reference in list(self._references.values()))
        return [value for value in found if value is not None]
