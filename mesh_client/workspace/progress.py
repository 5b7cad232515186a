"""Tells the user how a sync is going."""

import sys
import time
from collections.abc import Sequence

from mesh_api.v1 import workspace_pb2 as wire
from mesh_client.workspace.api import SyncResult
from mesh_server.model.limits import MIB

_INTERVAL_SECONDS = 2.0


class Progress:
    """Writes whole lines to stderr, which suits a terminal, a notebook and a log alike."""

    def __init__(self) -> None:
        self.bytes = 0
        self._files = 0
        self._shown = time.monotonic()

    def advance(self, batch: Sequence[wire.Change]) -> None:
        """Count a batch that a host has taken."""
        self.bytes += sum(len(change.data) for change in batch)
        self._files += sum(change.kind == wire.CHANGE_KIND_FILE for change in batch)
        if time.monotonic() >= self._shown + _INTERVAL_SECONDS:
            self._show(f"{self._files:,} files and {self.bytes / MIB:,.1f} MiB so far")

    def finish(self, result: SyncResult) -> None:
        """Show the totals."""
        self._show(
            f"{len(result.sent):,} sent ({self.bytes:,} bytes), {len(result.deleted):,} deleted, "
            f"{result.unchanged:,} unchanged, {len(result.skipped):,} skipped"
        )

    def _show(self, text: str) -> None:
        self._shown = time.monotonic()
        print(f"workspace sync: {text}", file=sys.stderr)
