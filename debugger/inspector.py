"""`Inspector`: has debugpy answer an editor's questions about the frames of one pause.

This is the only module that uses debugpy. Its engine, pydevd, gets neither a socket nor the tracing
of any thread: requests are handed to it on the paused thread, and `Bridge` does the stepping.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

Json = dict[str, Any]

_SETTINGS = {"PYDEVD_USE_SYS_MONITORING": "0", "PYDEVD_DISABLE_FILE_VALIDATION": "1"}


@contextlib.contextmanager
def _importing_quietly() -> Iterator[None]:
    """Give debugpy's import its settings, and then undo what it does to the actor's process."""
    before, hooks = dict(os.environ), (sys.breakpointhook, sys.__breakpointhook__)
    os.environ.update(_SETTINGS)
    try:
        yield
    finally:
        sys.breakpointhook, sys.__breakpointhook__ = hooks
        for name in [each for each in os.environ if each.startswith("PYDEVD_")]:
            del os.environ[name]
        os.environ.update({name: before[name] for name in before if name.startswith("PYDEVD_")})


with _importing_quietly():
    import debugpy.server  # noqa: F401 (it makes the modules below importable)

    # isort: split
    import pydevd
    from _pydevd_bundle._debug_adapter import pydevd_base_schema, pydevd_schema
    from _pydevd_bundle.pydevd_constants import get_current_thread_id
    from _pydevd_bundle.pydevd_frame_utils import FramesList
    from _pydevd_bundle.pydevd_process_net_command_json import PyDevJsonCommandProcessor


class _Writer:
    """Stands in for the thread with which pydevd writes to its socket."""

    def __init__(self, send: Callable[[Json], None]) -> None:
        self._send = send

    def add_command(self, command: Any) -> None:
        if command.as_dict:
            self._send(command.as_dict)

    def empty(self) -> bool:
        return True


class Inspector:
    """Shows, evaluates and sets variables. Get one from `inspecting`."""

    def __init__(self, engine: Any, thread: str) -> None:
        self._engine = engine
        self._thread = thread
        self._processor = PyDevJsonCommandProcessor(pydevd_base_schema.from_json)

    def frame_id(self, frame: FrameType) -> int:
        """Return the number by which requests name a frame."""
        described = pydevd_schema.StackFrame(id(frame), "", 0, 0)
        return int(described.to_dict(update_ids_to_dap=True)["id"])

    def answer(self, request: Json) -> None:
        """Carry out a request. pydevd queues the work for the paused thread, which is this one."""
        self._processor.process_net_command_json(self._engine, json.dumps(request))
        for thread in (self._thread, "*"):
            work, _ = self._engine.get_internal_queue_and_event(thread)
            while not work.empty():
                work.get().do_it(self._engine)


@contextlib.contextmanager
def inspecting(frames: Iterable[FrameType], send: Callable[[Json], None]) -> Iterator[Inspector]:
    """Return an inspector of this thread's frames, innermost first. Its answers go to `send`."""
    engine = pydevd.PyDB(set_as_global=False)
    atexit.unregister(pydevd.stoptrace)
    engine.writer = _Writer(send)
    engine.is_output_redirected = True  # Or it would redirect the output of every thread.
    thread, listed = get_current_thread_id(threading.current_thread()), FramesList()
    for frame in frames:
        listed.append(frame)
    try:
        with engine.suspended_frames_manager.track_frames(engine) as tracker:
            tracker.track(thread, listed)
            yield Inspector(engine, thread)
    finally:
        engine.dispose_and_kill_all_pydevd_threads(wait=False)
