"""The base class of jobs: their life cycle, and how the next run of a script finds them again."""

import contextlib
import hashlib
import json
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from mesh_client.actors import hooks
from mesh_client.job import saving
from mesh_client.job.hosts import JobHosts
from mesh_client.job.polling import notify
from mesh_client.job.renewals import Renewals
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_server.model.limits import LEASE_SECONDS


@dataclass(frozen=True)
class DefaultPath:
    """A `cached_path` that lets the kind of job decide whether it is saved, and in which file."""

    directory: Path = Path(saving.DIRECTORY)
    stem: str = ""
    """The start of the file's name. By default, the job's kind and a digest of its arguments."""


DEFAULT = DefaultPath()

CachedPath = str | os.PathLike[str] | DefaultPath | None

KINDS: dict[str, type["JobTrait"]] = {}
"""Every kind of job, by the name that saved files and mesh.toml use."""

_unsaved: list["JobTrait"] = []
"""Jobs that no later script could find, and that therefore end with this one."""


class JobState:
    """The host meshes of a running job, as `JobTrait.state` returns them.

    Each mesh is the attribute of its name. Any other name raises `AttributeError`.

    Example:
        state = ProcessJob({"trainers": 2}).state()
        procs = state.trainers.spawn_procs({"gpus": 4})
    """

    def __init__(self, meshes: Mapping[str, HostMesh]) -> None:
        vars(self).update(meshes)

    def __getattr__(self, name: str) -> HostMesh:
        raise AttributeError(f"the job has no host mesh {name!r}, only {list(vars(self))}")

    def __repr__(self) -> str:
        return f"JobState({vars(self)})"


