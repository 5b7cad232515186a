"""Reads jobs from mesh.toml, so that a script need not say where it runs."""

import copy
import difflib
import functools
import inspect
import os
import tomllib
import types
import typing
import urllib.parse
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mesh_client.job import saving
from mesh_client.job.base import KINDS, DefaultPath, JobTrait, job_load
from mesh_client.job.local import LocalJob
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.rdma import settings
from mesh_server.model.submission import ALLOCATION_VARIABLE

T = TypeVar("T")

FILE_NAME = "mesh.toml"

_TYPE_NAMES = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


class _ConfigError(Exception):
    """A mistake in mesh.toml, at the dotted `key`."""

    def __init__(self, key: str, problem: object) -> None:
        super().__init__(f"{key}: {problem}")


def hosts_from_config(name: str, path: str | os.PathLike[str] | None = None) -> HostMesh:
    """Return the hosts of a table in mesh.toml, and start their job unless it runs already.

    The file's `rdma` sets `MESH_RDMA`, unless that is set. In a script that was started with
    `mesh submit --hosts NAME`, that name gives the hosts which it was submitted to.

    Args:
        name: The NAME of the table `[hosts.NAME]`.
        path: The file. By default, the mesh.toml in the working directory or the nearest above it.

    Raises:
        FileNotFoundError: There is no such file.
        PermissionError: The file was found above the working directory, and is another user's.
        ValueError: The file has a mistake. The message names its key.

    Example:
        procs = hosts_from_config("trainers").spawn_procs({"gpus": 8})
    """
    if (allocated := _allocated_hosts(name)) is not None:
        return allocated
    job, file = find_job(name, path)
    stem = f"hosts-{urllib.parse.quote(name, safe='')}"
    # A kind that is not saved ignores this file, so the table's earlier job can be found again.
    hosts: HostMesh = vars(job.state(DefaultPath(file.parent / saving.DIRECTORY, stem)))[name]
    return hosts


def find_job(name: str, path: str | os.PathLike[str] | None = None) -> tuple[JobTrait, Path]:
    """Return the job of one table and its file, and apply the file's settings to this process."""
    file = _find() if path is None else Path(path).absolute()
    job = read_job(name, file)
    if (rdma := _read(file, _rdma)) and not os.environ.get(settings.VARIABLE):
        os.environ[settings.VARIABLE] = rdma
    return job, file


def _allocated_hosts(name: str) -> HostMesh | None:
    """Return the hosts that `mesh submit --hosts NAME` has got for this script, if it has."""
    path = os.environ.get(ALLOCATION_VARIABLE)
    if not path or name not in saving.read(Path(path)).spec["meshes"]:
        return None
    hosts: HostMesh = vars(_allocation(path).state(Path(path).with_name("step.json")))[name]
    return hosts


@functools.cache
def _allocation(path: str) -> JobTrait:
    """A running job's copy only attaches. A Slurm job is not applied yet, and starts a step."""
    return copy.copy(job_load(path))


def read_job(name: str, file: Path) -> JobTrait:
    """Return the job of one table, with one mesh of the same name. Nothing is started."""
    return _read(file, lambda document: _job(name, _table(name, document)))


