"""Checks of the arguments that several kinds of job take."""

from collections.abc import Iterable, Mapping, Sequence

from mesh_client.meshes.launch_options import BootstrapCommand


def checked_names(names: Iterable[str]) -> list[str]:
    """Return the names of a job's host meshes, or raise unless there are some, all strings."""
    if isinstance(names, str):
        raise TypeError(f"host meshes must be named in a list, such as [{names!r}]")
    if not (listed := list(names)):
        raise ValueError("a job needs at least one host mesh")
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"a host mesh's name must be a string, not {name!r}")
    return listed


def checked_sizes(meshes: Mapping[str, int]) -> dict[str, int]:
    """Return how many hosts each mesh has, or raise if that is no positive number."""
    if not isinstance(meshes, Mapping):
        raise TypeError(f"meshes must map names to sizes, as in {{'trainers': 2}}, not {meshes!r}")
    for name in checked_names(meshes):
        if type(meshes[name]) is not int or meshes[name] < 1:
            raise ValueError(f"{name!r} needs a positive number of hosts, not {meshes[name]!r}")
    return dict(meshes)


def checked_spares(spares: int) -> int:
    """Return a number of spare hosts."""
    if type(spares) is not int or spares < 0:
        raise ValueError(f"spares must be a number of hosts, 0 or more, not {spares!r}")
    return spares


def checked_strings(what: str, values: Sequence[str]) -> list[str]:
    """Return a list or tuple of strings as a list. A lone string is refused."""
    if not (isinstance(values, list | tuple) and all(isinstance(each, str) for each in values)):
        raise TypeError(f"{what} must be a list of strings, not {values!r}")
    return list(values)


def checked_port(port: int, *, lowest: int, name: str = "port") -> int:
    """Return a TCP port. `lowest` is 0 where that means any free one."""
    if type(port) is not int or not lowest <= port <= 65535:
        raise ValueError(f"{name} must be a number from {lowest} to 65535, not {port!r}")
    return port


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    """Return a copy of `env`, or raise if it cannot be part of a process's environment."""
    return dict(BootstrapCommand().with_env(env or {}).env)


def unless_zero(**arguments: int) -> dict[str, int]:
    """Return entries for a `_spec`. Leaving out defaults keeps the names of saved jobs the same."""
    return {name: value for name, value in arguments.items() if value}
