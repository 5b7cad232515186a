"""Sends on behalf of a process, and records how each future ends."""

import itertools
import time

from mesh_client import ActorError, SupervisionError

_numbers = itertools.count(1)
_FAILED = object()
_ERRORS = (ActorError, SupervisionError, ConnectionError, TimeoutError)


class Futures:
    """For one thread. A future that outlasts `patience` is left without an `ended` event."""

    def __init__(self, history, patience):
        self._history = history
        self._patience = patience
        self._pending = {}

    def send(self, what, action, ranks=()):
        """Call `action(number)`, which returns a future or None, and return the number.

        `ranks` are those that must record that they ran it.
        """
        number = next(_numbers)
        self._history.record("sent", number=number, what=what, ranks=list(ranks))
        try:
            future = action(number)
        except _ERRORS as error:
            self._end(number, error)
            return number
        if future is None:
            self._end(number, None)
        else:
            self._pending[number] = future, time.monotonic() + self._patience
        return number

    def ask(self, what, action):
        """Send, wait, and return the value, or None after an error."""
        return self._wait(self.send(what, lambda _: action()), None)

    def attempt(self, what, action):
        """Send, wait, and return whether there was no error."""
        return self.succeeds(self.send(what, lambda _: action()))

    def succeeds(self, number):
        """Wait for a future, and return whether it gave a value."""
        return self._wait(number, _FAILED) is not _FAILED

    def collect(self, most):
        """Record the futures that have ended, and wait for the oldest while more are left."""
        for number, (future, _) in list(self._pending.items()):
            if future.done() or len(self._pending) > most:
                self._wait(number, None)

    def _wait(self, number, otherwise):
        if number not in self._pending:
            return otherwise
        future, deadline = self._pending.pop(number)
        try:
            value = future.get(max(deadline - time.monotonic(), 0))
        except _ERRORS as error:
            if future.done():
                self._end(number, error)
            return otherwise
        self._end(number, None)
        return value

    def _end(self, number, error):
        name = error and type(error).__name__
        self._history.record("ended", number=number, error=name, text=str(error or ""))
