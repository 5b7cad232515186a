"""Where a dead proc is noticed: its parent, the template, gets SIGCHLD and reads its wait status.

No timeout ever declares a proc dead. The status goes to the host agent as `protocol.Exited`, which
`TemplateHandle` passes on to the proc's `Observer`. If the template itself dies, the kernel kills
its procs, and `TemplateHandle` reports them all.
"""

import os
import signal
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mesh_server.host.processes import exit_messages, linux, orphans, protocol


class _Child(NamedTuple):
    mark: str
    oom_kills_at_start: int


class ProcExitWatcher:
    """A template's table of live procs. Poll it for reading, and call `reap` when it is ready."""

    def __init__(self, report: Callable[[protocol.Exited], None]) -> None:
        self._report = report
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._procs: dict[int, _Child] = {}
        self._dying_orphans: set[int] = set()

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when a child has ended."""
        return self._wakeup_reader

    def start(self) -> None:
        """Start to catch SIGCHLD, for procs and for the processes that they leave behind."""
        linux.adopt_orphans()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def close(self) -> None:
        """In a forked proc, drop the signal handler and the pipe that it inherited."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._wakeup_reader)
        os.close(self._wakeup_writer)

    def add(self, pid: int, mark: str, oom_kills_at_start: int) -> None:
        """Watch a proc that has just been forked."""
        self._procs[pid] = _Child(mark, oom_kills_at_start)

    def kill(self, mark: str) -> None:
        """Kill a proc, unless it has been reaped. Until then its pid cannot be reused."""
        for pid, proc in self._procs.items():
            if proc.mark == mark:
                os.kill(pid, signal.SIGKILL)

    def kill_all(self) -> None:
        """Kill every descendant of the template, and report the procs among them."""
        self._report_exits(orphans.kill_descendants())

    def reap(self) -> None:
        """Collect the wait status of each dead proc, kill what it left behind, and report it."""
        os.read(self._wakeup_reader, 1 << 16)
        ended = dict(orphans.reap())
        if any(pid in self._procs or pid in self._dying_orphans for pid in ended):
            live = {pid: proc.mark for pid, proc in self._procs.items() if pid not in ended}
            self._dying_orphans = orphans.kill_orphans(live)
        self._report_exits(ended.items())

    def _report_exits(self, ended: Iterable[tuple[int, int]]) -> None:
        for pid, code in ended:
            if proc := self._procs.pop(pid, None):
                summary = exit_messages.summarize(code, proc.oom_kills_at_start)
                self._report(protocol.Exited(proc.mark, summary, code))