def _read(file: Path, interpret: Callable[[dict[str, Any]], T]) -> T:
    try:
        return interpret(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: TOML must be saved as UTF-8: {error}") from None
    except (_ConfigError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{file}: {error}") from None


def _find() -> Path:
    here = Path.cwd()
    for directory in (here, *here.parents):
        if (file := directory / FILE_NAME).is_file():
            if directory != here and file.stat().st_uid not in (0, os.geteuid()):
                raise PermissionError(f"{file} belongs to another user; to trust it, give its path")
            return file
    raise FileNotFoundError(f"there is no {FILE_NAME} in {here} or above it")


def _rdma(document: dict[str, Any]) -> str | None:
    if (value := document.get("rdma")) is None:
        return None
    if (choice := str(value).strip().lower()) not in settings.CHOICES:
        raise _ConfigError("rdma", f'must be "nixl" or "off", not {value!r}')
    return choice


def _table(name: str, document: dict[str, Any]) -> dict[str, Any]:
    for key in document:
        if key not in ("hosts", "rdma"):
            raise _ConfigError(key, "no such key; jobs are tables such as [hosts.trainers]")
    if not isinstance(tables := document.get("hosts", {}), dict):
        raise _ConfigError("hosts", "must hold tables such as [hosts.trainers]")
    if name not in tables:
        raise _ConfigError(f"hosts.{name}", f"no such table; {_choices(name, tables)}")
    if not isinstance(table := tables[name], dict):
        raise _ConfigError(f"hosts.{name}", f"must be a table, not {table!r}")
    return table


def _job(name: str, table: dict[str, Any]) -> JobTrait:
    options = dict(table)
    if "rdma" in options:
        raise _ConfigError(f"hosts.{name}.rdma", "is for all hosts; put it above the first table")
    kind = options.pop("kind", None)
    kinds = {each.casefold(): job_class for each, job_class in KINDS.items()}
    if not (job_class := kinds.get(kind.strip().casefold()) if isinstance(kind, str) else None):
        problem = "is missing" if kind is None else f"{kind!r} is no kind of job"
        raise _ConfigError(f"hosts.{name}.kind", f"{problem}; {_choices(str(kind).lower(), KINDS)}")
    if job_class is LocalJob:
        _check(f"hosts.{name}", options, {"spares": int}, [])
        try:
            return LocalJob([name], **options)
        except ValueError as error:
            raise _ConfigError(f"hosts.{name}.spares", error) from None
    hints, required = _keys_of(job_class)
    _check(f"hosts.{name}", options, hints, required)
    return _construct(job_class, name, options, required)


def _keys_of(kind: type[JobTrait]) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each key of a table, and the required keys, from the class's constructor.

    The key `hosts` stands for one value of the constructor's `meshes`.
    """
    written = typing.get_type_hints(kind.__init__)
    first, *others = inspect.signature(kind).parameters.values()
    size = typing.get_args(written.get(first.name)) or (Any,)
    hints = {"hosts": size[-1]} | {each.name: written.get(each.name, Any) for each in others}
    return hints, ["hosts", *(each.name for each in others if each.default is each.empty)]


def _check(where: str, options: dict[str, Any], hints: dict[str, Any], required: list[str]) -> None:
    for key, value in options.items():
        if key not in hints:
            raise _ConfigError(f"{where}.{key}", f"no such key; {_choices(key, ['kind', *hints])}")
        if not _fits(value, hints[key]):
            raise _ConfigError(f"{where}.{key}", f"must be {_describe(hints[key])}, not {value!r}")
    for key in required:
        if key not in options:
            raise _ConfigError(f"{where}.{key}", f"is missing; it must be {_describe(hints[key])}")


def _construct(
    kind: type[JobTrait], name: str, options: dict[str, Any], required: list[str]
) -> JobTrait:
    """Build the job. If its constructor raises, blame the first key whose addition causes that."""

    def build(keys: Iterable[str]) -> JobTrait:
        return kind({name: options["hosts"]}, **{k: options[k] for k in keys if k != "hosts"})

    try:
        return build(options)
    except (TypeError, ValueError) as error:
        refusal = str(error)
    keys = list(required)
    blamed = next((key for key in reversed(required) if key in refusal), "hosts")
    for key in [key for key in options if key not in required]:
        try:
            build(keys)
        except (TypeError, ValueError) as error:
            if str(error) == refusal:
                break
        keys.append(blamed := key)
    raise _ConfigError(f"hosts.{name}.{blamed}", refusal)


def _fits(value: object, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in arguments)
    if origin in (Mapping, dict):
        return isinstance(value, dict) and all(_fits(v, arguments[1]) for v in value.values())
    if origin in (Sequence, Iterable, list):
        return isinstance(value, list) and all(_fits(each, arguments[0]) for each in value)
    if hint in _TYPE_NAMES:
        return type(value) is hint or (hint is float and type(value) is int)
    return hint is not types.NoneType and origin is not os.PathLike


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        nouns = [_describe(each) for each in arguments if each is not types.NoneType]
        return " or ".join(dict.fromkeys(nouns))
    if origin in (Mapping, dict):
        return f"a table in which each value is {_describe(arguments[1])}"
    if origin in (Sequence, Iterable, list):
        return f"a list in which each item is {_describe(arguments[0])}"
    return "a string" if origin is os.PathLike else _TYPE_NAMES.get(hint, "a value")


def _choices(given: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(given, names, 1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are {names}"
