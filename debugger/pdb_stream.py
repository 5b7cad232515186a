"""The stdin and stdout of one pdb, which lead to the coordinator."""

import contextlib
import io
import queue
from collections.abc import Callable

from mesh_api.v1.debugger_pb2 import DebugEvent, Prompt

MAX_OUTPUT = 200_000
"""The most characters that one pdb command may print. The rest is cut."""

_POLL_SECONDS = 0.5


class Resumed(BaseException):
    """Raised by `readline` to leave pdb's command loop, when the actor must resume or stop."""


class EditorAttached(BaseException):
    """Raised by `readline` to leave pdb's command loop, when an editor is to have the pause."""


def printable(text: str) -> str:
    """Return `text` with lone surrogates escaped, since a protobuf string cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


class PdbStream(io.TextIOBase):
    """A text stream for pdb. It sends whole lines; an unfinished one at a read is the prompt."""

    def __init__(
        self,
        emit: Callable[[DebugEvent], None],
        describe: Callable[[], Prompt],
        is_stopping: Callable[[], bool],
        has_editor: Callable[[], bool],
    ) -> None:
        self._emit = emit
        self._describe = describe
        self._is_stopping = is_stopping
        self._has_editor = has_editor
        self._input: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._tail = ""
        self._room = MAX_OUTPUT
        self.released = False
        """Whether the user has resumed all actors, with the console's `continue`."""

    def add_input(self, line: str) -> None:
        """Add a line for pdb to read. Thread-safe."""
        self._input.put(line + "\n")

    def wake(self, *, release: bool = False) -> None:
        """Make a waiting read check whether to give up, as it must with `release`. Thread-safe."""
        self.released |= release
        self._input.put("")

    def begin(self) -> None:
        """Start a new pause: drop the input and the release that were meant for the last one."""
        self.released, self._input = False, queue.SimpleQueue()

    def write(self, text: str) -> int:
        """Send the lines that `text` completes."""
        lines, newline, self._tail = (self._tail + text).rpartition("\n")
        self._tail = self._tail[: MAX_OUTPUT + 1]
        if newline and self._room >= 0:
            output, room = lines + newline, self._room
            self._room -= len(output)
            if self._room < 0:
                output = f"{output[:room]}\n*** the output is cut at {MAX_OUTPUT:,} characters\n"
            self._emit(DebugEvent(output=printable(output)))
        return len(text)

    def end_line(self) -> None:
        """Send an unfinished line, so that it does not become part of the prompt."""
        if self._tail:
            self.write("\n")

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        """Report the prompt, and wait for a line or raise `Resumed` or `EditorAttached`."""
        prompt = self._describe()
        prompt.text, self._tail, self._room = printable(self._tail), "", MAX_OUTPUT
        if not self.must_leave():
            self._emit(DebugEvent(prompt=prompt))
        line = ""
        while not self.must_leave():
            if self._has_editor():
                raise EditorAttached
            if line:
                return line
            with contextlib.suppress(queue.Empty):
                line = self._input.get(timeout=_POLL_SECONDS)
        raise Resumed

    def must_leave(self) -> bool:
        """Whether the pause must end."""
        return self.released or self._is_stopping()
