"""Gives a forked process the environment that an exec would have given it."""

import os
from collections.abc import Mapping


class EnvironmentChange:
    """The difference from this process's environment to `env`, computed once for many forks."""

    def __init__(self, env: Mapping[str, str]) -> None:
        current = dict(os.environ)
        self._removed = list(current.keys() - env.keys())
        self._added = list(env.items() - current.items())

    def apply(self) -> None:
        """Change `os.environ`. A variable that keeps its value is not moved in memory."""
        for name in self._removed:
            del os.environ[name]
        os.environ.update(self._added)
