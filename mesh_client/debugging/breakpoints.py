"""A proc's side of the debugger: the hook behind `breakpoint()`, and the sessions that it opens."""

import contextlib
import functools
import itertools
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import mesh_server
from mesh_api.v1.agent_pb2 import ProcEvent
from mesh_api.v1.debugger_pb2 import DebugCommand, DebugEvent, EditorUpdate, Pause, Source
from mesh_client.actors import hooks
from mesh_client.calls import scope
from mesh_client.calls.scope import ProcContext, RunningActor, Scope
from mesh_client.controller.submitted import is_submitted
from mesh_server.agent.mailbox import Message
from mesh_server.agent.proc import Proc
from mesh_server.model.failures import printable
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import MIB
from mesh_server.model.wire import shape_from_proto
from mesh_server.model.workspace import WORKSPACE_VARIABLE
from mesh_server.transport import loop as io
from mesh_server.transport.waiting import Flag

if TYPE_CHECKING:
    from debugger.editor_bridge import EditorBridge

_SDK = os.path.dirname(os.path.dirname(__file__))
_CALLERS_OF_USER_CODE = ("runner.py", "sync_runner.py", "async_runner.py", "proc_runner.py")
_SOURCE_SECONDS = 5.0  # A controller that holds the GIL cannot answer.
_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.5


class _Sources:
    """Fetches the controller's text of code that came by value, or whose file is not here."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._arrivals: dict[str, Flag] = {}

    def find(self, frame: FrameType) -> None:
        """Wait for the source of a frame. The controller is asked once for each file."""
        file = frame.f_code.co_filename
        came_by_value = frame.f_globals.get("__name__") == "__main__"
        if file != printable(file) or (not came_by_value and linecache.getlines(file)):
            return
        mine = Flag()
        arrival = self._arrivals.setdefault(file, mine)
        if arrival is mine:
            self._proc.emit(ProcEvent(debug=DebugEvent(want_source=file)))
        arrival.wait(_SOURCE_SECONDS)
        arrival.set()

    def store(self, source: Source) -> None:
        """Store a file with no time, so that `linecache` never looks for it on disk."""
        if source.text:
            lines = [f"{line}\n" for line in source.text.removesuffix("\n").split("\n")]
            for name in (source.file, os.path.abspath(source.file)):  # pdb uses both.
                linecache.cache[name] = len(source.text), None, lines, source.file
        self._arrivals[source.file].set()

    def send(self, file: str) -> None:
        """In the controller, send the text of a file that another proc has asked for."""
        text = printable("".join(linecache.getlines(file)))
        source = Source(file=file, text=text if len(text.encode()) <= MIB else "")
        self._proc.emit(ProcEvent(debug=DebugEvent(source=source)))


class _Debuggee:
    """One thread of an actor, or of code outside any actor, as its bridge sees it."""

    def __init__(self, sessions: "_ProcSessions", actor: RunningActor | None, number: int) -> None:
        self._sessions = sessions
        self._proc = sessions.proc
        self._actor = actor
        self._number = number
        self._latest_watch = 0
        self.find_source = sessions.sources.find

    def emit(self, event: DebugEvent) -> None:
        event.session = self._number
        self._proc.emit(ProcEvent(debug=event))

    def identify(self) -> Pause:
        proc, actor = self._proc, self._actor
        shape = actor.shape if actor else shape_from_proto(proc.place.shape)
        point = shape.point_of(proc.id.rank)
        return Pause(
            actor=actor.name if actor else proc.place.mesh_name,
            mesh=actor.mesh if actor else proc.id.mesh,
            rank=point.rank,
            coordinates=dict(point),
            dimensions=list(point),
            host=proc.place.host_name,
        )

    def is_stopping(self) -> bool:
        if self._proc.closed or self._sessions.is_exiting or io.forked:
            return True
        return self._actor is not None and is_being_stopped(self._actor)

    def note_pause(self) -> Callable[[], bool] | None:
        actor, here = self._actor, scope.current.get()
        if not (actor and here and here.actor is actor and (message := here.message)):
            return None

        def is_over() -> bool:
            return message not in actor.running()

        self._sessions.note_paused_call(message, is_over)
        return is_over if actor.is_on_its_thread() else None

    def synced_directories(self) -> dict[str, str]:
        from mesh_server.host.workspace.record import origins  # Few procs need it.

        workspace = os.environ.get(WORKSPACE_VARIABLE)
        return origins(workspace) if workspace else {}

    def watch(self, is_settled: Callable[[], bool]) -> None:
        self._latest_watch += 1
        mine = self._latest_watch
        _poll(self._proc, lambda: mine != self._latest_watch or is_settled())


class _ProcSessions:
    """The debug sessions of one proc: one for each thread that has paused."""

    def __init__(self, proc: Proc) -> None:
        self.proc = proc
        self.sources = _Sources(proc)
        self.paused_calls: set[Message] = set()
        self.is_exiting = False
        self._numbers = itertools.count(1)
        self._bridges: weakref.WeakValueDictionary[int, EditorBridge] = (
            weakref.WeakValueDictionary()
        )
        self._of_thread = threading.local()

    def bridge(self, actor: RunningActor | None) -> "EditorBridge":
        """Return the pdb of this thread, which changes when the thread goes to another actor."""
        mine, mesh = self._of_thread, actor.mesh if actor else 0
        if getattr(mine, "mesh", None) != mesh:
            number = next(self._numbers)
            mine.bridge, mine.mesh = _new_bridge(_Debuggee(self, actor, number)), mesh
            self._bridges[number] = mine.bridge
        bridge: EditorBridge = mine.bridge
        return bridge

    def note_paused_call(self, message: Message, is_over: Callable[[], bool]) -> None:
        """Remember, while it runs, that a call has paused. It then gets a post-mortem."""

        def forget_if_over() -> bool:
            if is_over():
                self.paused_calls.discard(message)
            return message not in self.paused_calls

        if message not in self.paused_calls:
            self.paused_calls.add(message)
            _poll(self.proc, forget_if_over)

    def handle_command(self, command: DebugCommand) -> None:
        """Carry out a command of the coordinator."""
        match command.WhichOneof("kind"):
            case "line" if bridge := self._bridges.get(command.session):
                bridge.stream.add_input(command.line)
            case "editor" if bridge := self._bridges.get(command.session):
                bridge.on_editor_command(command.editor)
            case "editor" if command.editor.open:
                ended = EditorUpdate(editor=command.editor.editor, ending="has finished its call")
                self.proc.emit(ProcEvent(debug=DebugEvent(editor=ended)))
            case "resume":
                self.wake(release=True)
            case "source":
                self.sources.store(command.source)
            case "find_source":
                _in_thread(lambda: self.sources.send(command.find_source))
            case "announce":
                _in_thread(lambda: _announce(command.announce, self.proc.job))

    def wake(self, _: object = None, *, release: bool = False) -> None:
        """Have each paused session see whether it must end."""
        for reference in self._bridges.valuerefs():  # A copy, since other threads add bridges.
            if bridge := reference():
                bridge.wake(release=release)

    def on_exit(self) -> None:
        """End the pauses of code outside any actor."""
        self.is_exiting = True
        self.wake()


_by_proc: weakref.WeakValueDictionary[int, _ProcSessions] = weakref.WeakValueDictionary()
"""By the `id` of their proc. As a key, the proc itself would never be freed."""


class _Hook:
    """`sys.breakpointhook`. It leaves the script's own code to the hook that was there before.

    A submitted script has no terminal for that, so it waits for `mesh debug` as a proc does.
    """

    def __init__(self) -> None:
        self._previous = sys.breakpointhook

    @property
    def __call__(self) -> Callable[..., Any]:
        """A property, so that no frame of ours comes between the previous hook and its caller."""
        here = scope.current.get() or scope.outermost
        choice = "" if sys.flags.ignore_environment else os.environ.get("PYTHONBREAKPOINT", "")
        if here is None or io.forked or choice not in ("", "pdb.set_trace"):
            return self._previous
        if here.actor is None and here.ctx.proc.id == CONTROLLER and not is_submitted():
            return self._previous
        return functools.partial(_pause, here)


def install() -> None:
    """Register the debugger's hooks."""
    hooks.on_proc_start.register(_on_proc_start)
    hooks.on_proc_end.register(lambda ctx: _by_proc[id(ctx.proc)].on_exit())
    hooks.on_endpoint_error.register(_post_mortem)


