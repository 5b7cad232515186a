"""Where the console's lines come from: a terminal, or a pipe."""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter

Suggest = Callable[[list[str]], Iterable[str]]
"""Gives the words that may follow those typed so far."""


class LineSource(Protocol):
    """A source of lines."""

    is_interactive: bool

    def read(self, prompt: str, suggest: Suggest) -> str:
        """Return the next line, or raise `EOFError`."""

    def close(self) -> bool:
        """End this read and all later ones, from any thread. Return whether input was unread."""


class PipeSource:
    """Reads stdin, and echoes each line after its prompt so that the output is a transcript."""

    is_interactive = False

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._has_ended = False
        self._reader = threading.Thread(target=self._read_stdin, name="stdin", daemon=True)
        self._reader.start()

    def read(self, prompt: str, suggest: Suggest) -> str:
        if self._has_ended or not (data := self._lines.get()):
            self._has_ended = True
            raise EOFError
        line = data.decode(errors="replace").rstrip("\r\n")
        print(prompt + line, flush=True)
        return line

    def close(self) -> bool:
        self._has_ended = True
        has_more = self._reader.is_alive() or self._lines.qsize() > 1  # The last marks the end.
        self._lines.put(b"")
        return has_more

    def _read_stdin(self) -> None:
        try:  # A buffered read would hold a lock that the interpreter needs at exit.
            with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
                for line in stdin:
                    self._lines.put(line)
        finally:
            self._lines.put(b"")


class TerminalSource:
    """Reads from a terminal, with line editing, history and completion. Ctrl-C drops the line."""

    is_interactive = True

    def __init__(self) -> None:
        self._session: PromptSession[str] = PromptSession(complete_while_typing=False)
        self._is_closed = False

    def read(self, prompt: str, suggest: Suggest) -> str:
        def words() -> list[str]:
            document = self._session.default_buffer.document
            typed = document.get_word_before_cursor(WORD=True)
            before = document.text_before_cursor.removesuffix(typed).split()
            return list(dict.fromkeys(suggest(before)))

        completer = WordCompleter(words, WORD=True)
        while not self._is_closed:
            with contextlib.suppress(KeyboardInterrupt):
                return self._session.prompt(prompt, completer=completer, pre_run=self._end_read)
        raise EOFError

    def close(self) -> bool:
        self._is_closed = True
        if loop := self._session.app.loop:
            with contextlib.suppress(RuntimeError):  # That read has just ended.
                loop.call_soon_threadsafe(self._end_read)
        return False

    def _end_read(self) -> None:
        app = self._session.app
        if self._is_closed and app.future and not app.future.done():
            app.exit(exception=EOFError)
