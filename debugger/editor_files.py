"""What an editor and a proc share about files: their paths, their text and their breakpoints."""

import hashlib
import linecache
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from debugger.pdb_stream import printable

Json = dict[str, Any]


def checksums(text: str) -> list[Json]:
    """Return the `checksums` of a source, by which `mesh debug` knows a local file to be equal."""
    digest = hashlib.sha256(printable(text.removesuffix("\n")).encode()).hexdigest()
    return [{"algorithm": "SHA256", "checksum": digest}]


def lines_with_code(text: str) -> list[int] | None:
    """Return the lines of a source at which Python can pause, or None if it does not compile."""
    try:
        codes = [compile(text, "<source>", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError, RecursionError):
        return None
    for code in codes:
        codes.extend(each for each in code.co_consts if isinstance(each, CodeType))
    return sorted({line for code in codes for _, _, line in code.co_lines() if line})


class Breakpoint(NamedTuple):
    """One of an editor's breakpoints. With a `log_message` it prints, and does not pause."""

    condition: str
    log_message: str

    def is_hit(self, frame: FrameType, say: Callable[[str], None]) -> bool:
        """Whether to pause at it. A mistake in its expressions pauses too, so that it is seen."""
        try:
            names = {**frame.f_globals, **frame.f_locals}
            if self.condition and not eval(self.condition, names):
                return False
            if self.log_message:
                say(eval(f"f{self.log_message!r}", names) + "\n")
            return not self.log_message
        except Exception as error:
            say(f"The breakpoint's expression raised {error!r}\n")
            return True


class EditorFiles:
    """The files of one editor's session. A *file* is the proc's name, and a *path* the editor's."""

    def __init__(self) -> None:
        self._roots: dict[str, str] = {}
        """The editor's names for directories of this host. The first that fits is used."""
        self._paths: dict[str, str] = {}
        self._shown: list[tuple[str, str]] = []
        """The path and text of each source that has been shown. Its reference is its index + 1."""
        self._breakpoints: dict[str, dict[int, Breakpoint]] = {}

    def add_roots(self, roots: Mapping[str, str]) -> None:
        """Learn the editor's names for directories of this host. Earlier ones come first."""
        self._roots = {**self._roots, **roots} | self._roots
        self._paths = {}

    def source_of(self, frame: FrameType) -> Json:
        """Return a frame's file as a DAP `Source`, whose text `text_of` then gives."""
        file = frame.f_code.co_filename
        path, text = self._path_of(file), "".join(linecache.getlines(file, frame.f_globals))
        source: Json = {"name": os.path.basename(path), "path": path}
        if text:
            if (path, text) not in self._shown:
                self._shown.append((path, text))
            reference = self._shown.index((path, text)) + 1
            source |= {"sourceReference": reference, "checksums": checksums(text)}
        return source

    def text_of(self, reference: int) -> str:
        """Return the text of a source that has been shown."""
        return self._look_up(reference)[1]

    def set_breakpoints(self, source: Json, wanted: Iterable[Json]) -> list[Json]:
        """Replace the breakpoints of one source, and return them as DAP describes them.

        One on a line without code moves down to the next line that has some. For a file on the
        editor's machine, `mesh debug` lists those lines in `codeLines`.
        """
        path = source.get("path") or self._look_up(source["sourceReference"])[0]
        lines = source.get("codeLines")
        if lines is None and (text := dict(self._shown).get(path)):
            lines = lines_with_code(text)
        points: dict[int, Breakpoint] = {}
        described: list[Json] = []
        for each in wanted:
            line = int(each["line"])
            if lines is not None:
                line = min((later for later in lines if later >= line), default=0)
            if line:
                points[line] = Breakpoint(each.get("condition", ""), each.get("logMessage", ""))
                described.append({"verified": True, "line": line})
            else:
                described.append({"verified": False, "message": "No code follows this line."})
        self._breakpoints[os.path.normpath(path)] = points
        return described

    def breakpoints_in(self, frame: FrameType) -> Mapping[int, Breakpoint]:
        """Return the breakpoints in a frame's file, by line."""
        return self._breakpoints.get(self._path_of(frame.f_code.co_filename), {})

    def _look_up(self, reference: int) -> tuple[str, str]:
        if not 0 < reference <= len(self._shown):
            raise LookupError("this source is not available")
        return self._shown[reference - 1]

    def _path_of(self, file: str) -> str:
        paths = self._paths
        if file not in paths:
            here = PurePath(file if file.startswith("<") else os.path.abspath(file))
            moved = (
                PurePath(theirs, here.relative_to(ours))
                for ours, theirs in self._roots.items()
                if here.is_relative_to(ours)
            )
            paths[file] = str(next(moved, here))
        return paths[file]
