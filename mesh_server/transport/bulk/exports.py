"""The files that say how NIXL reaches a registration, and which transfers are doing so.

The owner writes the description, and its host agent hands that out and notes each transfer. So a
transfer needs nothing from the owner's interpreter, and the owner knows if any is unfinished.
"""

import shutil
from pathlib import Path

_DESCRIPTION = "description"
_NOTE = ".transfer"


class Export:
    """The directory beside the registration's file `path`. It exists only if NIXL serves that."""

    def __init__(self, path: Path) -> None:
        self._directory = path.with_suffix(".export")

    def describe(self, description: bytes) -> None:
        """Write or replace the description, at once."""
        self._directory.mkdir(exist_ok=True)
        (draft := self._directory / "draft").write_bytes(description)
        draft.rename(self._directory / _DESCRIPTION)

    def begin(self, transfer: int) -> bytes:
        """Note a transfer and return the description, if there is one. Hold the registration."""
        try:
            (self._directory / f"{transfer}{_NOTE}").touch()
            return (self._directory / _DESCRIPTION).read_bytes()
        except FileNotFoundError:
            return b""

    def end(self, transfer: int) -> None:
        """Note that a transfer has finished."""
        (self._directory / f"{transfer}{_NOTE}").unlink(missing_ok=True)

    def is_in_use(self) -> bool:
        """Whether a transfer has begun and not finished."""
        return any(self._directory.glob(f"*{_NOTE}"))

    def remove(self) -> None:
        """Remove the files."""
        shutil.rmtree(self._directory, ignore_errors=True)
