"""Finds the line of the user's code that issues a command."""

import os
import sys
from types import FrameType

import torch

SourceLine = tuple[str, int]
"""A file and a line in it."""

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_is_library: dict[str, bool] = {}


def issuing_line() -> SourceLine:
    """Return the innermost caller that is neither torch nor this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        skipped = _is_library.get(file)
        if skipped is None:
            skipped = _is_library[file] = file.startswith(_LIBRARIES)
        if not skipped:
            return file, frame.f_lineno
        frame = frame.f_back
    return "<autograd>", 0
