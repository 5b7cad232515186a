"""A template's process, and the descriptors that join it to its host agent."""

import os
import runpy
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NoReturn

from mesh_server.host.processes import protocol
from mesh_server.host.processes.proc_setup import EnvironmentChange
from mesh_server.transport.bulk.memory import create_memfd


class TemplateProcess:
    """Starts a template, once, with `execute` or with `fork`. It needs no event loop."""

    pid: int

    def __init__(self, arguments: Sequence[str]) -> None:
        """Open the descriptors. `arguments` is the `SCRATCH [MODULE...]` of `template.serve`."""
        with ExitStack() as ours, ExitStack() as theirs:
            requests, self.requests = os.pipe()
            theirs.callback(os.close, requests)
            ours.callback(os.close, self.requests)
            self.reports, reports = socket.socketpair(type=socket.SOCK_SEQPACKET)
            theirs.enter_context(reports)
            ours.enter_context(self.reports)
            self.stderr = create_memfd()
            ours.callback(os.close, self.stderr)
            self.descriptors, self._theirs = ours.pop_all(), theirs.pop_all()
        self._their_reports = reports
        self._passed = requests, reports.fileno()
        self._arguments = [protocol.TEMPLATE_FLAG, *map(str, self._passed), *arguments]
        self._executed: subprocess.Popen[bytes] | None = None
        self.returncode: int | None = None

    def execute(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        """Start a new interpreter. Raises OSError or ValueError if that is impossible."""
        with self._theirs, ExitStack() as on_error:
            on_error.push(self.descriptors)
            self._executed = subprocess.Popen(
                [*command, *self._arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.stderr,
                pass_fds=self._passed,
                cwd="/",
                env=env,
                start_new_session=True,
            )
            on_error.pop_all()
        self.pid = self._executed.pid

    def fork(self, entry: str, env: Mapping[str, str]) -> None:
        """Run the module `entry` in a copy of this process, which must have only one thread."""
        self.pid = os.fork()
        if not self.pid:
            self._become_template(entry, env)
        self._theirs.close()

    def poll(self) -> int | None:
        """Reap the process if it has ended, and return its exit code."""
        if self._executed:
            self.returncode = self._executed.poll()
        elif self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def _become_template(self, entry: str, env: Mapping[str, str]) -> NoReturn:
        """In the forked child, set up what `execute` would have, and run `entry`."""
        os.setsid()
        os.chdir("/")
        null = os.open(os.devnull, os.O_RDWR)
        for stream, target in enumerate((null, null, self.stderr)):
            os.dup2(target, stream)
        os.close(null)
        self.descriptors.close()
        self._their_reports.detach()
        EnvironmentChange(env).apply()
        sys.argv[1:] = self._arguments
        runpy.run_module(entry, run_name="__main__", alter_sys=True)
        sys.exit()
