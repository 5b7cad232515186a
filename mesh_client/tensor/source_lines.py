"""Finds the line of the user's code that issues a command."""

import os
import sys
from types import FrameType

import torch
from torch.utils import checkpoint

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


def is_recomputing() -> bool:
    """Whether a backward pass is running a checkpointed function again."""
    frame = sys._getframe(1) if torch._C._current_graph_task_id() != -1 else None
    while frame and frame.f_code.co_filename != checkpoint.__file__:
        frame = frame.f_back
    return frame is not None
