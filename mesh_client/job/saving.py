"""Reads and writes the JSON file through which the next run of a script finds its job."""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mesh_server.model.address import Address
from mesh_server.transport.grpc.credentials import Credentials

FORMAT_VERSION = 2
DIRECTORY = ".mesh"
PRIVATE_PREFIX = ".mesh-job-"
"""The name prefix of a job's private directory. A saved file that names another is refused."""

_FIELDS: dict[str, tuple[type, ...]] = {
    "kind": (str,),
    "spec": (dict,),
    "record": (dict, type(None)),
    "addresses": (dict, type(None)),
    "credentials": (dict, type(None)),
    "directory": (str, type(None)),
    "spares": (list,),
}


@dataclass(frozen=True)
class SavedJob:
    """The contents of a saved file. `record` is None for a job that has not been applied."""

    kind: str
    spec: dict[str, Any]
    record: dict[str, Any] | None = None
    addresses: dict[str, list[str]] | None = None
    credentials: Credentials | None = None
    directory: str | None = None
    spares: list[str] = field(default_factory=list)
    """The addresses of the host agents that were started as spares."""


def write(path: Path, saved: SavedJob) -> None:
    """Replace the file in one step, with one that only this user can read."""
    credentials = saved.credentials and json.loads(saved.credentials.to_json())
    document = {"version": FORMAT_VERSION, **vars(saved), "credentials": credentials}
    make_directory(path.parent)
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(json.dumps(document, indent=2) + "\n")
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise


def read(path: Path) -> SavedJob:
    """Read what `write` wrote. `ValueError` names the file and what is wrong with it."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():  # A saved job names programs to run.
            raise unusable(path, "it belongs to another user")
        try:
            return _parse(json.load(file))
        except (ValueError, RecursionError) as error:
            raise unusable(path, error) from None


def unusable(path: Path, reason: object) -> ValueError:
    """Return the error for a saved file that cannot be used. The user must remove the file."""
    return ValueError(
        f"cannot use the saved job {path}: {reason}. The file was left as it is; "
        "end that job if it still runs, and delete the file"
    )


def _parse(document: Any) -> SavedJob:
    version = document.get("version") if isinstance(document, dict) else None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"its format is {version!r}, and this release reads 1 and {FORMAT_VERSION}"
        )
    if version == 1:
        document["spares"] = []
    for name, types in _FIELDS.items():
        if name not in document or not isinstance(document[name], types):
            raise ValueError(f"{name!r} is missing or is not a {types[0].__name__}")
    values = {name: document[name] for name in _FIELDS}
    for name, addresses in (values["addresses"] or {}).items():
        if not isinstance(addresses, list):
            raise ValueError(f"the addresses of {name!r} are not a list")
        for address in addresses:
            Address.parse(address)
    for address in values["spares"]:
        Address.parse(address)
    if values["directory"] and not Path(values["directory"]).name.startswith(PRIVATE_PREFIX):
        raise ValueError(f"{values['directory']!r} is not a job's directory")
    if values["credentials"] is not None:
        values["credentials"] = Credentials.from_json(json.dumps(values["credentials"]))
    return SavedJob(**values)


def make_directory(directory: Path) -> None:
    """Make a directory for saved jobs. Git ignores it if it has the default name."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if directory.name == DIRECTORY:
        _ignore(directory)


def make_private_directory(parent: Path | None) -> Path:
    """Return a new directory for one job's secrets, in `parent` or the temporary directory."""
    directory = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent))
    _ignore(directory)
    return directory


def _ignore(directory: Path) -> None:
    with contextlib.suppress(FileExistsError), open(directory / ".gitignore", "x") as file:
        file.write("*\n")


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Lock a directory of saved jobs, so that two scripts do not both start the same job."""
    make_directory(directory)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def ending(path: Path | None) -> Iterator[None]:
    """Mark a saved job as being killed, so that no other script replaces the hosts that go."""
    with contextlib.ExitStack() as stack:
        if path:
            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(open(path, "r+b")), fcntl.LOCK_EX)
        yield


def read_unless_ending(path: Path) -> SavedJob | None:
    """Return the saved job, or None if it is being killed or has been."""
    try:
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            except OSError:  # Some network file systems have no locks.
                pass
            return read(path)
    except FileNotFoundError:
        return None
