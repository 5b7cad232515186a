"""The template: a process that does the slow imports once, and then forks procs on request."""

import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from mesh_server.host.processes import (
    exit_messages,
    linux,
    orphans,
    preload,
    proc_setup,
    protocol,
    signals,
    thread_pools,
)
from mesh_server.host.processes.cpu_binding import apply_bind
from mesh_server.host.processes.proc_exit_watcher import ProcExitWatcher
from mesh_server.host.processes.recipe import THREADS_VARIABLE, Recipe

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SHELL_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "_")
_PARENT_DIED = signal.SIGRTMIN
_COULD_NOT_START = 127
_REASON_CHARACTERS = 4000


def serve() -> None:
    """Run as a template if the arguments ask for that. Returns only in a process that is a proc.

    A template's arguments are `--template REQUESTS REPORTS SCRATCH [MODULE...]`: two descriptors,
    the directory to remove if the host agent dies, and the modules to preload. A forked proc
    must call `signals.unblock` once it has its handlers.
    """
    if sys.argv[1:2] != [protocol.TEMPLATE_FLAG]:
        proc_setup.set_up_execed()
        return
    requests, reports, scratch, *modules = sys.argv[2:]
    _reset_signals()
    template = _Template(int(requests), socket.socket(fileno=int(reports)), scratch)
    template.preload(modules)
    template.run()


