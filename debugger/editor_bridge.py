"""`EditorBridge`: a `Bridge` that an editor can drive, in place of pdb's prompt."""

import contextlib
import importlib.util
import json
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from debugger.bridge import Bridge, Debuggee, is_suspending
from debugger.editor import Editor, Stop
from debugger.frames import Frames
from debugger.pdb_stream import EditorAttached, Resumed
from mesh_api.v1.debugger_pb2 import DebugEvent, EditorCommand

_NEVER = -1  # bdb's line at which to stop, after a `continue`.


class EditorBridge(Bridge):
    """Adds an editor's breakpoints and steps to pdb's. With no editor attached, it is a `Bridge`.

    Make it on the thread that it debugs.
    """

    def __init__(self, debuggee: Debuggee, frames: Frames) -> None:
        super().__init__(debuggee, frames)
        self._thread = threading.get_ident()
        self._editor: Editor | None = None
        """The latest editor. Only the I/O loop sets it."""
        self._traced_for: Editor | None = None
        """The editor that has let the thread run, until the next pause."""

    def on_editor_command(self, command: EditorCommand) -> None:
        """Carry out a command of the coordinator. On the I/O loop."""
        editor = self._editor
        if command.open:
            self._attach(command.editor)
        elif editor and editor.number == command.editor and command.close:
            editor.close("has lost its editor")
        elif editor and editor.number == command.editor:
            try:
                request = json.loads(command.message)
                request = {**request, "seq": request["seq"], "command": request["command"]}
            except (ValueError, TypeError, KeyError, RecursionError):
                editor.close("was sent something that is no DAP request")
            else:
                editor.receive(request)

    def wake(self, *, release: bool) -> None:
        """Have a pause see whether it must end, as it must with `release`. On the I/O loop."""
        self.stream.wake(release=release)
        if (editor := self._editor) and (release or self._debuggee.is_stopping()):
            editor.close("was resumed by a console" if release else "is being stopped")

    def pause(self, frame: FrameType, header: str | None = None) -> None:
        """Do what `breakpoint()` does, in `frame`."""
        if editor := self._open_editor():
            editor.note_breakpoint_call()
        self._traced_for = None
        super().pause(frame, header)

    def cmdloop(self, intro: Any = None) -> None:
        """Serve the editor or else pdb's prompt, whichever is there, until one resumes."""
        self._traced_for = None
        while not ((editor := self._open_editor()) and self._serve(editor)):
            with contextlib.suppress(EditorAttached):
                return super().cmdloop(intro)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        """Trace as a `Bridge` does, and stop that if it was only for an editor that has gone."""
        if (editor := self._traced_for) and not editor.is_open:
            self._traced_for = None
            if editor.leaves_running or self.stoplineno == _NEVER:
                self._resume()
        return super().trace_dispatch(frame, event, arg)

    def set_continue(self) -> None:
        """Run on. For an editor, keep tracing: it may yet set a breakpoint, or ask for a pause."""
        if self._has_editor():
            self._set_stopinfo(self.botframe, None, _NEVER)  # type: ignore[attr-defined]
        else:
            super().set_continue()

    def stop_here(self, frame: FrameType) -> bool:
        """Also stop where the editor has asked for a pause."""
        editor = self._open_editor()
        is_asked = editor and editor.wants_pause and self._frames.is_within_call(frame)
        return is_asked or super().stop_here(frame)

    def break_anywhere(self, frame: FrameType) -> bool:
        """Also trace the files in which the editor has breakpoints."""
        editor = self._open_editor()
        return bool(editor and editor.files.breakpoints_in(frame)) or super().break_anywhere(frame)

    def break_here(self, frame: FrameType) -> bool:
        """Also stop at the editor's breakpoints."""
        editor = self._open_editor()
        return bool(editor and editor.is_at_breakpoint(frame)) or super().break_here(frame)

    # An editor stops only at lines. In place of pdb's other stops, these go on to the next line.

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        """Pause at the start of a function, unless an editor is attached."""
        if not self._has_editor():
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        """Pause at the end of a function, or for an editor at its caller's next line."""
        if not self._has_editor():
            super().user_return(frame, return_value)
        elif frame is self.stopframe and not is_suspending(frame):
            self._step_out(frame)

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        """Pause at an exception, or for an editor at the line that follows it."""
        if not self._has_editor():
            super().user_exception(frame, exc_info)
        elif self.stopframe and self.stoplineno != _NEVER and self._frames.is_for_user(frame):
            self.set_next(frame)

    def _has_editor(self) -> bool:
        return self._open_editor() is not None

    def _open_editor(self) -> Editor | None:
        editor = self._editor
        return editor if editor and editor.is_open else None

    def _attach(self, number: int) -> None:
        pause, earlier = self._debuggee.identify(), self._editor
        title = f"rank {pause.rank} of {pause.actor}"
        editor = Editor(number, title, self._debuggee.emit, self._trace_running_frames)
        if importlib.util.find_spec("debugpy") is None:
            editor.refuse(f"needs debugpy on {pause.host}: pip install 'actormesh[editor]'")
            return
        self._editor = editor
        if earlier:
            earlier.close("has been taken over by another editor")
        self.stream.wake()

    def _serve(self, editor: Editor) -> bool:
        """Give the editor this pause, and return whether it has resumed the thread."""
        prompt = self._describe()
        prompt.has_editor = True
        if not self.stream.must_leave():
            self._debuggee.emit(DebugEvent(prompt=prompt))
        stop = Stop(self.stack[::-1], self._error)
        try:
            command = editor.serve(stop, self._debuggee.synced_directories, self.stream.must_leave)
        except Exception as error:  # Such as a debugpy that cannot be loaded. pdb takes over.
            editor.close(f"cannot serve an editor: {error!r}")
            return False
        if self.stream.must_leave():
            editor.close("is being stopped")
            raise Resumed
        if command is None and not editor.leaves_running:
            return False
        frame, self._traced_for = self.stack[-1][0], editor if command else None
        self._trace_running_frames()
        match command:
            case "next":
                self.set_next(frame)
            case "stepIn":
                self.set_step()
            case "stepOut":
                self._step_out(frame)
            case _:
                self.set_continue()
        return True

    def _step_out(self, frame: FrameType) -> None:
        if callers := self._frames.of_call(frame)[1:]:
            self.set_next(callers[0])
        else:
            self.set_continue()

    def _trace_running_frames(self) -> None:
        """Have the user's frames on the thread traced, which bdb decides only as each begins."""
        top = sys._current_frames().get(self._thread)
        for frame, _ in traceback.walk_stack(top) if top else ():
            if self._frames.is_for_user(frame):
                frame.f_trace = self.trace_dispatch
