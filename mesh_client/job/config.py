"""Reads jobs from mesh.toml, so that a script need not say where it runs."""

import difflib
import inspect
import os
import tomllib
import types
import typing
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mesh_client.job import saving
from mesh_client.job.base import KINDS, JobTrait
from mesh_client.job.local import LocalJob
from mesh_client.meshes.host_mesh import HostMesh

FILE_NAME = "mesh.toml"

_NOUNS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}


class _MistakeError(Exception):
    def __init__(self, key: str, complaint: object) -> None:
        super().__init__(f"{key}: {complaint}")


def hosts_from_config(name: str, path: str | os.PathLike[str] | None = None) -> HostMesh:
    """Return the hosts of the table `[hosts.NAME]`, starting their job unless it runs already.

    `path` is by default the mesh.toml in the working directory, or the nearest one above it.
    `ValueError` names the file and the key of a mistake.
    """
    file = _find() if path is None else Path(path).absolute()
    job = read_job(name, file)
    stem = f"hosts-{urllib.parse.quote(name, safe='')}{job._place()}"
    saved = file.parent / saving.DIRECTORY / f"{stem}.json"
    # A table that now stays on this machine leaves its earlier job for when it is changed back.
    hosts: HostMesh = vars(job.state(saved if job._saved_by_default else None))[name]
    return hosts


def read_job(name: str, file: Path) -> JobTrait:
    """Return the job of one table, with one mesh of the same name. Nothing is started."""
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        return _job(name, _table(name, document))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: TOML must be saved as UTF-8: {error}") from None
    except (_MistakeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{file}: {error}") from None


def _find() -> Path:
    here = Path.cwd()
    for directory in (here, *here.parents):
        if (file := directory / FILE_NAME).is_file():
            if directory != here and file.stat().st_uid not in (0, os.geteuid()):
                raise PermissionError(f"{file} belongs to another user; to trust it, give its path")
            return file
    raise FileNotFoundError(f"there is no {FILE_NAME} in {here} or above it")


def _table(name: str, document: dict[str, Any]) -> dict[str, Any]:
    for key in document:
        if key != "hosts":
            raise _MistakeError(key, "no such key; jobs are tables such as [hosts.trainers]")
    if not isinstance(tables := document.get("hosts", {}), dict):
        raise _MistakeError("hosts", "must hold tables such as [hosts.trainers]")
    if name not in tables:
        raise _MistakeError(f"hosts.{name}", f"no such table; {_choices(name, tables)}")
    if not isinstance(table := tables[name], dict):
        raise _MistakeError(f"hosts.{name}", f"must be a table, not {table!r}")
    return table


def _job(name: str, table: dict[str, Any]) -> JobTrait:
    options = dict(table)
    kind = options.pop("kind", None)
    if not (isinstance(kind, str) and kind in KINDS):
        complaint = "is missing" if kind is None else f"{kind!r} is no kind of job"
        raise _MistakeError(f"hosts.{name}.kind", f"{complaint}; {_choices(str(kind), KINDS)}")
    if KINDS[kind] is LocalJob:
        _check(f"hosts.{name}", options, {}, [])
        return LocalJob([name])
    hints, required = _keys_of(KINDS[kind])
    _check(f"hosts.{name}", options, hints, required)
    return _construct(KINDS[kind], name, options, required)


def _keys_of(kind: type[JobTrait]) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each key, and the required keys. `hosts` stands for one of `meshes`."""
    written = typing.get_type_hints(kind.__init__)
    first, *others = inspect.signature(kind).parameters.values()
    size = typing.get_args(written.get(first.name)) or (Any,)
    hints = {"hosts": size[-1]} | {each.name: written.get(each.name, Any) for each in others}
    return hints, ["hosts", *(each.name for each in others if each.default is each.empty)]


def _check(where: str, options: dict[str, Any], hints: dict[str, Any], required: list[str]) -> None:
    for key, value in options.items():
        if key not in hints:
            raise _MistakeError(f"{where}.{key}", f"no such key; {_choices(key, ['kind', *hints])}")
        if not _fits(value, hints[key]):
            raise _MistakeError(f"{where}.{key}", f"must be {_noun(hints[key])}, not {value!r}")
    for key in required:
        if key not in options:
            raise _MistakeError(f"{where}.{key}", f"is missing; it must be {_noun(hints[key])}")


def _construct(
    kind: type[JobTrait], name: str, options: dict[str, Any], required: list[str]
) -> JobTrait:
    """If the constructor refuses, blame the first key whose addition makes it do so."""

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
    raise _MistakeError(f"hosts.{name}.{blamed}", refusal)


def _fits(value: object, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in arguments)
    if origin in (Mapping, dict):
        return isinstance(value, dict) and all(_fits(v, arguments[1]) for v in value.values())
    if origin in (Sequence, Iterable, list):
        return isinstance(value, list) and all(_fits(each, arguments[0]) for each in value)
    if hint in _NOUNS:
        return type(value) is hint or (hint is float and type(value) is int)
    return hint is not types.NoneType and origin is not os.PathLike


def _noun(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        nouns = [_noun(each) for each in arguments if each is not types.NoneType]
        return " or ".join(dict.fromkeys(nouns))
    if origin in (Mapping, dict):
        return f"a table in which each value is {_noun(arguments[1])}"
    if origin in (Sequence, Iterable, list):
        return f"a list in which each item is {_noun(arguments[0])}"
    return "a string" if origin is os.PathLike else _NOUNS.get(hint, "a value")


def _choices(given: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(given, names, 1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are {names}"
