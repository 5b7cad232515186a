"""Tells the user's frames from those of the runtime and the standard library."""

import itertools
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_OURS = os.path.dirname(__file__) + os.sep


class Frames:
    """Classifies stack frames by their files.

    `directories` hold the runtime's code. `entries` are the runtime's files that call user code.
    """

    def __init__(self, directories: Iterable[str], entries: Iterable[str]) -> None:
        self._runtime = (_OURS, *(directory + os.sep for directory in directories))
        self._entries = frozenset(entries)

    def is_runtime(self, frame: FrameType) -> bool:
        """Whether a frame runs the runtime's own code."""
        return frame.f_code.co_filename.startswith(self._runtime)

    def is_for_user(self, frame: FrameType) -> bool:
        """Whether a frame is the user's, or is standard code that the user's has called."""
        caller: FrameType | None = frame
        while caller and _is_standard(caller):
            caller = caller.f_back
        return caller is not None and not self.is_runtime(caller)

    def is_within_call(self, frame: FrameType) -> bool:
        """Whether a frame is the user's, and not a library's that the runtime uses for itself."""
        callers = (each for each, _ in traceback.walk_stack(frame))
        runtime = next(filter(self.is_runtime, callers), None)
        is_called = runtime is None or runtime.f_code.co_filename in self._entries
        return is_called and self.is_for_user(frame)

    def of_call(self, frame: FrameType) -> list[FrameType]:
        """Return the user's frames from `frame` out to the runtime's call, innermost first."""
        callers = (each for each, _ in traceback.walk_stack(frame))
        found = itertools.takewhile(lambda f: f.f_code.co_filename not in self._entries, callers)
        return [each for each in found if self.is_for_user(each)]


def _is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_LIBRARY) and not file.startswith(_INSTALLED)
