"""Gives a forked process the environment that an exec would have given it."""

import os
from collections.abc import Mapping


class EnvironmentChange:
    """The steps from this process's environment to `env`, worked out once for many children."""

    def __init__(self, env: Mapping[str, str]) -> None:
        current = dict(os.environ)
        self._removed = list(current.keys() - env.keys())
        self._added = list(env.items() - current.items())

    def apply(self) -> None:
        """Take the steps. A variable that keeps its value stays where it lies."""
        for name in self._removed:
            del os.environ[name]
        os.environ.update(self._added)