def _on_proc_start(ctx: ProcContext) -> None:
    proc = ctx.proc
    _by_proc[id(proc)] = sessions = _ProcSessions(proc)
    proc.on_command("debug", sessions.handle_command)
    proc.on_command("drain", sessions.wake)
    proc.on_command("clean_up", sessions.wake)
    if ctx.owns_process and not isinstance(sys.breakpointhook, _Hook):
        sys.breakpointhook = _Hook()


def _post_mortem(actor: RunningActor, message: Message, error: BaseException) -> None:
    """Pause after an exception, if its call had paused or the mesh asks for it."""
    sessions = _by_proc[id(actor.ctx.proc)]
    if message in sessions.paused_calls or sessions.proc.place.post_mortem:
        sessions.bridge(actor).post_mortem(error)


def is_being_stopped(actor: RunningActor) -> bool:
    """Whether an actor has been asked to stop, or has ended."""
    return actor.has_ended or actor.mailbox.refusal is not None


def _pause(here: Scope, *, header: str | None = None) -> None:
    _by_proc[id(here.ctx.proc)].bridge(here.actor).pause(sys._getframe(1), header)


def _new_bridge(debuggee: _Debuggee) -> "EditorBridge":
    from debugger.editor_bridge import EditorBridge  # It loads pdb, which few procs need.
    from debugger.frames import Frames

    entries = [os.path.join(_SDK, "actors", name) for name in _CALLERS_OF_USER_CODE]
    return EditorBridge(debuggee, Frames([_SDK, *mesh_server.__path__], entries))


def _poll(proc: Proc, is_done: Callable[[], bool]) -> None:
    """Call `is_done` on the I/O loop, ever less often. A hook would slow every other call."""

    def poll(seconds: float) -> None:
        if not proc.closed and not is_done():
            proc.loop.call_later(seconds, poll, min(2 * seconds, _LONGEST_POLL_SECONDS))

    proc.loop.call_soon_threadsafe(poll, _FIRST_POLL_SECONDS)


def _in_thread(work: Callable[[], None]) -> None:
    """Run a short job that may block on a file or a terminal."""
    with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
        threading.Thread(target=work, name="mesh-debugger", daemon=True).start()


def _announce(pause: Pause, job: str) -> None:
    why = f" after {pause.error}" if pause.error else ""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It was closed or removed.
        sys.stderr.write(
            f"actormesh: rank {pause.rank} of {pause.actor!r} is paused in {pause.function} "
            f"({pause.file}:{pause.line}){why}\n"
            f"actormesh: to attach, run: mesh debug --job {job}\n"
        )
        sys.stderr.flush()
