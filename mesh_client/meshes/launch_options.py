"""What a proc is started with, and when it is started again."""

import dataclasses
import math
import os
import re
import site
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from mesh_api.v1.allocation_pb2 import Program, RestartPolicy, Surroundings
from mesh_server.host.processes.proc_setup import inheritable_environment
from mesh_server.host.processes.recipe import check_bind

WORKER_MODULE = "mesh_client.worker"

_DEFAULT_ARGS = ("-m", WORKER_MODULE)


@dataclass(frozen=True)
class BootstrapCommand:
    """The command that starts a proc. It must end up running `python -m mesh_client.worker`.

    Attributes:
        program: With the default `args`, a Python interpreter, from a template of which the procs
            are forked. If it is empty, each host uses its default interpreter.
        args: The program's arguments.
        env: More environment variables for the proc.

    Example:
        hosts.spawn_procs(bootstrap_command=default_bootstrap_cmd().with_env({"SEED": "1"}))
    """

    program: str = ""
    args: Sequence[str] = _DEFAULT_ARGS
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"environment variables must be strings, not {name!r}: {value!r}")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name!r}={value!r} cannot be an environment variable")

    def with_env(self, env: Mapping[str, str]) -> Self:
        """Return this command with more variables in its environment."""
        return dataclasses.replace(self, env={**self.env, **env})


def checked_preload(names: Iterable[str]) -> tuple[str, ...]:
    """Return the `preload` of `spawn_procs` without repeats, or raise if it is malformed."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"preload must be a list of names such as ['transformers'], not {names!r}")
    names = list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"preload takes the names of modules, not {name!r}")
        if not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"preload has {name!r}, which is not a name that `import` takes")
    return tuple(dict.fromkeys(names))


def program_of(
    command: BootstrapCommand, bind: Mapping[str, str], preload: Sequence[str] = ()
) -> Program:
    """Return the wire form of a command, for a proc that is bound to cores as `bind` says."""
    check_bind(bind)
    program, env, umask = os.fspath(command.program), command.env, _umask()
    if tuple(command.args) == _DEFAULT_ARGS:
        return Program(python=program, env=env, bind=bind, umask=umask, preload=preload)
    if preload:
        raise ValueError(
            "preload needs procs that are forked, but bootstrap_command has its own args"
        )
    words = [program or sys.executable, *command.args]
    return Program(command=words, env=env, bind=bind, umask=umask)


def _umask() -> int | None:
    """Return this process's umask. `os.umask` would change it for a moment, for all threads."""
    found = re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1], 8) if found else None


def default_bootstrap_cmd() -> BootstrapCommand:
    """Return the command that starts a proc unless another is given."""
    return BootstrapCommand()


@dataclass(frozen=True)
class Restart:
    """A policy that replaces failed procs automatically. Pass it to `spawn_procs`.

    Attributes:
        max_restarts: The most in any `within` seconds. The next failure goes to the owner.
        scope: "rank" replaces the proc that failed, and "mesh" replaces them all.

    Example:
        hosts.spawn_procs({"gpus": 8}, restart=Restart(max_restarts=5, within=600, scope="mesh"))
    """

    max_restarts: int = 3
    within: float = 60.0
    scope: Literal["rank", "mesh"] = "rank"

    def __post_init__(self) -> None:
        if not (isinstance(self.max_restarts, int) and 0 <= self.max_restarts < 2**32):
            raise ValueError(f"max_restarts must be a count, not {self.max_restarts!r}")
        if not 0 < self.within <= math.inf:
            raise ValueError(f"within must be a positive number of seconds, not {self.within!r}")
        if self.scope not in ("rank", "mesh"):
            raise ValueError(f"scope must be 'rank' or 'mesh', not {self.scope!r}")


def policy_of(restart: Restart) -> RestartPolicy:
    """Return the wire form of a `Restart`."""
    return RestartPolicy(
        max_restarts=restart.max_restarts,
        within_seconds=restart.within,
        whole_mesh=restart.scope == "mesh",
    )


def uses_torch() -> bool:
    """Whether procs spawned now should come from a template that has imported torch."""
    return "torch" in sys.modules


def surroundings(host: int) -> Surroundings:
    """Return this process's interpreter, directory, environment and import path, for new procs."""
    ours = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    path = [os.fspath(entry) for entry in sys.path]
    return Surroundings(
        host=host,
        python=os.fsencode(sys.executable),
        cwd=os.getcwdb(),
        env=[os.fsencode(f"{name}={value}") for name, value in inheritable_environment().items()],
        sys_path=map(os.fsencode, path),
        user_path=[os.fsencode(entry) for entry in path if not entry.startswith(ours)],
    )
