"""A local tree, and how its content is altered on the way to a host."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """A directory and its path in the workspace."""

    local: Path
    remote: str
    is_environment: bool = False
    """Whether it is mirrored in full, and with its prefixes rewritten."""
    prefixed: frozenset[str] = frozenset()
    """The files that conda wrote the prefix into. In binary ones, it left room for another."""


class Relocation:
    """Replaces local directories with those of one host."""

    def __init__(self, moves: Mapping[bytes, bytes]) -> None:
        self._moves = moves
        olds = b"|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
        self._prefix = re.compile(rb"(?:%s)(?![\w.-])" % olds)
        self._string = re.compile(rb"(?:%s)[^\0]*\0+" % olds)
        self.mark = f"@{zlib.crc32(repr(sorted(moves.items())).encode()):x}"
        """Goes into stamps, so that files are looked at again when the moves change."""

    def text(self, content: bytes) -> bytes:
        """Rewrite a text file or a symlink's target."""
        return self._prefix.sub(lambda match: self._moves[match[0]], content)

    def binary(self, content: bytes, path: str) -> bytes:
        """Rewrite C strings within their padding, so that no offset moves."""

        def replace(match: re.Match[bytes]) -> bytes:
            string, room = self.text(match[0].rstrip(b"\0")), len(match[0])
            if len(string) >= room:
                raise ValueError(
                    f"{path} has room for {room - 1} bytes where {string!r} must go; "
                    "give the host a shorter WORKSPACE_DIR"
                )
            return string.ljust(room, b"\0")

        return self._string.sub(replace, content)
