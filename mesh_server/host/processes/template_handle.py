"""The host agent's side of one template."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from mesh_server.host.processes import exit_messages, orphans, preload, protocol
from mesh_server.host.processes.process import Observer, Process
from mesh_server.host.processes.recipe import Recipe
from mesh_server.host.processes.template_process import TemplateProcess

_START_SECONDS = 600
_QUIT_SECONDS = 2
_POLL_SECONDS = 0.001
_NEVER_STARTED = "was killed before it started"


class TemplateHandle:
    """Sends requests to a template, and passes its reports on to each proc's `Process`.

    If the template dies, every proc that it forked is reported as ended.
    """

    def __init__(
        self,
        child: TemplateProcess,
        config: protocol.Configure,
        on_idle: Callable[[], None],
    ) -> None:
        """Take charge of `child`, which is running. `on_idle` is called when it has no procs."""
        self._loop = asyncio.get_running_loop()
        self._config = config
        self._on_idle = on_idle
        self._procs: dict[str, Process] = {}
        self._waiting: dict[str, tuple[Recipe, protocol.Fork]] = {}
        self._prepared: Recipe | None = None
        self._sources: dict[str, preload.Stamp] = {}
        self._unsent = bytearray()
        self._ready = False
        self._disconnected = asyncio.Event()
        self._child, self._requests, self._reports = child, child.requests, child.reports
        os.set_blocking(self._requests, False)
        self._reports.setblocking(False)
        self._deadline = self._loop.call_later(_START_SECONDS, self._on_start_timeout)
        self._loop.add_reader(self._reports.fileno(), self._receive)
        self.usable = True
        """Whether it still takes launches."""
        self.finished = self._loop.create_task(self._await_end())
        """Done once the template and its procs are gone."""

    @property
    def load(self) -> int:
        """The number of its procs, running or asked for."""
        return len(self._procs)

    def is_outdated(self) -> bool:
        """Whether a file that it has preloaded has changed since."""
        if self.usable and not self._ready:
            self._receive()  # It may have read more files.
        return any(preload.stamp_of(path) != stamp for path, stamp in self._sources.items())

    def launch(self, recipe: Recipe, own: Mapping[str, str], observer: Observer) -> Process:
        """Have a proc forked, as soon as the template is ready."""
        mark = orphans.new_mark()
        process = self._procs[mark] = Process(observer, partial(self._kill, mark))
        if self._ready:
            self._fork(recipe, protocol.Fork(mark, own))
        else:
            self._waiting[mark] = recipe, protocol.Fork(mark, own)
        return process

    def quit(self) -> None:
        """Begin to end the template and its procs."""
        if not self.usable:
            return
        self.usable = False
        for mark in list(self._waiting):
            self._kill(mark)
        if self._ready:
            self._send(protocol.Quit())
            self._deadline = self._loop.call_later(_QUIT_SECONDS, self._kill_template)
        else:
            self._kill_template()

    def _fork(self, recipe: Recipe, request: protocol.Fork) -> None:
        if recipe != self._prepared:
            self._prepared = recipe
            self._send(protocol.Prepare(recipe))
        self._send(request)

    def _send(self, request: protocol.Request) -> None:
        if not self._disconnected.is_set():
            self._unsent += protocol.encode_request(request)
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._requests, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # The template has died, which `_receive` finds out.
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._requests, self._flush)
        else:
            self._loop.remove_writer(self._requests)

    def _receive(self) -> None:
        try:
            while True:
                self._handle(*protocol.receive_report(self._reports))
        except BlockingIOError:
            pass
        except EOFError:
            self.usable = False
            self._loop.remove_reader(self._reports.fileno())
            self._loop.remove_writer(self._requests)
            self._disconnected.set()

    def _handle(self, report: protocol.Report, pipes: list[int]) -> None:
        match report:
            case protocol.Loading(path, stamp):
                self._sources.setdefault(path, stamp)
            case protocol.Unfit(reason):
                self.usable = False
                for process in self._procs.values():
                    process.failed(reason)
            case protocol.Ready():
                self._on_ready()
            case protocol.Started(mark, pid):
                self._procs[mark].started(pid, pipes)
                if len(pipes) < 2:
                    self._procs[mark].failed("the host agent has too many open files (ulimit -n)")
                    self._kill(mark)
            case protocol.Failed(mark, reason):
                self._procs[mark].failed(reason)
            case protocol.Exited(mark, summary, code):
                self._procs[mark].exit_code = code
                self._end(mark, summary)

    def _on_ready(self) -> None:
        self._ready = True
        self._deadline.cancel()
        self._send(self._config)
        for recipe, request in self._waiting.values():
            self._fork(recipe, request)
        self._waiting.clear()

    def _kill(self, mark: str) -> None:
        if self._waiting.pop(mark, None):
            self._end(mark, _NEVER_STARTED)
        elif mark in self._procs:
            # Only the template knows whether the pid is still this proc's.
            self._send(protocol.Kill(mark))

    def _end(self, mark: str, summary: str) -> None:
        self._procs.pop(mark).ended(summary)
        if not self._procs:
            self._on_idle()

    def _on_start_timeout(self) -> None:
        for process in self._procs.values():
            process.failed(f"its template was not ready after {_START_SECONDS} s")
        self._kill_template()

    def _kill_template(self) -> None:
        if self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._child.pid, signal.SIGKILL)  # A new fork has no group yet.
                os.killpg(self._child.pid, signal.SIGKILL)

    async def _await_end(self) -> None:
        with self._child.descriptors:
            await self._disconnected.wait()
            self._deadline.cancel()
            self._deadline = self._loop.call_later(_QUIT_SECONDS, self._kill_template)
            while (code := self._child.poll()) is None:
                await asyncio.sleep(_POLL_SECONDS)
            self._deadline.cancel()
            if self._ready and self._procs:
                sessions = {process.pid for process in self._procs.values()} - {0}
                try:
                    await asyncio.to_thread(orphans.kill_strays, sessions, set(self._procs))
                except RuntimeError:  # No thread could be started.
                    orphans.kill_strays(sessions, set(self._procs))
            self._end_all(exit_messages.describe_exit(code))

    def _end_all(self, ending: str) -> None:
        start = max(os.fstat(self._child.stderr).st_size - exit_messages.TAIL_BYTES, 0)
        stderr = os.pread(self._child.stderr, exit_messages.TAIL_BYTES, start)
        procs, self._procs, self._waiting = self._procs, {}, {}
        for process in procs.values():
            verb = "was killed because" if process.pid else "could not start:"
            process.ended(f"{verb} its template (pid {self._child.pid}) {ending}", stderr)
