"""Stands in for a signal handler, at a place of the test's choosing."""

import os
import sys

_TESTS = os.path.dirname(os.path.dirname(__file__))


class Handler:
    """Runs `action` at the `step`th place where Python would run a signal handler."""

    def __init__(self, step, action):
        self.left, self.action, self.place = step, action, None

    def __enter__(self):
        sys.setprofile(self.watch)
        return self

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        return kind in (KeyboardInterrupt, TimeoutError)

    def watch(self, frame, event, _):
        if event in ("call", "c_return") and not frame.f_code.co_filename.startswith(_TESTS):
            self.left -= 1
            if self.left == 0:
                self.place = frame.f_code.co_name
                self.action()


def interrupt():
    raise KeyboardInterrupt
