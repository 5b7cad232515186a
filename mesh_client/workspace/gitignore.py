"""The ignore files that apply in a directory: `.gitignore`, `info/exclude` and the global one."""

import codecs
import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from mesh_client.workspace import repository

Matcher = Callable[[str], bool | None]
"""Whether one file ignores a path, or None if it does not mention it."""


class IgnoreFile(NamedTuple):
    """One file of patterns. Relative to it, a path of the tree is `above + path[below:]`."""

    matcher: Matcher
    above: str
    below: int


Rules = tuple[IgnoreFile, ...]
"""In order of precedence: the deepest file comes first."""


@functools.lru_cache(maxsize=2**14)
def ignored(
    rules: Rules, prefix: str, names: tuple[str, ...], directories: frozenset[str]
) -> frozenset[str]:
    """Return the names in one directory that git would leave out.

    Answers are kept, because matching a path costs far more than looking at its file.
    """
    paths = {name: f"{prefix}{name}/" if name in directories else prefix + name for name in names}
    return frozenset(name for name, path in paths.items() if _is_ignored(rules, path))


def _is_ignored(rules: Rules, path: str) -> bool:
    for matcher, above, below in rules:
        if (found := matcher(above + path[below:])) is not None:
            return found
    return False


def with_file(rules: Rules, directory: str, above: str, below: int) -> Rules:
    """Return `rules`, with the file of `directory` if it has one."""
    file = Path(directory, ".gitignore")
    if not file.is_file():
        return rules
    return IgnoreFile(_parse(file.read_bytes()), above, below), *rules


def inherited(top: Path) -> Rules:
    """Return the rules that reach `top` from around it, but none that would ignore it whole."""
    if repository.root_of(top.resolve()):
        top = top.resolve()
    root = repository.root_of(top) or top
    rules: Rules = ()
    for parent in reversed(top.parents):
        if parent.is_relative_to(root):
            rules = with_file(rules, str(parent), f"{top.relative_to(parent)}/", 0)
    above = "" if top == root else f"{top.relative_to(root)}/"
    return (() if _is_ignored(rules, "") else rules) + excludes(root, above, 0)


def excludes(root: Path, above: str, below: int) -> Rules:
    """Return the rules of a repository's `info/exclude` and of the global ignore file."""
    texts = [text for text in repository.exclude_texts(root) if re.search(rb"(?m)^[^#\n]", text)]
    return tuple(IgnoreFile(_parse(_sparing(text, above)), above, below) for text in texts)


def tracked(directory: Path, prefix: str) -> set[str]:
    """Return the files that git tracks although they are ignored, and the directories around them.

    They are those below `directory`, and each path starts with `prefix`.
    """
    files = repository.tracked_though_ignored(directory) if repository.root_of(directory) else ()
    return {f"{prefix}{path}" for file in files for path in (file, *Path(file).parents[:-1])}


def _sparing(text: bytes, directory: str) -> bytes:
    """Return `text`, without the patterns by which it ignores `directory`."""
    if not (directory and _parse(text)(directory)):
        return text
    return b"\n".join(line for line in text.split(b"\n") if not _parse(line)(directory))


@functools.lru_cache(maxsize=256)
def _parse(text: bytes) -> Matcher:
    """Cached, so that the same text gives the same function, and the cache of `ignored` hits."""
    lines = []
    for line in map(_trimmed, os.fsdecode(text.removeprefix(codecs.BOM_UTF8)).split("\n")):
        with contextlib.suppress(ValueError):  # To git, a malformed pattern matches nothing.
            GitIgnoreSpec.from_lines([line])
            lines.append(line)
    spec = GitIgnoreSpec.from_lines(lines)
    return lambda path: spec.check_file(path).include


def _trimmed(line: str) -> str:
    """Drop what git does from a line's end: one carriage return, and then unescaped spaces.

    pathspec would drop any other whitespace too, so that goes into brackets.
    """
    characters = re.findall(r"\\?.", line.removesuffix("\r"))
    while characters[-1:] == [" "]:
        characters.pop()
    if characters and (last := characters[-1][-1]).isspace():
        characters[-1] = f"[{last}]"
    return "".join(characters)
