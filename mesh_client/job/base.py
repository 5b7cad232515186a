"""What every kind of job offers, and how it is found again by the next run of its script."""

import atexit
import contextlib
import enum
import hashlib
import importlib
import itertools
import json
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from mesh_client.job import saving
from mesh_client.job.checks import checked_sizes
from mesh_client.job.waiting import tell
from mesh_client.meshes.attach import attach_to_workers
from mesh_client.meshes.host_mesh import HostMesh
from mesh_server.model.limits import LEASE_SECONDS, STOP_SECONDS
from mesh_server.transport.grpc.credentials import Credentials


class Default(enum.Enum):
    """The `cached_path` that leaves the choice to the kind of job."""

    DEFAULT = "default"


DEFAULT = Default.DEFAULT

CachedPath = str | os.PathLike[str] | Default | None

KINDS: dict[str, type["JobTrait"]] = {}

_unsaved: list["JobTrait"] = []
"""Jobs that no later script could find, and that therefore end with this one."""


class JobState:
    """The host meshes of a running job, each as the attribute of its name."""

    def __init__(self, meshes: Mapping[str, HostMesh]) -> None:
        vars(self).update(meshes)

    def __getattr__(self, name: str) -> HostMesh:
        raise AttributeError(f"the job has no host mesh {name!r}, only {list(vars(self))}")

    def __repr__(self) -> str:
        return f"JobState({vars(self)})"


