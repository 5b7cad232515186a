"""Runs a rank's program in this process, as the `python` command would."""

import builtins
import contextlib
import dataclasses
import importlib.machinery
import os
import pkgutil
import runpy
import signal
import string
import subprocess
import sys
import types
from collections.abc import Sequence
from typing import Self

_NOT_FOUND = 127


@dataclasses.dataclass(frozen=True)
class Program:
    """What each rank runs."""

    kind: str
    """"script" or "module" for Python, and "command" for any other program."""
    target: str
    arguments: Sequence[str]
    python: str = ""
    """Another interpreter than the proc's own."""

    @property
    def needs_own_process(self) -> bool:
        """Whether it runs as the proc's child, because the proc's interpreter cannot run it."""
        return self.kind == "command" or bool(self.python)

    def for_rank(self, local_rank: str) -> Self:
        """Return this program with torchrun's macro `${local_rank}` expanded in its arguments."""
        templates = map(string.Template, self.arguments)
        expanded = [each.safe_substitute(local_rank=local_rank) for each in templates]
        return dataclasses.replace(self, arguments=expanded)

    def command_line(self) -> list[str]:
        """Return the command that would run it in a process of its own."""
        module = ["-m"] if self.kind == "module" else []
        python = [] if self.kind == "command" else [self.python or sys.executable, "-u", *module]
        return [*python, self.target, *self.arguments]


def run_program(program: Program, forwarded: Sequence[int]) -> int:
    """Run it on the main thread, and return its status. `forwarded` are the launcher's signals."""
    if program.needs_own_process:
        return _run_child(program.command_line(), forwarded)
    status: object = 0
    try:
        _run_as_main(program)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    return status & 0xFF if isinstance(status, int) else 1


def _run_as_main(program: Program) -> None:
    """Unlike `runpy.run_path`, this leaves `__main__` in place, for threads and exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv, sys.orig_argv = [program.target, *program.arguments], program.command_line()
    path = os.path.join(os.getcwd(), program.target)
    run_module = vars(runpy)["_run_module_as_main"]  # What the `python` command itself calls.
    if program.kind == "module":
        _prepend_to_path(os.getcwd())
        run_module(program.target)
    elif pkgutil.get_importer(path):  # A directory or a zip file, with a `__main__.py`.
        sys.path.insert(0, path)
        run_module("__main__", alter_argv=False)
    else:
        _prepend_to_path(os.path.dirname(os.path.realpath(path)))
        machinery, is_compiled = importlib.machinery, path.endswith(".pyc")
        kind = machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader
        loader = kind("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        if is_compiled:
            exec(loader.get_code("__main__") or "", vars(main))
        else:
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _prepend_to_path(directory: str) -> None:
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path.insert(0, directory)


def _run_child(command: Sequence[str], forwarded: Sequence[int]) -> int:
    """Run a command, and die of the signal that it dies of. Signals go to the process group."""
    for number in forwarded:
        signal.signal(number, lambda *_: None)
    try:
        code = subprocess.call(command)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        code = _NOT_FOUND
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code & 0xFF