class JobTrait(JobHosts):
    """The base class of jobs. A job gets machines, and runs a host agent on each.

    Making a job starts nothing. `state` starts it and returns its host meshes, and `kill` gives the
    machines back. A job that is saved outlives the script, and the next run reattaches to it.
    An applied job can be sent to an actor, whose `state` then gives the same hosts.

    A subclass sets `kind`, and implements `_spec`, `_create`, `_is_running`, `_addresses` and
    `_kill`. The last three may run in a later script, so they rely on `_record` alone. So do
    `_lost_positions` and `_replace_host`, with which a job can outlive some of its hosts.

    Args:
        meshes: The number of hosts in each host mesh, by the mesh's name.
        lease: Seconds that a host may be silent before it counts as lost.
        spares: How many more hosts to keep ready, to take the place of any that is lost.
    """

    kind: ClassVar[str]
    """Names the class in saved files and in mesh.toml."""

    _saved_by_default: ClassVar[bool] = True
    _shares_directory: ClassVar[bool] = True
    """Whether other machines read `_directory`, which then cannot be a temporary directory."""

    _not_in_identity: ClassVar[tuple[str, ...]] = ()
    """The keys of `_spec` in which two jobs may differ, and still be the same job."""

    _directory: Path
    """A private directory that holds credentials.json from before `_create` until after `_kill`."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    def __init__(
        self, meshes: Mapping[str, int], *, lease: float = LEASE_SECONDS, spares: int = 0
    ) -> None:
        super().__init__(meshes, lease=lease, spares=spares)
        self._applied = False

    @property
    def active(self) -> bool:
        """Whether the job has been applied, and has not ended since. A queued job is active."""
        return self._applied and (
            self._is_running() or (self._has_new_agents() and self._is_running())
        )

    def apply(self, cached_path: CachedPath = DEFAULT) -> None:
        """Ask for the machines, or take over the same job from `cached_path` if it still runs.

        It does not wait for a queued job, and leaves an active one as it is.

        Args:
            cached_path: The file that the job is saved in. The default is a file in `.mesh/`, but
                `LocalJob` and `ProcessJob` are not saved by default. With None nothing is saved,
                and the job ends with the script.

        Raises:
            ValueError: The saved file is unusable, or the job was applied with another path.
        """
        if self._is_copy:  # Its machine may have no way to ask the scheduler.
            return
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
        with saving.locked(path.parent):
            if not self._resume(path):
                if cached_path is DEFAULT:
                    self._warn_of_other_jobs(path)
                self._start()

    def state(self, cached_path: CachedPath = DEFAULT) -> JobState:
        """Apply the job, wait for its machines, and return its host meshes.

        An error or Ctrl-C during the wait kills the job. A job that has lost some of its hosts
        keeps the others, and gets new ones where it can. A host that cannot be replaced stays in
        its mesh, and `HostMesh.healthy` leaves it out.

        Args:
            cached_path: As for `apply`.

        Example:
            hosts = SlurmJob({"trainers": 2}).state().trainers
        """
        self.apply(cached_path)
        if self._mesh_addresses is None:
            try:
                self._keep_addresses(dict(enumerate(self._addresses())))
            except BaseException as error:
                self._kill_after(error)
                raise
        return JobState(self._attach())

    def kill(self) -> None:
        """Stop this script's procs on the job's hosts, and give the machines back.

        It also removes the saved file. It is harmless to repeat, and the job can be applied again.
        """
        if not self._applied:
            return
        attached, self._attached = self._attached, {}
        try:
            _stop_procs(attached.values())
        finally:
            self._renewals.close()
            with saving.ending(self._path):
                self._kill()
                if self._has_new_agents():
                    self._kill()
                self._clear()

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Save the job to `path`, for `job_load`.

        The file holds the job's credentials, so only this user can read it.
        """
        saving.write(Path(path).absolute(), self._snapshot())
        if self in _unsaved:
            _unsaved.remove(self)

    def __getstate__(self) -> dict[str, Any]:
        # Once ranks have moved to spares, only the host meshes know which host is where.
        attached = self._attached if self._spares else {}
        return {**vars(self), "_attached": attached, "_is_copy": self._applied}

    @abstractmethod
    def _spec(self) -> dict[str, Any]:
        """Return the constructor's keyword arguments, as JSON."""

    @abstractmethod
    def _create(self) -> dict[str, Any]:
        """Request the machines, and return JSON to keep as `_record`. On an error, free them."""

    @abstractmethod
    def _is_running(self) -> bool:
        """Whether the job of `_record` is queued or running. Raise if that cannot be found out."""

    @abstractmethod
    def _addresses(self) -> list[str]:
        """Wait for the host agents, and return their `_count` addresses by position."""

    @abstractmethod
    def _kill(self) -> None:
        """Give back whatever the job of `_record` holds, which may be nothing."""

    def _resolve(self, cached_path: CachedPath) -> Path | None:
        """Return the file that the job is saved in, or None if it is not saved."""
        if not isinstance(cached_path, DefaultPath):
            return None if cached_path is None else Path(cached_path).absolute()
        if self._path or not self._saved_by_default:
            return self._path
        digest = hashlib.sha256(self._identity().encode()).hexdigest()[:12]
        stem = cached_path.stem or f"{self.kind}-{digest}"
        return (cached_path.directory / f"{stem}{self._file_suffix()}.json").absolute()

    def _file_suffix(self) -> str:
        """Return the end of a default file's name, which keeps equal jobs in two places apart."""
        return ""

    def _identity(self) -> str:
        """Return text that is equal for equal jobs. The lease is left out, as each run sets it."""
        ignored = self._not_in_identity
        spec = {key: value for key, value in self._spec().items() if key not in ignored}
        return json.dumps([self.kind, {**spec, "lease": None}], sort_keys=True)

    def _resume(self, path: Path) -> bool:
        """Take over the job saved in `path` and return True, if it equals this one and runs.

        Any other job in that file is killed.
        """
        try:
            old: JobTrait = job_load(path)
        except FileNotFoundError:
            return False
        try:
            running = old.active
        except (LookupError, TypeError, AttributeError) as error:
            raise saving.unusable(path, f"its record is damaged ({error!r})") from error
        if not running:
            notify(f"the job saved in {path} has ended; starting a new one")
        elif old._identity() != self._identity():
            notify(f"the job has changed since it was saved in {path}; killing the old one")
        else:
            self._adopt(old._snapshot())
            return True
        old.kill()
        return False

    def _warn_of_other_jobs(self, path: Path) -> None:
        for other in sorted(path.parent.glob(f"{self.kind}-*.json")):
            with contextlib.suppress(Exception):  # Another job's trouble must not stop this one.
                if other != path and job_load(other).active:
                    notify(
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
            self._kill_after(error)
            raise

    def _prepare(self) -> None:
        from mesh_server.transport.grpc import certificates  # Slow to import.

        self._credentials = certificates.new_credentials()
        unsaved_parent = Path.cwd() if self._shares_directory else None
        parent = self._path.parent if self._path else unsaved_parent
        self._directory = saving.make_private_directory(parent)
        self._credentials.save(self._directory)

    def _kill_after(self, cause: BaseException) -> None:
        try:
            if not self._is_copy:
                self.kill()
        except (OSError, RuntimeError) as error:
            cause.add_note(f"The job could not be killed: {error}")

    def _save(self) -> None:
        if self._path and not self._is_copy:
            saving.write(self._path, self._snapshot())

    def _snapshot(self) -> saving.SavedJob:
        if not self._applied:
            return saving.SavedJob(self.kind, self._spec())
        credentials, directory = vars(self).get("_credentials"), vars(self).get("_directory")
        return saving.SavedJob(
            self.kind,
            self._spec(),
            self._record,
            self._mesh_addresses,
            credentials,
            directory and str(directory),
            self._spare_addresses,
        )

    @classmethod
    def _restore(cls, saved: saving.SavedJob, path: Path) -> Self:
        """Rebuild the job that was saved in `path`."""
        job = cls(**saved.spec)
        job._adopt(saved)
        job._path = path
        return job

    def _adopt(self, saved: saving.SavedJob) -> None:
        if saved.record is None:
            return
        known = saved.addresses
        if known is not None and {name: len(known[name]) for name in known} != self._sizes:
            raise ValueError(f"its addresses do not fit the sizes {self._sizes}")
        if known is not None and sum(self._sizes.values()) + len(saved.spares) != self._count:
            raise ValueError(f"its addresses do not fit spares={self._spares}")
        self._applied, self._record, self._mesh_addresses = True, saved.record, known
        self._spare_addresses = saved.spares
        if saved.credentials:
            self._credentials = saved.credentials
        if saved.directory:
            self._directory = Path(saved.directory)

    def _clear(self) -> None:
        """Remove the saved file, unless another script has put a newer job there."""
        if self._path:
            with contextlib.suppress(FileNotFoundError, ValueError):
                if saving.read(self._path).credentials == vars(self).get("_credentials"):
                    self._path.unlink()
        self._remove_directory()
        self._applied, self._record, self._mesh_addresses = False, {}, None
        self._spare_addresses, self._renewals = [], Renewals()
        self._is_copy = False
        if self in _unsaved:
            _unsaved.remove(self)

    def _remove_directory(self) -> None:
        if directory := vars(self).get("_directory"):
            shutil.rmtree(directory, ignore_errors=True)


def job_load(path: str | os.PathLike[str]) -> JobTrait:
    """Return the job that was saved in `path`, which becomes its `cached_path`.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is damaged, belongs to another user, or is from a newer release.

    Example:
        job_load(".mesh/slurm-4f1c09a7be52.json").kill()
    """
    path = Path(path).absolute()
    saved = saving.read(path)
    if saved.kind not in KINDS:
        raise saving.unusable(path, f"its kind {saved.kind!r} is none of {sorted(KINDS)}")
    try:
        return KINDS[saved.kind]._restore(saved, path)  # noqa: SLF001 (this module's class)
    except (TypeError, ValueError) as error:
        raise saving.unusable(path, error) from None


def _stop_procs(meshes: Iterable[HostMesh]) -> None:
    """Stop the procs on these hosts, or their owners would see the hosts' end as a failure."""
    with contextlib.suppress(RuntimeError):  # The controller's job has ended.
        for stopping in [hosts.stop() for hosts in meshes]:
            stopping.exception()


def _kill_unsaved() -> None:
    with contextlib.ExitStack() as stack:
        for job in _unsaved:
            stack.callback(job.kill)


hooks.before_exit.register(_kill_unsaved)  # By then the procs have finished their work.
os.register_at_fork(after_in_child=_unsaved.clear)
