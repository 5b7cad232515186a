"""Runs a user's program in this interpreter, as the `python` command would."""

import runpy
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path


def run_as_main(script_args: Sequence[str]) -> None:
    """Run `[script, *args]` or `["-m", module, *args]`. Only an exit with a status raises."""
    match script_args:
        case ["-m", target, *args]:
            run, import_root = partial(runpy.run_module, alter_sys=True), Path.cwd()
        case [target, *args] if target != "-m":
            run, import_root = partial(runpy.run_path), Path(target).resolve().parent
        case _:
            raise ValueError(
                f"script_args must be [script, *args] or ['-m', module, *args], not {script_args!r}"
            )
    saved = sys.argv, sys.path
    sys.argv, sys.path = [target, *args], [str(import_root), *sys.path]
    try:
        run(target, run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        sys.argv, sys.path = saved