class JobTrait(ABC):
    """A request for machines. `lease` is that of `attach_to_workers`.

    A subclass sets `kind`, and implements `_spec`, `_create`, `_is_running`, `_addresses` and
    `_kill`. The last three may run in a later script, so they rely on `_record` alone.
    """

    kind: ClassVar[str]
    """Names the class in saved files and in mesh.toml."""

    _saved_by_default: ClassVar[bool] = True
    _shares_directory: ClassVar[bool] = True
    """Whether other machines read `_directory`, so that the temporary directory will not do."""

    _credentials: Credentials
    _directory: Path
    """Private, and holds credentials.json from before `_create` until after `_kill`."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def __init__(self, meshes: Mapping[str, int], *, lease: float = LEASE_SECONDS) -> None:
        self._sizes = checked_sizes(meshes)
        if not (isinstance(lease, int | float) and 0 < lease < math.inf):
            raise ValueError(f"lease must be a positive number of seconds, not {lease!r}")
        self._lease = lease
        self._applied = False
        self._record: dict[str, Any] = {}
        self._path: Path | None = None
        self._known: dict[str, list[str]] | None = None
        self._attached: dict[str, HostMesh] = {}

    @property
    def active(self) -> bool:
        """Whether the job has been applied, and has not ended since. A queued job is active."""
        return self._applied and self._is_running()

    def apply(self, cached_path: CachedPath = DEFAULT) -> None:
        """Take over the same job from `cached_path` if it still runs, or else ask for the machines.

        The default is a file in `.mesh/`, except for the jobs that stay on this machine. With None
        nothing is saved, and the job ends with the script. An active job is left running.
        """
        if self.active:
            if cached_path not in (DEFAULT, None) and self._resolve(cached_path) != self._path:
                raise ValueError(
                    f"the job was applied with cached_path={self._path and str(self._path)!r}; "
                    "give apply() the same path as state(), or use dump()"
                )
            return
        self.kill()
        self._path = path = self._resolve(cached_path)
        if path is None:
            self._start()
            return
        with saving.turn_in(path.parent):
            if not self._resume(path):
                if cached_path is DEFAULT:
                    self._mention_others(path)
                self._start()

    def state(self, cached_path: CachedPath = DEFAULT) -> JobState:
        """Apply the job, wait for its machines, and return its host meshes.

        An error or Ctrl-C during the wait kills the job.
        """
        self.apply(cached_path)
        if self._known is None:
            try:
                addresses = iter(self._addresses())
                self._known = {
                    name: list(itertools.islice(addresses, size))
                    for name, size in self._sizes.items()
                }
                self._save()
            except BaseException as error:
                self._abandon(error)
                raise
        return JobState(self._attach(self._known))

    def kill(self) -> None:
        """Give the machines back. It is harmless to repeat, and the job can be applied again."""
        if not self._applied:
            return
        attached, self._attached = self._attached, {}
        try:
            _stop_procs(attached.values())
        finally:
            self._kill()
            self._forget()

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Write the job, with its credentials, to a private file for `job_load`."""
        saving.write(Path(path).absolute(), self._snapshot())
        if self in _unsaved:
            _unsaved.remove(self)

    @abstractmethod
    def _spec(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments, as JSON."""

    @abstractmethod
    def _create(self) -> dict[str, Any]:
        """Ask for the machines, and return `_record`, as JSON. If it raises it leaves nothing."""

    @abstractmethod
    def _is_running(self) -> bool:
        """Whether the job of `_record` is queued or running. Raise if there is no telling."""

    @abstractmethod
    def _addresses(self) -> list[str]:
        """Wait for the agents, and return their addresses in the order of `_sizes`."""

    @abstractmethod
    def _kill(self) -> None:
        """Give back whatever the job of `_record` holds, which may be nothing."""

    def _attach(self, addresses: Mapping[str, list[str]]) -> Mapping[str, HostMesh]:
        for name in self._sizes:
            self._attached[name] = attach_to_workers(
                workers=addresses[name], ca=self._credentials, lease=self._lease
            )
        return self._attached

    def _resolve(self, cached_path: CachedPath) -> Path | None:
        if cached_path is not DEFAULT:
            return None if cached_path is None else Path(cached_path).absolute()
        if self._path or not self._saved_by_default:
            return self._path
        digest = hashlib.sha256(self._identity().encode()).hexdigest()[:12]
        return Path(saving.DIRECTORY, f"{self.kind}-{digest}{self._place()}.json").absolute()

    def _place(self) -> str:
        """Return what tells this script's file from that of the same job started elsewhere."""
        return ""

    def _identity(self) -> str:
        """The lease is left out: it belongs to a script's attachment, not to the machines."""
        return json.dumps([self.kind, {**self._spec(), "lease": None}], sort_keys=True)

    def _resume(self, path: Path) -> bool:
        """Take over the job in `path` if it is this one and runs. Clear it away if not."""
        try:
            old = job_load(path)
        except FileNotFoundError:
            return False
        try:
            running = old.active
        except (LookupError, TypeError, AttributeError) as error:
            raise saving.unusable(path, f"its record is damaged ({error!r})") from error
        if not running:
            tell(f"the job saved in {path} has ended; starting a new one")
        elif old._identity() != self._identity():
            tell(f"the job has changed since it was saved in {path}; killing the old one")
        else:
            self._adopt(old._snapshot())
            return True
        old.kill()
        return False

    def _mention_others(self, path: Path) -> None:
        for other in sorted(path.parent.glob(f"{self.kind}-*.json")):
            with contextlib.suppress(Exception):  # Another job's trouble must not stop this one.
                if other != path and job_load(other).active:
                    tell(
                        f"a different {self.kind} job was saved earlier, and is left running; "
                        f"job_load({str(other)!r}).kill() ends it"
                    )

    def _start(self) -> None:
        self._prepare()
        try:
            self._record = self._create()
        except BaseException:
            self._remove_directory()
            raise
        self._applied = True
        if self._path is None and self._saved_by_default:
            _unsaved.append(self)
        try:
            self._save()
        except BaseException as error:
            self._abandon(error)
            raise

    def _prepare(self) -> None:
        certificates = importlib.import_module("mesh_server.transport.grpc.certificates")  # Slow.
        self._credentials = certificates.new_credentials()
        unsaved_parent = Path.cwd() if self._shares_directory else None
        parent = self._path.parent if self._path else unsaved_parent
        self._directory = saving.make_private_directory(parent)
        self._credentials.save(self._directory)

    def _abandon(self, cause: BaseException) -> None:
        try:
            self.kill()
        except (OSError, RuntimeError) as error:
            cause.add_note(f"The job could not be killed: {error}")

    def _save(self) -> None:
        if self._path:
            saving.write(self._path, self._snapshot())

    def _snapshot(self) -> saving.Saved:
        if not self._applied:
            return saving.Saved(self.kind, self._spec(), None, None, None, None)
        credentials, directory = vars(self).get("_credentials"), vars(self).get("_directory")
        return saving.Saved(
            self.kind,
            self._spec(),
            self._record,
            self._known,
            credentials,
            directory and str(directory),
        )

    def _adopt(self, saved: saving.Saved) -> None:
        if saved.record is None:
            return
        known = saved.addresses
        if known is not None and {name: len(known[name]) for name in known} != self._sizes:
            raise ValueError(f"its addresses do not fit the sizes {self._sizes}")
        self._applied, self._record, self._known = True, saved.record, known
        if saved.credentials:
            self._credentials = saved.credentials
        if saved.directory:
            self._directory = Path(saved.directory)

    def _forget(self) -> None:
        """Remove the saved file, unless another script has put a newer job there."""
        if self._path:
            with contextlib.suppress(FileNotFoundError, ValueError):
                if saving.read(self._path).credentials == vars(self).get("_credentials"):
                    self._path.unlink()
        self._remove_directory()
        self._applied, self._record, self._known = False, {}, None
        if self in _unsaved:
            _unsaved.remove(self)

    def _remove_directory(self) -> None:
        if directory := vars(self).get("_directory"):
            shutil.rmtree(directory, ignore_errors=True)


def job_load(path: str | os.PathLike[str]) -> JobTrait:
    """Return the job that `state` or `dump` saved in `path`, which is then its `cached_path`."""
    path = Path(path).absolute()
    saved = saving.read(path)
    if saved.kind not in KINDS:
        raise saving.unusable(path, f"its kind {saved.kind!r} is none of {sorted(KINDS)}")
    try:
        job = KINDS[saved.kind](**saved.spec)
        job._adopt(saved)
    except (TypeError, ValueError) as error:
        raise saving.unusable(path, error) from None
    job._path = path
    return job


def _stop_procs(meshes: Iterable[HostMesh]) -> None:
    """Their owners would otherwise take the loss of a host for a failure."""
    with contextlib.suppress(RuntimeError):  # The controller's job has ended.
        for stopping in [hosts.stop() for hosts in meshes]:
            with contextlib.suppress(TimeoutError):
                stopping.exception(STOP_SECONDS)


@atexit.register
def _kill_unsaved() -> None:
    with contextlib.ExitStack() as each_in_turn:
        for job in _unsaved:
            each_in_turn.callback(job.kill)


os.register_at_fork(after_in_child=_unsaved.clear)
