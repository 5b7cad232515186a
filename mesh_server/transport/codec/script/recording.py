"""Makes the records of the names that this process is the origin of, when their values change.

A value is pickled alone, into a hash, to see whether it has changed. Only then is it pickled for a
record. There, an object that an earlier record holds too is a reference to that record, so that
a global optimizer still updates the global model. Nothing here takes a lock.
"""

import collections
import enum
import hashlib
import logging
import marshal
import types
from collections.abc import Sequence
from typing import Any

from mesh_server.transport.codec import pickling
from mesh_server.transport.codec.pickling import Pickled
from mesh_server.transport.codec.script import classes, functions, owners, records, wrappers
from mesh_server.transport.codec.script.classes import MP_MAIN, SCRIPT_NAMES
from mesh_server.transport.codec.script.owners import ABSENT, Namespace, Owner, Sent
from mesh_server.transport.codec.script.records import HEADER, VISITS, Key, Record

_CONTAINERS = (list, dict, set, bytearray, collections.deque, object, types.CellType)
_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes, types.ModuleType})
_ATOMS = _CONSTANTS | {tuple}
_FOUND_BY_NAME = (type, types.ModuleType, enum.Enum, logging.Logger)
_OUR_FUNCTIONS = {functions.make, functions.fill, functions.make_cell, functions.fill_cell}


class CodePickler(pickling.Pickler):
    """Pickles the script's functions without their globals. A subclass says what stands in."""

    def reducer_override(self, obj: Any) -> Any:
        """Reduce the script's functions, and what libraries wrap around them."""
        kind = type(obj)
        if kind is types.FunctionType:
            if obj in _OUR_FUNCTIONS:  # cloudpickle is slow to find that they go by name.
                return NotImplemented
            if obj.__globals__.get("__name__") in SCRIPT_NAMES:
                namespace = owners.namespace_of(obj.__globals__)
                return functions.reduce(obj, self.globals_for(namespace, _needs_of(obj, namespace)))
            if obj.__module__ == MP_MAIN:  # A library's wrapper, which cloudpickle would only name.
                return wrappers.reduce(obj) or self._dynamic_function_reduce(obj)
        elif kind is types.CellType:
            return functions.reduce_cell(obj)
        return wrappers.reduce(obj) or super().reducer_override(obj)

    def globals_for(self, namespace: Owner, needs: tuple[Key, ...]) -> object:
        """Return what to pickle in place of the globals of a function that has these needs."""
        raise NotImplementedError


