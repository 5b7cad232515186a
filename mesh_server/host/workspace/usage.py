"""Which trees running jobs use. Each holds a shared `flock`, which ends with its host agent."""

import contextlib
import fcntl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def _open_lock(record: Path) -> BinaryIO:
    return record.with_suffix(".used").open("a+b")  # NFS locks need both reading and writing.


def is_used(record: Path) -> bool:
    """Say whether any job holds the tree of `record`. Ask only while the workspace is locked."""
    with _open_lock(record) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Usage:
    """The trees that one job holds, by their record files. Any thread may `close` it."""

    def __init__(self) -> None:
        self._records: set[Path] = set()
        self._files = contextlib.ExitStack()
        self._mutex = threading.Lock()
        self._is_closed = False

    def add(self, record: Path) -> None:
        """Hold one more tree, from the end of the `set_aside` block that this is called in."""
        self._records.add(record)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Let go for a moment, so that `is_used` sees only other jobs. Lock the workspace first."""
        with self._mutex:
            self._files.close()
        try:
            yield
        finally:
            with self._mutex:
                for record in () if self._is_closed else self._records:
                    with contextlib.suppress(FileNotFoundError):  # Its workspace was removed.
                        fcntl.flock(self._files.enter_context(_open_lock(record)), fcntl.LOCK_SH)

    def close(self) -> None:
        """Let go for good."""
        with self._mutex:
            self._is_closed = True
            self._files.close()
