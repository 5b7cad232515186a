"""Runs a user's program in this interpreter, as the `python` command would."""

import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def run_as_main(script_args: Sequence[str]) -> None:
    """Run `[script, *args]` or `["-m", module, *args]`. Only an exit with a status raises."""
    try:
        _run(script_args)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise


def _run(script_args: Sequence[str]) -> None:
    match script_args:
        case ["-m", module, *args]:
            with _command_line([module, *args], Path.cwd()):
                runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *args] if script != "-m":
            with _command_line([script, *args], Path(script).resolve().parent):
                runpy.run_path(script, run_name="__main__")
        case _:
            raise ValueError(
                f"script_args must be [script, *args] or ['-m', module, *args], not {script_args!r}"
            )


@contextmanager
def _command_line(argv: list[str], import_root: Path) -> Iterator[None]:
    """Set `sys.argv` and `sys.path` as the `python` command would, and restore them afterwards."""
    saved = sys.argv, sys.path
    sys.argv, sys.path = argv, [str(import_root), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path = saved
