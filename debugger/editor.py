"""`Editor`: a proc's end of one editor's session, which speaks the Debug Adapter Protocol (DAP).

An editor takes the place of pdb's prompt for one thread. The thread's `Bridge` still does the
tracing, so either can take over a pause from the other.
"""

import contextlib
import io
import itertools
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from debugger.capture import captured
from debugger.editor_files import EditorFiles, Json
from debugger.pdb_stream import MAX_OUTPUT
from mesh_api.v1.debugger_pb2 import DebugEvent, EditorUpdate

if TYPE_CHECKING:
    from debugger.inspector import Inspector

MAX_MESSAGE = 16 << 20
"""The most bytes in one DAP message."""

_THREAD = 1
_POLL_SECONDS = 0.5
_STEPS = ("continue", "next", "stepIn", "stepOut")
_FOR_DEBUGPY = ("scopes", "variables", "evaluate", "setVariable", "setExpression", "completions")
_CAPABILITIES = [
    "supportSuspendDebuggee",
    "supportTerminateDebuggee",  # Without it, VS Code never sends `suspendDebuggee`.
    "supportsClipboardContext",
    "supportsCompletionsRequest",
    "supportsConditionalBreakpoints",
    "supportsConfigurationDoneRequest",
    "supportsEvaluateForHovers",
    "supportsLogPoints",
    "supportsSetExpression",
    "supportsSetVariable",
    "supportsValueFormattingOptions",
]


class Stop(NamedTuple):
    """One pause of a thread."""

    stack: Sequence[tuple[FrameType, int]]
    """The user's frames with their lines, innermost first."""
    error: str
    """In a post-mortem, the exception."""


