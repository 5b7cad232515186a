"""What a call can raise, and what a supervisor is given."""

import copy
import threading
import weakref

from mesh_api.v1.common_pb2 import Failure
from mesh_client.controller.notebook import with_cell_sources
from mesh_server.model import failures


class ActorError(Exception):
    """An endpoint raised. The actor lives on; the message holds the remote traceback.

    `exception` is what it raised, or an `UnpicklableError` if that could not travel. `ranks` are
    those that raised it, counted within the whole mesh, and `rank` is the first of them.
    """

    def __init__(
        self,
        exception: BaseException,
        message: str = "a remote call failed",
        ranks: tuple[int, ...] = (0,),
    ) -> None:
        super().__init__(message)
        self.exception = exception
        self.ranks = ranks
        self.rank = ranks[0]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.exception, self.args[0], self.ranks), self.__dict__


class UnpicklableError(Exception):
    """Stands in for a remote exception that could not be pickled there, or rebuilt here."""


class MeshFailure:
    """Some ranks of a mesh have ended. Within one proc, one failure is one object."""

    def __init__(self, failure: Failure) -> None:
        self._failure = failure
        self._absorbed: set[int] | None = None
        """The ranks in `_failure`, once that is a copy which may grow."""

    @property
    def mesh_name(self) -> str:
        """The name of the actor mesh that failed or, if a proc died, of its proc mesh."""
        return self._failure.mesh_name

    @property
    def ranks(self) -> list[int]:
        """The ranks that failed, counted within that whole mesh. Empty if it was stopped."""
        return sorted(casualty.rank for casualty in self._failure.casualties)

    @property
    def cause(self) -> "MeshFailure | None":
        """The failure that these ranks did not handle, if that is why they ended."""
        return MeshFailure(self._failure.cause) if self._failure.HasField("cause") else None

    def report(self) -> str:
        """Describe what happened, where and why, starting with the root cause."""
        return with_cell_sources(failures.report(self._failure))

    __str__ = report

    def _absorb(self, failure: Failure) -> None:
        if failure is self._failure:
            return
        if self._absorbed is None:
            self._failure, self._absorbed = copy.deepcopy(self._failure), set(self.ranks)
        for casualty in failure.casualties:
            if casualty.rank not in self._absorbed:
                self._absorbed.add(casualty.rank)
                self._failure.casualties.append(casualty)

    def __repr__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name!r}, ranks={self.ranks})"

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._failure.SerializeToString(),)


def _restore(encoded: bytes) -> MeshFailure:
    return MeshFailure(Failure.FromString(encoded))


class SupervisionError(RuntimeError):
    """A call will get no answer, because its actor or proc has ended. `failure` says why."""

    def __init__(self, failure: MeshFailure) -> None:
        super().__init__(failure)
        self.failure = failure


class StoppedError(SupervisionError):
    """A call will get no answer, because its mesh was stopped."""


class KnownFailures:
    """Gives the callers and the supervisor in one proc the same object for one failure."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, MeshFailure] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()  # That class's `setdefault` takes several steps.

    def get(self, failure: Failure) -> MeshFailure:
        """Return the object for `failure`, updated if more ranks have failed with it since."""
        known = MeshFailure(failure)
        if failure.id:
            with self._lock:
                known = self._by_id.setdefault(failure.id, known)
                known._absorb(failure)
        return known

    def error(self, failure: Failure) -> SupervisionError:
        """Return what a call that met `failure` raises."""
        kind = StoppedError if failure.HasField("stop_reason") else SupervisionError
        return kind(self.get(failure))