class _Template:
    """The template's main loop. It runs on one thread, so that no lock is held across a fork."""

    _recipe: Recipe
    _change: proc_setup.EnvironmentChange

    def __init__(self, requests: int, reports: socket.socket, scratch: str) -> None:
        self._requests = requests
        self._reports = reports
        self._scratch = scratch
        self._watcher = ProcExitWatcher(self._report)
        self._poller = select.poll()
        self._poller.register(requests, select.POLLIN)
        self._poller.register(self._watcher, select.POLLIN)
        self._config = protocol.Configure({}, ())
        self._set_while_loading: dict[str, str] = {}
        os.set_inheritable(requests, False)
        reports.set_inheritable(False)

    def preload(self, modules: Sequence[str]) -> None:
        """Import `modules`, then the user's. That takes seconds, and the host agent may die."""
        signal.signal(_PARENT_DIED, lambda *_: self._exit_without_host_agent())
        linux.signal_on_parent_death(_PARENT_DIED)
        if self._poller.poll(0):
            self._exit_without_host_agent()
        gc.freeze()
        gc.enable()
        for name in modules:
            # Another interpreter than the controller's need not have the module.
            with suppress(ModuleNotFoundError):
                importlib.import_module(name)
        try:
            preload.import_requested(lambda *source: self._report(protocol.Loading(*source)))
        except preload.PreloadError as error:
            self._report(protocol.Unfit(str(error)[:_REASON_CHARACTERS]))
            self._watcher.kill_all()
            os._exit(_COULD_NOT_START)
        linux.signal_on_parent_death(0)
        signal.signal(_PARENT_DIED, signal.SIG_DFL)
        thread_pools.find_blas()
        # Freeing these caches in each proc instead would copy every page that they lie on.
        proc_setup.clear_import_caches()
        gc.freeze()

    def run(self) -> None:
        """Serve the host agent. Returns only in a forked child."""
        self._watcher.start()
        self._report(protocol.Ready())
        while True:
            ready = dict(self._poller.poll())
            if self._watcher.fileno() in ready:
                self._watcher.reap()
            if self._requests in ready and self._serve_request():
                return

    def _serve_request(self) -> bool:
        """Act on one request, and say whether this process is now a proc."""
        try:
            request = protocol.read_request(self._requests)
        except EOFError:
            self._exit_without_host_agent()
        match request:
            case protocol.Configure():
                self._configure(request)
            case protocol.Prepare(recipe):
                self._recipe = recipe
                env = {**recipe.env, **self._kept_variables(recipe)}
                self._change = proc_setup.EnvironmentChange(env)
            case protocol.Fork(mark, own):
                return self._fork(mark, own)
            case protocol.Kill(mark):
                self._watcher.kill(mark)
            case protocol.Quit():
                self._watcher.kill_all()
                os._exit(0)
        return False

    def _configure(self, config: protocol.Configure) -> None:
        self._config = config
        changed = os.environ.items() - config.env.items()
        self._set_while_loading = {name: v for name, v in changed if name not in _SHELL_VARIABLES}

    def _exit_without_host_agent(self) -> NoReturn:
        self._watcher.kill_all()
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)

    def _report(self, report: protocol.Report, descriptors: Sequence[int] = ()) -> None:
        # If the host agent has died, the next read of a request finds that out.
        with suppress(ConnectionError):
            protocol.send_report(self._reports, report, descriptors)

    def _fork(self, mark: str, own: Mapping[str, str]) -> bool:
        oom_kills, template = exit_messages.oom_kills(), os.getpid()
        with ExitStack() as pipes:
            try:
                readers, writers = zip(_pipe(pipes), _pipe(pipes), strict=True)
                pid = os.fork()
            except OSError as error:
                self._report(protocol.Failed(mark, exit_messages.describe_fork_error(error)))
                self._report(protocol.Exited(mark, ""))
                return False
            if pid:
                self._watcher.add(pid, mark, oom_kills)
                self._report_start(mark, pid, readers)
            else:
                self._become_proc(mark, own, template, writers)
        return not pid

    def _report_start(self, mark: str, pid: int, readers: Sequence[int]) -> None:
        try:
            self._report(protocol.Started(mark, pid), readers)
        except OSError as error:
            self._watcher.kill(mark)
            self._report(protocol.Failed(mark, f"its output could not be connected: {error}"))

    def _become_proc(
        self, mark: str, own: Mapping[str, str], parent: int, output: Sequence[int]
    ) -> None:
        recipe = self._recipe
        try:
            _detach(mark, parent, output)
            self._watcher.close()
            _enter(recipe.cwd)
            if recipe.umask is not None:
                os.umask(recipe.umask)
            apply_bind(recipe.bind)
            own = {**own, orphans.MARK_VARIABLE: mark}
            if THREADS_VARIABLE not in recipe.env:
                own[THREADS_VARIABLE] = _thread_share(recipe)
            if recipe.command:
                env = {**recipe.env, **own}
                _exec(
                    recipe.command, proc_setup.environment_for_exec(recipe, env, self._config.roots)
                )
            proc_setup.set_up_forked(recipe, self._change, own)
        except Exception as error:
            self._report(protocol.Failed(mark, str(error)[:_REASON_CHARACTERS]))
            os._exit(_COULD_NOT_START)
        self._reports.close()
        os.close(self._requests)

    def _kept_variables(self, recipe: Recipe) -> dict[str, str]:
        """Return what imports or a wrapper script would set in a fresh interpreter too."""
        return {
            name: value
            for name, value in self._set_while_loading.items()
            if recipe.env.get(name) == self._config.env.get(name)
        }


def _reset_signals() -> None:
    """Reset the signals that the host agent ignores or blocks, as both survive an exec.

    A scheduler's signals are blocked for good, as a template ends only with its host agent.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, signals.ENDING + signals.WARNING)
    for number in signal.valid_signals().difference(_IGNORED_BY_PYTHON):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _pipe(stack: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        stack.callback(os.close, end)
    return ends


def _detach(mark: str, parent: int, output: Sequence[int]) -> None:
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(_COULD_NOT_START)
    os.setsid()
    linux.overwrite_variable(orphans.MARK_VARIABLE, mark)
    for stream, writer in enumerate(output, start=1):
        os.dup2(writer, stream)


def _enter(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise OSError(f"can't enter the directory {directory!r}: {error.strerror}") from None


def _thread_share(recipe: Recipe) -> str:
    return str(max(1, min(recipe.threads, len(os.sched_getaffinity(0)))))


def _exec(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    signals.unblock()
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise OSError(f"can't run the command {command[0]!r}: {error.strerror}") from None