class Recorder:
    """Finds the present record of each key, for one message."""

    def __init__(self) -> None:
        self._found: dict[Key, Record] = {}
        self._digests: dict[Key, _Digest] = {}
        self._underway: dict[Key, dict[int, int]] = {}
        """For each record that is being made, the positions of its parts so far."""

    def record(self, key: Key) -> Record | None:
        """Return a key's record, or None if it is another process's and has never come here."""
        owner = owners.find(key[0])
        if owner is None or not owner.is_own:
            held = owner and owner.received.get(key[1])
            return held.record if held else None
        if key not in self._found:
            try:
                self._found[key] = self._refresh(owner, key)
            finally:
                self._underway.pop(key, None)
        return self._found[key]

    def global_key(self, function: Any) -> Key | None:
        """Return the key of the global that a function was defined as, if that still holds it."""
        name = getattr(function, "__qualname__", ".")
        is_named = classes.is_from_script(function) and name.isidentifier()
        if not (is_named and (home := owners.home_of(function))):
            return None
        held = home.received.get(name)
        is_as_sent = home.is_own or (held and held.parts[0]() is function)
        return (home.id, name) if is_as_sent else None

    def lender_of(self, part: object) -> tuple[Record, int] | None:
        """Return another record that holds this very object, and its position there."""
        if is_function(part):
            key = self.global_key(part)
            record = key and not self._leads_back(key) and self.record(key)
            return (record, 0) if record else None
        key = owners.holders.get(id(part))
        owner = key and owners.find(key[0])
        if not (key and owner) or key in self._underway:
            return None
        try:
            if id(part) not in self._digest(owner, key).objects():
                return None
            self.record(key)
        except Exception:  # That name has been given a value which cannot be sent, and need not be.
            return None
        sent = owner.sent(key[1])
        return (sent.record, sent.parts[id(part)]) if sent and id(part) in sent.parts else None

    def _leads_back(self, key: Key) -> bool:
        """Whether a value holds a part of one whose record is being made, so cannot lend yet."""
        owner = owners.known(key[0])
        if key in self._underway or not owner.is_own or key in self._found:
            return key in self._underway
        inside = self._digest(owner, key).objects().keys()
        return any(not inside.isdisjoint(parts.keys()) for parts in self._underway.values())

    def _digest(self, owner: Owner, key: Key) -> "_Digest":
        if key not in self._digests:
            self._digests[key] = _Digest(owner, key[1])
        return self._digests[key]

    def _refresh(self, owner: Owner, key: Key) -> Record:
        while True:
            last = owner.sent(key[1])
            if last and _is_surely_unchanged(owner, key[1], last):
                return last.record
            digest = self._digest(owner, key)
            if last and digest.matches(last):
                return last.record
            if last and last is not digest.previous:  # Another thread may have seen a later value.
                del self._digests[key]
                continue
            payload = _Payload(self, digest)
            self._underway[key] = payload.positions
            sent = payload.sent(key, last.record.version + 1 if last else 1)
            if owner.publish(sent):
                return sent.record


def is_function(obj: object) -> bool:
    """Whether a `def` statement, with its decorators, commonly gives this kind of object."""
    return type(obj) is types.FunctionType or type(obj) is wrappers.CACHED


def is_unchanged(owner: Owner, name: str, sent: Sent) -> bool:
    """Whether a name's value is still the one in this record."""
    return _Digest(owner, name).matches(sent)


class _Globals:
    """Stands for the globals of a function within a record."""

    def __init__(self, owner_id: str) -> None:
        self.id = owner_id


class _Digest(CodePickler):
    """A hash of all that a name's value holds now, but for the script's classes and globals."""

    def __init__(self, owner: Owner, name: str) -> None:
        output = Pickled()
        super().__init__(output)
        self.previous = owner.sent(name)
        self.value = owner.value_of(name)
        self.identity = 0 if name in (HEADER, classes.EXTRAS) else id(self.value)
        self.needs: dict[Key, None] = {(owner.id, HEADER): None}
        self.has_instances = False
        self._objects: dict[int, object] | None = None
        self.dump(self.value)
        self.needs |= dict.fromkeys(owner.contents() if name == HEADER else ())
        hashed = hashlib.sha256(repr(self.needs).encode())
        for piece in output.pieces:
            hashed.update(piece)
        self.buffers = output.buffers
        self.digest = hashed.digest()

    def matches(self, sent: Sent) -> bool:
        return (
            (self.identity, self.digest) == (sent.identity, sent.digest)
            and _are_equal(sent.buffers, self.buffers)
            and all(owners.find(key[0]) for key in sent.record.needs)  # A lender's too.
        )

    def objects(self) -> dict[int, object]:
        """Return the objects that were pickled, by their ids."""
        if self._objects is None:
            self._objects = self.memo.copy()
        return self._objects

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.CodeType:  # Later formats depend on reference counts.
            return bytes, (marshal.dumps(obj, 2),)
        if issubclass(kind, type) and classes.is_from_script(obj):
            key = owners.definition_of(obj).id, HEADER
            self.needs[key] = None
            return str, (key[0],)
        self.has_instances |= classes.is_from_script(kind) and not issubclass(kind, enum.Enum)
        return super().reducer_override(obj)

    def globals_for(self, namespace: Owner, needs: tuple[Key, ...]) -> object:
        self.needs |= dict.fromkeys(needs)
        return None