class Editor:
    """`receive` and `close` are for the I/O loop, and the other methods for the debugged thread.

    Args:
        number: The coordinator's number for this session.
        title: Names the actor.
        trace_running_frames: Has the frames that are running now look out for a pause.
    """

    def __init__(
        self,
        number: int,
        title: str,
        emit: Callable[[DebugEvent], None],
        trace_running_frames: Callable[[], None],
    ) -> None:
        self.number = number
        self.files = EditorFiles()
        self.is_open = True
        self.wants_pause = False
        self.leaves_running = False
        """Whether it has disconnected in order, and not asked for the thread to stay paused."""
        self._title = title
        self._emit = emit
        self._trace_running_frames = trace_running_frames
        self._sequence = itertools.count(1)
        self._configured = threading.Event()
        self._is_running = False
        self._reason = "breakpoint"
        self._for_thread: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        """The requests that only the paused thread can answer. None just wakes it."""

    def receive(self, request: Json) -> None:
        """Answer a request, or pass it to the paused thread."""
        with self._answering(request):
            command = request["command"]
            if command not in (*_STEPS, *_FOR_DEBUGPY, "stackTrace"):
                self._answer_now(request, command, request.get("arguments") or {})
            elif not self._is_running:
                self._is_running = command in _STEPS
                self._for_thread.put(request)
            elif command == "stackTrace":
                self._respond(request, {"stackFrames": [], "totalFrames": 0})
            else:
                raise RuntimeError(f"{self._title} is running")

    def close(self, ending: str) -> None:
        """End the session. `ending` says why, and follows the rank's name."""
        if self.is_open:
            self._event("terminated")
            self.refuse(ending)

    def refuse(self, ending: str) -> None:
        """Do as `close`, for an editor that has had no answer yet."""
        self.is_open = False
        self._emit(DebugEvent(editor=EditorUpdate(editor=self.number, ending=ending)))
        self._configured.set()
        self._for_thread.put(None)

    def note_breakpoint_call(self) -> None:
        """Learn that the next pause comes from a `breakpoint()` in the code."""
        self._reason = "breakpoint"

    def is_at_breakpoint(self, frame: FrameType) -> bool:
        """Whether one of the editor's breakpoints pauses a frame at its current line."""
        point = self.files.breakpoints_in(frame).get(frame.f_lineno)
        if is_hit := point is not None and point.is_hit(frame, self._say):
            self._reason = "breakpoint"
        return is_hit

    def serve(
        self, stop: Stop, synced: Callable[[], Mapping[str, str]], must_leave: Callable[[], bool]
    ) -> str | None:
        """Answer the editor during a pause, and return the DAP command that ends that.

        Returns None if the session ends first, or `must_leave()`. `synced` gives the origin of each
        directory that has been synced to this host.
        """
        from debugger.inspector import inspecting  # It loads debugpy, which takes a while.

        def is_over() -> bool:
            return not self.is_open or must_leave()

        while not (self._configured.wait(_POLL_SECONDS) or is_over()):
            pass
        self.files.add_roots(synced())
        with inspecting((frame for frame, _ in stop.stack), self._send) as inspector:
            if not is_over():
                self._announce(stop)
            while not is_over():
                request = self._take()
                if request and request["command"] in _STEPS:
                    return self._resume(request)
                if request:
                    self._inspect(request, stop, inspector)
        return None

    def _answer_now(self, request: Json, command: str, arguments: Json) -> None:
        match command:
            case "initialize":
                self._respond(request, dict.fromkeys(_CAPABILITIES, True))
            case "attach" | "launch":
                pairs = (
                    (os.path.abspath(each["remoteRoot"]), each["localRoot"])
                    for each in arguments.get("pathMappings", ())
                )
                # A folder that is mapped to itself must not hide a synced directory in it.
                self.files.add_roots({ours: theirs for ours, theirs in pairs if ours != theirs})
                self._respond(request)
                self._event("initialized")
            case "configurationDone":
                self._respond(request)
                self._configured.set()
            case "threads":
                self._respond(request, {"threads": [{"id": _THREAD, "name": self._title}]})
            case "setBreakpoints":
                wanted = arguments.get("breakpoints") or ()
                points = self.files.set_breakpoints(arguments["source"], wanted)
                self._trace_running_frames()
                self._respond(request, {"breakpoints": points})
            case "setExceptionBreakpoints":  # Editors send it even if no filter is offered.
                self._respond(request)
            case "source":
                self._respond(
                    request, {"content": self.files.text_of(arguments["sourceReference"])}
                )
            case "pause":
                self._respond(request)
                self.wants_pause = self._is_running
                self._trace_running_frames()
            case "disconnect":
                self.leaves_running = not any(map(arguments.get, ("suspendDebuggee", "restart")))
                self._respond(request)
                self.close("runs on" if self.leaves_running or self._is_running else "stays paused")
            case _:
                raise NotImplementedError(f"the request {command!r} is not supported")

    def _take(self) -> Json | None:
        with contextlib.suppress(queue.Empty):
            return self._for_thread.get(timeout=_POLL_SECONDS)
        return None

    def _announce(self, stop: Stop) -> None:
        reason = "exception" if stop.error else "pause" if self.wants_pause else self._reason
        self._is_running = self.wants_pause = False
        details = {"text": stop.error, "description": stop.error} if stop.error else {}
        self._event("stopped", reason=reason, threadId=_THREAD, allThreadsStopped=True, **details)

    def _resume(self, request: Json) -> str:
        self._reason, self._is_running = "step", True
        self._respond(request, {"allThreadsContinued": True})
        return str(request["command"])

    def _inspect(self, request: Json, stop: Stop, inspector: "Inspector") -> None:
        with self._answering(request):
            if request["command"] != "stackTrace":
                with captured(_Output(self._say), sys.__displayhook__):
                    inspector.answer(request)
                return
            arguments = request.get("arguments") or {}
            frames = [
                {
                    "id": inspector.frame_id(frame),
                    "name": frame.f_code.co_name,
                    "source": self.files.source_of(frame),
                    "line": line,
                    "column": 1,
                }
                for frame, line in stop.stack
            ]
            wanted = frames[arguments.get("startFrame") or 0 :][: arguments.get("levels") or None]
            self._respond(request, {"stackFrames": wanted, "totalFrames": len(frames)})

    @contextlib.contextmanager
    def _answering(self, request: Json) -> Iterator[None]:
        """Answer a request with the error that it causes, which must not reach the actor."""
        try:
            yield
        except (Exception, SystemExit) as error:
            text = f"the request lacks {error}" if isinstance(error, KeyError) else str(error)
            self._send(failure(request, text))

    def _respond(self, request: Json, body: Json | None = None) -> None:
        self._send({**_response_to(request), "success": True, "body": body or {}})

    def _event(self, name: str, **body: Any) -> None:
        self._send({"type": "event", "event": name, "body": body})

    def _say(self, text: str) -> None:
        self._event("output", category="stdout", output=text[:MAX_OUTPUT])

    def _send(self, message: Json) -> None:
        text = json.dumps({**message, "seq": next(self._sequence)}, default=str)
        if len(text) > MAX_MESSAGE:
            raise ValueError(f"the answer takes {len(text)} bytes; the limit is {MAX_MESSAGE}")
        if self.is_open:
            self._emit(DebugEvent(editor=EditorUpdate(editor=self.number, message=text)))


class _Output(io.TextIOBase):
    """The stdout of code that the editor evaluates."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def write(self, text: str) -> int:
        self._say(text)
        return len(text)


def failure(request: Json, text: str) -> Json:
    """Return the response to a request that has failed."""
    return {**_response_to(request), "success": False, "message": text, "body": {}}


def _response_to(request: Json) -> Json:
    return {"type": "response", "request_seq": request["seq"], "command": request["command"]}
