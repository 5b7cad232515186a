"""Ends a proc as the interpreter ends a script, from any thread."""

import atexit
import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from mesh_server.host.processes import linux
from mesh_server.host.processes.proc_setup import flush_files

_NOTICE_SECONDS = 3.0


def exit_proc(
    status: int, flush: Callable[[], object] = lambda: None, *, has_stuck_thread: bool = False
) -> NoReturn:
    """Wait for executors and non-daemon threads, run `atexit`, finalize the modules, and exit.

    It does not wait for the main thread, which may be stuck in an endpoint that was abandoned.
    `flush` sends the messages that the threads have left. A thread that came back from native code
    during finalization would abort the process, so `has_stuck_thread` skips that.
    """
    try:
        _join_threads()
        flush()
        atexit._run_exitfuncs()
        flush_files()  # Finalization misses a file that only a daemon or a stuck thread holds.
        linux.flush_c_streams()
        is_main = threading.current_thread() is threading.main_thread()
        if not has_stuck_thread and (is_main or sys.version_info < (3, 13)):
            linux.at_c_exit("_exit", status)  # The destructors of C++ libraries race their threads.
            linux.at_c_exit("fflush", 0)
            ctypes.pythonapi.Py_Exit(status)
        _drop_finalizable_globals()
        flush_files()
    finally:
        os._exit(status)


def _drop_finalizable_globals() -> None:
    """Stand in for finalization, where that is unsafe or, from Python 3.13 on, not possible."""
    spaces = [each for each in gc.get_objects() if type(each) is dict and "__builtins__" in each]
    spaces += [vars(each) for each in list(sys.modules.values()) if type(each) is type(sys)]
    for space in spaces:
        names = [name for name, value in list(space.items()) if hasattr(type(value), "__del__")]
        for name in names if space is not vars(sys) else ():
            space[name] = None


def _join_threads() -> None:
    internals: dict[str, Any] = vars(threading)
    if threading.current_thread() is not threading.main_thread():
        internals["_threading_atexits"].insert(0, _mark_main_thread_ended)  # It runs last.
    notice = threading.Timer(_NOTICE_SECONDS, _name_threads)
    notice.daemon = True
    if _awaited_threads():
        with suppress(RuntimeError):
            notice.start()
    shutdown, internals["_shutdown"] = internals["_shutdown"], lambda: None
    shutdown()
    notice.cancel()


def _mark_main_thread_ended() -> None:
    main = vars(threading.main_thread())
    if lock := main.get("_tstate_lock"):  # Up to Python 3.12.
        lock.release()
    else:
        (main.get("_os_thread_handle") or main["_handle"])._set_done()  # noqa: SLF001


def _awaited_threads() -> list[threading.Thread]:
    ours = threading.main_thread(), threading.current_thread()
    return [each for each in threading.enumerate() if not each.daemon and each not in ours]


def _name_threads() -> None:
    if names := ", ".join(repr(thread.name) for thread in _awaited_threads()):
        advice = "a thread that never ends needs daemon=True"
        print(f"actormesh: this proc's exit waits for {names}; {advice}", file=sys.stderr)