class _Payload(CodePickler):
    """Pickles the value that a digest was taken of, for a new record."""

    def __init__(self, recorder: Recorder, digest: _Digest) -> None:
        self._output = Pickled()
        super().__init__(self._output)
        self._recorder = recorder
        self._digest = digest
        self._may_borrow = bool(digest.identity)
        self._lenders: list[Record] = []
        self._borrowed: dict[int, tuple[int, int]] = {}
        self._parts: list[object] = []
        self.positions: dict[int, int] = {}

    def sent(self, key: Key, version: int) -> Sent:
        digest = self._digest
        self.dump((digest.value, self._parts))  # The list is complete by the time that it is saved.
        needs = digest.needs | {need: None for each in self._lenders for need in each.needs}
        has_instances = digest.has_instances or any(each.has_instances for each in self._lenders)
        payload = records.payload_of(self._output)
        record = Record(key, version, payload, tuple(needs), tuple(self._lenders), has_instances)
        whole = {digest.identity: 0} if self._may_borrow and _is_mutable(digest.value) else {}
        is_alike = _are_equal(payload[1:], digest.buffers)
        buffers = payload[1:] if is_alike else tuple(map(bytes, digest.buffers))
        constant = digest.value if type(digest.value) in _CONSTANTS else ABSENT
        parts = self.positions | whole
        return Sent(record, digest.identity, digest.digest, buffers, parts, constant)

    def globals_for(self, namespace: Owner, needs: tuple[Key, ...]) -> object:
        return _Globals(namespace.id)

    def persistent_id(self, obj: Any) -> str | tuple[int, int] | None:
        kind = type(obj)
        if kind in _ATOMS:
            return None
        if kind is _Globals:
            return str(obj.id)
        if issubclass(kind, type):
            return owners.definition_of(obj).id if classes.is_from_script(obj) else None
        address = id(obj)
        if address in self._borrowed or address in self.positions or not self._may_borrow:
            return self._borrowed.get(address)
        # What only this pickler has met is a temporary of some `__reduce__`.
        if address not in self._digest.objects() or not (is_function(obj) or _is_mutable(obj)):
            return None
        if found := self._recorder.lender_of(obj):
            if not any(each is found[0] for each in self._lenders):
                self._lenders.append(found[0])
            number = next(at for at, each in enumerate(self._lenders) if each is found[0])
            self._borrowed[address] = number, found[1]
        elif not is_function(obj):
            self._parts.append(obj)
            self.positions[address] = len(self._parts)
        return self._borrowed.get(address)


def _is_surely_unchanged(owner: Owner, name: str, sent: Sent) -> bool:
    """Whether a record is current, where that can be told without pickling."""
    if name == HEADER:
        lacks_visits = owners.own_visits() and (owner.id, VISITS) not in sent.record.needs
        return type(owner) is Namespace and not lacks_visits
    return sent.constant is not ABSENT and owner.names.get(name, ABSENT) is sent.constant


def _are_equal(kept: Sequence[bytes], views: Sequence[memoryview]) -> bool:
    # A view's `==` goes element by element.
    is_alike = list(map(len, kept)) == list(map(len, views))
    return is_alike and all(map(bytes.startswith, kept, views))


def _is_mutable(obj: object) -> bool:
    """Whether it matters that two values share this object, and do not each have a copy."""
    kind = type(obj)
    if kind in _CONTAINERS or (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
        return True
    if issubclass(kind, _FOUND_BY_NAME) or is_function(obj):
        return False
    has_state = bool(kind.__dictoffset__) and kind.__module__ not in ("typing", "dataclasses")
    return has_state or classes.is_from_script(kind)


def _needs_of(function: types.FunctionType, namespace: Owner) -> tuple[Key, ...]:
    names = functions.names_in(function.__code__)
    used = [
        name
        for name in names.used
        if name in namespace.names
        or name in names.assigned
        or name in namespace.received
        or namespace.sent(name)
    ]
    return tuple((namespace.id, name) for name in (HEADER, *used))
