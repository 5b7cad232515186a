"""Gives a forked process the environment that an exec would have given it."""

import os
from collections.abc import Mapping


def replace_environment(env: Mapping[str, str]) -> None:
    """Make `env` the whole environment. A variable that keeps its value stays where it lies."""
    current = dict(os.environ)
    for name in current.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - current.items())
