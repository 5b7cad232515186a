"""Amounts as findings give them."""

from mesh_server.model.limits import MIB


def period(seconds: float) -> str:
    """Return "12 s", "7 min" or "2.5 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Return "310 MiB" or "2.5 GiB"."""
    return f"{count / MIB:.0f} MiB" if count < 1024 * MIB else f"{count / MIB / 1024:.1f} GiB"
