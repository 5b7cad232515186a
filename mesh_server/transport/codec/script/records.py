"""Records: the pickled versions of the script's globals and class attributes. No state is here."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mesh_server.transport.bulk.memory import private_copy
from mesh_server.transport.codec.pickling import PROTOCOL, Pickled, Piece

Key = tuple[str, str]
"""The id of a namespace or a class, and a name in it."""

HEADER = ""
"""The name of the record from which a receiver makes the namespace or class itself, empty."""

VISITS = "<visits>"
"""The name of the record that says in which jobs the origin is a guest. Only a guest sends it."""

Visit = tuple[str, int]
"""A guest's time in a job: the id of the job, and that of the guest's mesh there."""

_LARGE = 64 << 10
_ALIGNMENT = 64


class Record(NamedTuple):
    """One version of one name's value."""

    key: Key
    version: int
    payload: tuple[Piece, ...] = ()
    """A pickle and its buffers. It holds a list: the value, and then its mutable parts."""
    needs: tuple[Key, ...] = ()
    """The classes that the value refers to, and the globals that its functions use."""
    lenders: tuple["Record", ...] = ()
    """The records that hold objects which this value shares. The payload only refers to those."""
    has_instances: bool = False
    """Whether loading it may run methods of the script's classes."""


def closure(roots: Iterable[Key], find: Callable[[Key], Record | None]) -> list[Record]:
    """Return the records of `roots` and all that they need, each after its needs if it can be."""
    found: list[Record] = []
    seen: set[Key] = set()
    stack: list[tuple[Record | None, Iterator[Key]]] = [(None, iter(roots))]
    while stack:
        record, needs = stack[-1]
        if key := next((each for each in needs if each not in seen), None):
            seen.add(key)
            if needed := find(key):
                stack.append((needed, iter(needed.needs)))
        else:
            stack.pop()
            found += [record] if record else []
    return found


def load_order(records: Sequence[Record]) -> list[Record]:
    """Put code and plain data first, so that an instance is rebuilt by a class that is whole."""
    return sorted(records, key=lambda record: record.has_instances)


def payload_of(pickled: Pickled) -> tuple[bytes, ...]:
    """Copy a pickle and its buffers, so that later changes to the value do not reach them."""
    return b"".join(pickled.pieces), *map(bytes, pickled.buffers)


def buffers_of(payload: Sequence[Piece]) -> Iterator[bytearray | memoryview]:
    """Yield writable copies of a payload's buffers, for the value that is loaded to keep."""
    for piece in payload[1:]:
        large = len(piece) >= _LARGE
        yield private_copy(memoryview(piece), _ALIGNMENT) if large else bytearray(piece)


def pack(records: Iterable[Record]) -> tuple[bytes, list[Piece]]:
    """Return a pickle of the records, and the large pieces of their payloads, uncopied."""
    large: list[Piece] = []
    rows: dict[int, tuple[Any, ...]] = {}

    def place(piece: Piece) -> bytes | int:
        if len(piece) < _LARGE:
            return bytes(piece)
        large.append(piece)
        return len(large) - 1

    def row(record: Record) -> tuple[Any, ...]:
        if id(record) not in rows:
            key, version, payload, needs, lenders, has_instances = record
            places, lent = tuple(map(place, payload)), tuple(map(row, lenders))
            rows[id(record)] = key, version, places, needs, lent, has_instances
        return rows[id(record)]

    return pickle.dumps(list(map(row, records)), PROTOCOL), large


def unpack(packed: bytes, large: Sequence[Piece]) -> list[Record]:
    """Undo `pack`."""
    made: dict[int, Record] = {}

    def record(row: tuple[Any, ...]) -> Record:
        if id(row) not in made:
            key, version, places, needs, lent, has_instances = row
            payload = tuple(large[each] if type(each) is int else each for each in places)
            lenders = tuple(map(record, lent))
            made[id(row)] = Record(key, version, payload, needs, lenders, has_instances)
        return made[id(row)]

    return list(map(record, pickle.loads(packed)))
