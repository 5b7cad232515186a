"""A pdb for one thread of one actor. It talks to the coordinator instead of a terminal."""

import bdb
import code
import contextlib
import dis
import linecache
import pdb
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from types import FrameType, TracebackType
from typing import Any, Protocol

from debugger.capture import captured
from debugger.frames import Frames
from debugger.pdb_stream import PdbStream, Resumed, printable
from mesh_api.v1.debugger_pb2 import DebugEvent, Pause, Prompt

_SUSPENDING = {dis.opmap["YIELD_VALUE"], dis.opmap["RESUME"]}
_MAX_ERROR = 300


class Debuggee(Protocol):
    """What a bridge needs of the actor that it debugs."""

    def emit(self, event: DebugEvent) -> None:
        """Send an event to the coordinator. Thread-safe."""

    def identify(self) -> Pause:
        """Return a `Pause` with the actor's name, rank and host filled in."""

    def is_stopping(self) -> bool:
        """Whether the actor is being stopped, and so must not pause."""

    def note_pause(self) -> Callable[[], bool] | None:
        """Record that the running code pauses.

        Returns a function that tells whether the paused call has ended, or None outside a call.
        """

    def watch(self, is_settled: Callable[[], bool]) -> None:
        """Call `is_settled` now and then, on another thread, until it returns true."""

    def find_source(self, frame: FrameType) -> None:
        """Put a frame's source in `linecache`, from the controller if this host lacks the file."""

    def synced_directories(self) -> Mapping[str, str]:
        """Return each directory that has been synced to this host, with the one that it mirrors."""


