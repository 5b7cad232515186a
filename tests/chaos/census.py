"""Follows a history as it grows, and adds to it the end of each process that was born."""

import collections
import threading

from support import is_alive

_LOOK_SECONDS = 0.05


class Census:
    """Works on a thread of its own, within a `with` block."""

    def __init__(self, history):
        self.kinds = collections.Counter()
        """How many events of each kind have been seen."""
        self._history = history
        self._offset = 0
        self._living = {}
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def living(self, **facts):
        """Return the ids of the live processes that were born with these facts, newest first."""
        births = reversed(list(self._living.values()))
        return [each.process for each in births if facts.items() <= vars(each).items()]

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()
        self._look()

    def _follow(self):
        while not self._over.wait(_LOOK_SECONDS):
            self._look()

    def _look(self):
        events, self._offset = self._history.read(self._offset)
        self._living.update({each.process: each for each in events if each.kind == "born"})
        self.kinds.update(each.kind for each in events)
        for process in [each for each in self._living if not is_alive(each)]:
            del self._living[process]
            self._history.record("gone", process=process)
