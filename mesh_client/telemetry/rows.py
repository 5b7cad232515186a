"""Lays spans out in rows. The trace format lets the spans of one row nest, but never cross."""

from dataclasses import dataclass, field

MAX_ROWS = 64


@dataclass
class _Row:
    open: list[int] = field(default_factory=list)
    """The spans that have not ended, outermost first."""
    latest: int = 0
    """The time of the last start or end."""


class Rows:
    """The rows of one track. A span lies under its parent if it can, or else in a free row."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._row_of: dict[int, int] = {}

    @property
    def is_idle(self) -> bool:
        """Whether no row holds an open span."""
        return not self._row_of

    def start(self, span: int, parent: int, start: int) -> None:
        """Reserve a place for a span."""
        index = self._row_of.get(parent)
        if (
            index is None
            or self._rows[index].open[-1] != parent
            or self._rows[index].latest > start
        ):
            index = self._free_row(start)
        if index is not None:
            self._row_of[span] = index
            self._rows[index].open.append(span)
            self._rows[index].latest = start

    def end(self, span: int, start: int, end: int) -> tuple[int | None, int]:
        """Return a span's row, or None if all are taken, and the time to draw it until."""
        index = self._row_of.get(span)
        if index is None:
            index = self._free_row(start)
        else:  # The spans under it that outlive it lose their place, and find one when they end.
            while span in self._row_of:
                del self._row_of[self._rows[index].open.pop()]
        if index is None:
            return None, end
        row = self._rows[index]
        row.latest = max(row.latest, end)  # Two threads may report their ends out of order.
        return index, row.latest

    def _free_row(self, since: int) -> int | None:
        for index, row in enumerate(self._rows):
            if not row.open and row.latest <= since:
                return index
        if len(self._rows) == MAX_ROWS:
            return None
        self._rows.append(_Row())
        return len(self._rows) - 1
