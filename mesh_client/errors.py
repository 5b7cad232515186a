"""The errors that a call can raise, and the failures that an owner is given.

Users' pickles name this module and what is in it, `_restore` included.
"""

import linecache
import re
import sys

from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_server.model import failures
from mesh_server.model.weak_table import WeakTable

_FRAME_WITHOUT_SOURCE = re.compile(r'^( +)File "(.+)", line (\d+), in .+\n(?!\1 )', re.MULTILINE)


class ActorError(Exception):
    """An endpoint raised. The actor lives on, and the message holds the remote traceback.

    Attributes:
        exception: What it raised, or an `UnpicklableError` if that could not travel.
        ranks: The ranks that raised it, counted within the whole mesh.
        rank: The first of them.

    Example:
        try:
            trainers.step.call().get()
        except ActorError as error:
            print(error.rank, repr(error.exception))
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


class ChannelClosedError(Exception):
    """A channel has been closed: it takes no more values, or its last has been received."""


class MeshFailure:
    """The report that some ranks of a mesh have ended.

    `on_failure`, `__supervise__` and `unhandled_fault_hook` are given one, and a `SupervisionError`
    has one. Within one proc, one failure is one object, which grows if more ranks fail with it.

    Example:
        def on_failure(failure):
            print(failure.mesh_name, failure.ranks, failure.report())
            return True  # It is handled.
    """

    def __init__(self, failure: Failure) -> None:
        self._first = failure
        self._casualties: dict[int, Casualty] = {each.rank: each for each in failure.casualties}

    @property
    def mesh_name(self) -> str:
        """The name of the actor mesh that failed or, if a proc died, of its proc mesh."""
        return self._first.mesh_name

    @property
    def ranks(self) -> list[int]:
        """The ranks that failed, counted within that whole mesh. Empty if it was stopped."""
        return sorted(self._casualties)

    @property
    def exit_codes(self) -> dict[int, int]:
        """For each rank whose process has ended, its status, or minus the signal that killed it."""
        casualties = list(self._casualties.values())
        return {each.rank: each.exit_code for each in casualties if each.HasField("exit_code")}

    @property
    def cause(self) -> "MeshFailure | None":
        """The failure that these ranks did not handle, if that is why they ended."""
        return MeshFailure(self._first.cause) if self._first.HasField("cause") else None

    def report(self) -> str:
        """Describe what happened, where and why, starting with the root cause."""
        return with_cell_sources(failures.report(self._to_proto()))

    __str__ = report

    def _to_proto(self) -> Failure:
        failure = Failure()
        failure.CopyFrom(self._first)
        del failure.casualties[:]
        failure.casualties.extend(list(self._casualties.values()))
        return failure

    def __repr__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name!r}, ranks={self.ranks})"

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._to_proto().SerializeToString(),)


def _restore(encoded: bytes) -> MeshFailure:
    return MeshFailure(Failure.FromString(encoded))


class SupervisionError(RuntimeError):
    """A call will get no reply, because its actor or proc has ended.

    Attributes:
        failure: The `MeshFailure` that says why.
    """

    def __init__(self, failure: MeshFailure) -> None:
        super().__init__(failure)
        self.failure = failure


class StoppedError(SupervisionError):
    """A call will get no reply, because its mesh was stopped."""


class KnownFailures:
    """Gives the callers and the owner in one proc the same object for one failure. Lock-free."""

    def __init__(self) -> None:
        self._by_id: WeakTable[int, MeshFailure] = WeakTable()

    def get(self, failure: Failure) -> MeshFailure:
        """Return the object for `failure`, with any ranks that it did not have yet."""
        new = MeshFailure(failure)
        known = self._by_id.setdefault(failure.id, new) if failure.id else new
        for casualty in failure.casualties:
            known._casualties.setdefault(casualty.rank, casualty)  # noqa: SLF001 (this module's class)
        return known

    def error(self, failure: Failure) -> SupervisionError:
        """Return what a call that met `failure` raises."""
        kind = StoppedError if failure.HasField("stop_reason") else SupervisionError
        return kind(self.get(failure))


def with_cell_sources(report: str) -> str:
    """In a notebook, add the lines of cells to a proc's traceback: no proc can read a cell."""
    return _FRAME_WITHOUT_SOURCE.sub(_with_source, report) if "IPython" in sys.modules else report


def _with_source(frame: re.Match[str]) -> str:
    indent, file, number = frame.groups()
    source = linecache.getline(file, int(number)).strip()
    return f"{frame[0]}{indent}  {source}\n" if source else frame[0]
