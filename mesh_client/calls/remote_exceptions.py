"""Remote exceptions: how what an actor raised reaches its caller."""

import os
import traceback
from collections.abc import Sequence
from typing import NamedTuple, Self

from mesh_api.v1.common_pb2 import Casualty
from mesh_client.errors import ActorError, UnpicklableError, with_cell_sources
from mesh_server.model import failures
from mesh_server.model.limits import MAX_DETAIL, MIB
from mesh_server.transport.codec import script, unpickling

_OUR_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OTHERS_SHOWN = 3


class RemoteException(NamedTuple):
    """An exception as strings and bytes, so that it arrives even if it cannot be pickled."""

    headline: str
    traceback: str
    pickled: bytes
    place: str

    @classmethod
    def of(cls, error: BaseException, place: str = "") -> Self:
        """Describe an exception that user code has just raised."""
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
            frames = frames.tb_next
        try:
            text = "".join(traceback.format_exception(type(error), error, frames))
        except Exception:  # Its class answers `traceback`'s questions with errors of its own.
            text = "".join([*traceback.format_tb(frames), headline_of(error)])
        try:
            pickled = script.dumps(error)
        except Exception:
            pickled = b""
        return cls(headline_of(error), failures.printable(text), pickled, place)

    def rebuild(self) -> BaseException:
        """Return the exception, or a stand-in if it cannot be rebuilt in this process."""
        try:
            error = unpickling.loads(self.pickled)
        except Exception:
            error = None
        return error if isinstance(error, BaseException) else UnpicklableError(self.headline)

    def as_casualty(self, when: str) -> Casualty:
        """Return the cause to report, with `when` such as "in its constructor"."""
        return Casualty(
            summary=f"failed {when}: {self.headline}", detail=self.traceback[-MAX_DETAIL:]
        )

    def as_bootstrap_casualty(self) -> Casualty:
        """Return the cause of a failed bootstrap, from which `initialized` rebuilds the error."""
        casualty = self.as_casualty("in its bootstrap")
        casualty.error = self.pickled if 0 < len(self.pickled) < MIB else b"?"
        return casualty


def headline_of(error: BaseException) -> str:
    """Return the type of `error` and the start of its message."""
    try:
        lines = traceback.format_exception_only(error)
    except Exception:
        lines = [f"{type(error).__name__}: {BaseException.__str__(error)}"]
    first = next((line for line in lines if not line.startswith(" ")), type(error).__name__)
    return failures.printable(first.partition("\n")[0][:300])


def actor_error(what: str, raised: Sequence[tuple[int, RemoteException]]) -> ActorError:
    """Return one error for what ranks raised, earliest first, with identical tracebacks folded."""
    groups: dict[str, list[tuple[int, RemoteException]]] = {}
    for rank, each in raised:
        groups.setdefault(each.traceback, []).append((rank, each))
    first, *others = (sorted(group) for group in groups.values())
    detail = with_cell_sources(first[0][1].traceback).rstrip()
    lines = [f"{what} raised on {_where(first)}:", detail]
    lines += [
        f"Also on {_where(group)}: {group[0][1].headline}" for group in others[:_OTHERS_SHOWN]
    ]
    if rest := [rank for group in others[_OTHERS_SHOWN:] for rank, _ in group]:
        lines.append(f"Other errors on {failures.name_ranks(rest)}")
    return ActorError(first[0][1].rebuild(), "\n".join(lines), tuple(rank for rank, _ in first))


def _where(group: Sequence[tuple[int, RemoteException]]) -> str:
    places = failures.name_places([each.place for _, each in group])
    return failures.name_ranks(rank for rank, _ in group) + places