class Bridge(pdb.Pdb):
    """The pdb of one actor thread. It outlasts a pause, so its breakpoints hold in later calls."""

    def __init__(self, debuggee: Debuggee, frames: Frames) -> None:
        self.stream = PdbStream(
            debuggee.emit, self._describe, debuggee.is_stopping, self._has_editor
        )
        stream: Any = self.stream
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self.breaks = {}  # bdb starts with those of every debugger in the process.
        self._debuggee = debuggee
        self._frames = frames
        self._own_breaks: list[bdb.Breakpoint] = []
        self._is_paused = False
        self._error = ""
        self._lock = threading.Lock()
        self._is_over: Callable[[], bool] | None = None
        self._outermost: FrameType | None = None
        self._is_tracking = False

    def pause(self, frame: FrameType, header: str | None = None) -> None:
        """Do what `breakpoint()` does, in `frame`."""
        if self._may_pause():
            self._begin()
            if header is not None:
                self.message(header)
            self.set_trace(frame)

    def post_mortem(self, error: BaseException) -> None:
        """Pause where `error` was raised, if that was in the user's code."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not self._may_pause() or all(map(self._frames.is_runtime, frames)):
            return
        self._begin()
        self.reset()
        self.botframe = [frame for frame, _ in traceback.walk_stack(sys._getframe())][-1]
        self._error = "".join(traceback.format_exception_only(error)).strip()
        self.message(f"Post-mortem: {self._error}")
        try:
            self.interaction(None, error.__traceback__)
        finally:
            self._error = ""
            self._resume()
        if self.breaks or self._has_editor():
            sys.settrace(self.trace_dispatch)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Trace as pdb does, but never step from one call into the next."""
        if self.stream.released or self._debuggee.is_stopping():
            self._clear_breaks()
            self._resume()
        elif self._is_tracking and self._is_settled():
            self._resume()
        result = super().trace_dispatch(frame, event, arg)
        if frame is self._outermost and event == "return" and not is_suspending(frame):
            self._finish()
        return result

    def stop_here(self, frame: FrameType) -> bool:
        """Step over the runtime's code."""
        return super().stop_here(frame) and self._frames.is_for_user(frame)

    def break_here(self, frame: FrameType) -> bool:
        """Allow for another actor of the process having cleared a breakpoint."""
        try:
            return super().break_here(frame)
        except KeyError:
            return False

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        """Ignore the end of a coroutine, which bdb reports in whatever frame awaited it."""
        if self._frames.is_for_user(frame):
            super().user_exception(frame, exc_info)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> Any:
        """Return the user's frames only."""
        stack, index = super().get_stack(f, t)
        shown = {frame for frame, _ in traceback.walk_tb(t) if not self._frames.is_runtime(frame)}
        shown.update([f, *self._frames.of_call(f)] if f else ())
        for frame in shown:
            self._debuggee.find_source(frame)
        index = sum(frame in shown for frame, _ in stack[: index + 1]) - 1
        return [entry for entry in stack if entry[0] in shown], index

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        """Serve commands until one resumes, or the session is released."""
        self._track_call(frame)
        self._is_paused = True
        try:
            super().interaction(frame, traceback)
        except Resumed:
            self.forget()
            self._clear_breaks()
            self._resume()
        finally:
            self._is_paused = False
            self.curframe_locals = {}
            self._debuggee.emit(DebugEvent(running=True))
        if self._is_over:
            self._debuggee.watch(self._is_settled)
        elif sys.gettrace() is None:  # Nothing will show when this code ends.
            self._finish()

    def onecmd(self, line: str) -> bool:
        """Run a pdb command and capture what it prints. Its errors never reach the actor."""
        try:
            with captured(self.stream, self.displayhook):
                return super().onecmd(line)
        except (Exception, SystemExit) as error:
            self.error("".join(traceback.format_exception_only(error)).strip())
            return False
        finally:
            self.stream.end_line()

    def default(self, line: str) -> None:
        """Run a statement. pdb's own way would redirect the output of every thread."""
        if self.curframe:
            statement = compile(line.removeprefix("!").strip() + "\n", "<stdin>", "single")
            exec(statement, self.curframe.f_globals, self.curframe_locals)

    def set_break(self, *args: Any, **kwargs: Any) -> Any:
        """Set a breakpoint, and note that it is this actor's."""
        if (error := super().set_break(*args, **kwargs)) is None:
            self._own_breaks.append(self.get_breaks(self.canonic(args[0]), args[1])[-1])
        return error

    def do_clear(self, arg: str) -> Any:
        """Clear the breakpoint with this number or FILE:LINE, or else all of this actor's."""
        if arg:
            return super().do_clear(arg)
        self._clear_breaks()
        return self.message("Deleted all breakpoints")

    def do_interact(self, arg: str) -> None:
        """Start a Python prompt with the frame's names, until `exit()`."""
        if self.curframe:
            _Interpreter(self.stream, {**self.curframe.f_globals, **self.curframe_locals}).serve()

    def do_quit(self, arg: str) -> None:
        """Not available: `detach` leaves the actor paused, and `continue` resumes it."""
        self.error("an actor cannot quit or restart: use `detach` or `continue`")

    do_cl = do_clear
    do_q = do_exit = do_EOF = do_run = do_restart = do_quit

    def _has_editor(self) -> bool:
        return False

    def _may_pause(self) -> bool:
        return not self._is_paused and not self._debuggee.is_stopping()

    def _begin(self) -> None:
        sys.settrace(None)
        if self.stream.released:
            self._clear_breaks()
        self._is_settled()
        self._is_tracking = False
        self.stream.begin()

    def _track_call(self, frame: FrameType | None) -> None:
        """Record which call is paused, so that its end can be reported."""
        is_over = self._debuggee.note_pause()
        frames = self._frames.of_call(frame) if frame and not is_over else []
        with self._lock:
            self._is_over, self._is_tracking = is_over, True
            self._outermost = frames[-1] if frames else None

    def _is_settled(self) -> bool:
        """Report the tracked call's end if it has come, and return whether none is tracked now.

        Thread-safe.
        """
        with self._lock:
            if self._is_over and self._is_over():
                self._is_over = None
                self._debuggee.emit(DebugEvent(finished=True))
            return self._is_over is None and self._outermost is None

    def _finish(self) -> None:
        self._outermost = None
        self._resume()
        self._debuggee.emit(DebugEvent(finished=True))

    def _resume(self) -> None:
        self._is_tracking = False
        self.set_continue()

    def _clear_breaks(self) -> None:
        while self._own_breaks:
            point = self._own_breaks.pop()
            if bdb.Breakpoint.bpbynumber[point.number]:
                point.deleteMe()
        self.breaks = {}

    def _describe(self) -> Prompt:
        pause = self._debuggee.identify()
        frame, pause.line = self.stack[self.curindex]
        pause.function = printable(frame.f_code.co_qualname)
        pause.file = printable(frame.f_code.co_filename)
        pause.error = printable(self._error.partition("\n")[0][:_MAX_ERROR])
        source = linecache.getline(frame.f_code.co_filename, pause.line).strip()
        banner = f"Post-mortem: {pause.error}\n" if pause.error else ""
        banner += f"> {pause.file}({pause.line}){frame.f_code.co_name}()\n"
        return Prompt(pause=pause, banner=printable(banner + (f"-> {source}\n" if source else "")))


class _Interpreter(code.InteractiveConsole):
    """The Python prompt of pdb's `interact` command."""

    def __init__(self, stream: PdbStream, names: dict[str, Any]) -> None:
        # The built-in `exit` would close the process's stdin.
        super().__init__({**names, "exit": sys.exit, "quit": sys.exit})
        self._stream = stream

    def serve(self) -> None:
        """Run until `exit()`. `interact` would set `sys.ps1`, making the process interactive."""
        needs_more = False
        with contextlib.suppress(SystemExit):
            while True:
                self._stream.end_line()
                self._stream.write("... " if needs_more else ">>> ")
                needs_more = self.push(self._stream.readline().rstrip("\n"))

    def write(self, data: str) -> None:
        self._stream.write(data)


def is_suspending(frame: FrameType) -> bool:
    """Whether a frame that returns is only pausing, at a `yield` or an `await`."""
    return frame.f_code.co_code[frame.f_lasti] in _SUSPENDING
