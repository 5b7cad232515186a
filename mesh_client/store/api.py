"""`StateStore`, the handle to a store."""

import operator
import os
from collections.abc import Mapping
from typing import Any

from mesh_client.calls.future import Future, source_of
from mesh_client.calls.scope import here
from mesh_client.meshes.actor_mesh import spawn_actors
from mesh_client.meshes.lifecycle import check_name
from mesh_client.store import publishing
from mesh_client.store.catalog import Query
from mesh_client.store.directory import Directory
from mesh_client.store.pin import Pin, new_pin, query_of
from mesh_client.store.pulling import Pull
from mesh_client.store.session import Lease, Session, relayed, session_of
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.shape import Shape


class StateStore:
    """Numbered versions of a sharded state, kept in the memory of the job's hosts.

    A state is a nested dict, such as a `state_dict()`, of tensors, `DTensor`s, `TensorSlice`s and
    plain values. Publishers and readers may be sharded in any two ways. The handle can be sent to
    any actor. The store belongs to the actor, or the script, that made it, and ends with it.

    Args:
        name: Names it in errors and to the `mesh` command.
        copies: On how many hosts each version is kept.
        keep: How many of the newest versions are kept, besides those in use.

    Example:
        store = StateStore("weights")
        store.publish(model.state_dict(), version=step).get()  # In every trainer.
        version = store.pull(replica.state_dict()).get()  # In any actor.
    """

    def __init__(self, name: str, copies: int = 1, keep: int = 2) -> None:
        self._name = check_name(name)
        check_name(f"{name}.keeper")
        arguments = name, _count("copies", copies, 1), _count("keep", keep, 1)
        where = here().ctx.job, CONTROLLER.mesh, Shape.unity()
        self._directory = spawn_actors(*where, name, Directory, (arguments, {}))

    def publish(self, state: Mapping[Any, Any], version: int) -> Future[None]:
        """Give this rank's part of a version, which appears once every rank of its mesh has.

        The mesh is the calling actor's, as it was spawned. The script is a mesh of one. A number
        that is not above the newest rolls the store back: the later versions go.

        Args:
            state: Shards, or names of the rank's own. It may be empty.
            version: The same number on every rank, zero or more.

        Returns:
            A future that is done once the tensors are copied. Leave them alone until then.

        Raises:
            TypeError: `state` is no dict, or a plain value cannot be pickled.
            ValueError: A tensor is not dense, is on the meta device, or has a `Partial` placement.
        """
        return publishing.publish(
            self._session().on_its_host(), state, _count("version", version, 0)
        )

    def pull(
        self, into: Mapping[Any, Any], min_version: int | None = None, version: int | None = None
    ) -> Future[int]:
        """Fill a state from one version, by default the newest, waiting for it if need be.

        Args:
            into: Some or all of the names. Its tensors are filled in place, and may have any
                sharding, dtype, device and strides. Any other leaf is replaced, and an empty dict
                gets all that the version has under it.
            min_version: Wait until the newest is at least this.
            version: Read this one, which may be a `Pin`.

        Returns:
            A future of the version's number. It raises `ValueError` for a wrong name or shape, and
            `VersionGoneError`, before anything is written. Its `cancel` ends the wait.
        """
        query = self._query(min_version, version)
        return Pull(self._session().on_its_host(), into, _describe(query)).start(query)

    def restore(self, into: Mapping[Any, Any]) -> Future[int | None]:
        """Do as `pull`, on every rank of the calling mesh. They all get the same version.

        Returns:
            A future of its number, or of None if nothing has been published yet. It raises
            `VersionGoneError` if all that was published has been lost.

        Example:
            step = store.restore(state).get() or 0  # In a trainer's constructor.
        """
        return Pull(self._session().on_its_host(), into, "a version").start_with_mesh()

    def latest(self) -> Future[int | None]:
        """Return a future of the newest whole version, or of None. It waits for its copies."""
        call = self._directory.latest.call_one(self._session().caller)
        return relayed(call, source_of(call))

    def pin(self, min_version: int | None = None, version: int | None = None) -> Future[Pin]:
        """Hold the version that `pull` would read, so that several ranks can pull the same.

        Example:
            with store.pin().get() as version:
                replica.update.call(version).get()
        """
        session, query = self._session(), self._query(min_version, version)
        lease = Lease(session, _describe(query))
        call = self._directory.pin.call_one(session.caller, lease.key, query)
        return relayed(call, lease, lambda found: new_pin(self._directory, lease.key, *found))

    def save(self, path: str | os.PathLike[str], version: int | None = None) -> Future[int]:
        """Write a version, by default the newest, in the format of `torch.distributed.checkpoint`.

        The hosts write it in the background, and it appears at `path` all at once. A clean end of
        the job waits for that.

        Args:
            path: A directory on a file system that the hosts share. A checkpoint there is replaced.

        Returns:
            A future of the version's number. It raises `LookupError` if the store has none, and
            `FileExistsError` if `path` holds something else.
        """
        query, lease = self._query(None, version), os.urandom(16)
        call = self._directory.save.call_one(self._session().caller, lease, query, _absolute(path))
        return relayed(call, None)

    def load(self, path: str | os.PathLike[str], version: int | None = None) -> Future[int]:
        """Read a checkpoint into the store, as its newest version. Any mesh can then pull it.

        Args:
            path: What `save` or `torch.distributed.checkpoint.save` wrote.
            version: The number to give it. By default it is the one it was saved with, or else 0.

        Returns:
            A future of that number. It raises `FileNotFoundError` if there is no checkpoint.
        """
        number = None if version is None else _count("version", version, 0)
        call = self._directory.load.call_one(self._session().caller, _absolute(path), number)
        return relayed(call, None)

    def stop(self) -> Future[None]:
        """Finish the saves under way, and free the store's memory. Later calls raise."""
        return self._directory.stop("the store was stopped")

    def __repr__(self) -> str:
        return f"StateStore({self._name!r})"

    def _session(self) -> Session:
        return session_of(self._name, self._directory)

    def _query(self, min_version: int | None, version: int | None) -> Query:
        if version is None:
            return Query(None if min_version is None else _count("min_version", min_version, 0))
        if min_version is not None:
            raise ValueError("give either min_version or version, not both")
        if isinstance(version, Pin):
            return query_of(version, self._directory)
        return Query(version=_count("version", version, 0))


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := int(operator.index(value))) < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def _describe(query: Query) -> str:
    if query.version is not None:
        return f"version {query.version}"
    return f"version {query.min_version} or a later one" if query.min_version else "a version"


def _absolute(path: str | os.PathLike[str]) -> str:
    if not os.fspath(path):
        raise ValueError("the path of a checkpoint must not be empty")
    return os.path.abspath(os.path.expanduser(path))
