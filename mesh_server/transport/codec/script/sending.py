"""The pickler of messages. It sends each class or function of the script with its records."""

import pickle
import types
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from mesh_server.transport.codec import pickling
from mesh_server.transport.codec.pickling import PROTOCOL, Pickled, Piece
from mesh_server.transport.codec.script import (
    classes,
    owners,
    receiving,
    recording,
    records,
    wrappers,
)
from mesh_server.transport.codec.script.owners import ABSENT, Definition, Owner, Sent
from mesh_server.transport.codec.script.recording import CodePickler, Recorder
from mesh_server.transport.codec.script.records import HEADER, VISITS, Key, Record

_OUR_FUNCTIONS = {
    receiving.class_by_id,
    receiving.class_of_instance,
    receiving.updated_global,
    receiving.updated_owner,
}
_CODE_KINDS = (type, types.CellType, *wrappers.KINDS)
_CODE = (type, types.ModuleType, classmethod, staticmethod, property)


class Receivers(Protocol):
    """The processes that a message goes to."""

    def has_class(self, class_id: str) -> bool:
        """Whether each of them is known to have installed a class."""


class Pickler(CodePickler):
    """Pickles one message into `output`.

    A function or a class brings the receiver up to date with the globals that it uses. An instance
    only installs its class where that is missing, unless `updates` is set, as it is for a spawn.

    Any receiver can read the message, but for one case. A class whose records are costly to check
    or to send is only named, if `receivers` are known to have it.
    """

    _recorder: Recorder | None = None

    def __init__(
        self, output: Pickled, *, updates: bool = False, receivers: Receivers | None = None
    ) -> None:
        super().__init__(output)
        self.output = output
        self.costly_classes: list[str] = []
        """The ids of such classes in the message, whether it holds or only names them."""
        self._receivers = receivers
        self._updates = updates
        self._instantiated: set[int] = set()
        self._stand_ins: dict[object, _Call] = {}

    def reducer_override(self, obj: Any) -> Any:
        """Reduce the script's classes and named functions to references, with their records."""
        kind = type(obj)
        if not issubclass(kind, _CODE_KINDS):
            if classes.is_from_script(kind):
                self._instantiated.add(id(kind))
            return pickling.Pickler.reducer_override(self, obj)
        if kind is types.FunctionType and obj in _OUR_FUNCTIONS:
            return NotImplemented  # cloudpickle is slow to find that they go by name.
        if issubclass(kind, type):
            if classes.is_from_script(obj):
                return self._reduce_class(owners.definition_of(obj))
        elif recording.is_function(obj) and classes.is_from_script(obj):
            if key := self._recorded().global_key(obj):
                return receiving.updated_global, self._arguments(key, [key])
            if "." in obj.__qualname__ and (home := owners.home_of(obj)):
                outermost, *path = obj.__qualname__.split(".")
                if isinstance(home.names[outermost], type):
                    return _attribute, (home.names[outermost], *path)
        return super().reducer_override(obj)

    def globals_for(self, namespace: Owner, needs: tuple[Key, ...]) -> object:
        """Return a stand-in that installs what a function needs, and then is its globals."""
        if needs not in self._stand_ins:
            arguments = self._arguments(namespace.id, needs)
            self._stand_ins[needs] = _Call(receiving.updated_owner, arguments)
        return self._stand_ins[needs]

    def _reduce_class(self, definition: Definition) -> tuple[Any, ...]:
        roots = [(definition.id, HEADER)]
        if self._updates or id(definition.target) not in self._instantiated:
            return receiving.updated_owner, self._arguments(definition.id, roots)
        if self._receivers and self._receivers.has_class(definition.id):
            self.costly_classes.append(definition.id)
            return receiving.class_by_id, (definition.id,)
        snapshot = definition.snapshot
        if not (snapshot and snapshot.is_current()):
            snapshot = definition.snapshot = _Snapshot(roots, self._recorded())
        if snapshot.is_costly and _is_kept_by_receivers(definition):
            self.costly_classes.append(definition.id)
        large = map(self._shared, snapshot.large)
        return receiving.class_of_instance, (definition.id, snapshot.packed, *large)

    def _recorded(self) -> Recorder:
        self._recorder = self._recorder or Recorder()
        return self._recorder

    def _arguments(self, wanted: object, roots: Iterable[Key]) -> tuple[Any, ...]:
        packed, large = records.pack(records.closure(roots, self._recorded().record))
        return wanted, packed, *map(self._shared, large)

    def _shared(self, piece: Piece) -> "_Call":
        """Return a stand-in for a large piece, so that it is sent once and out of band."""
        stand_in = _Call(memoryview, (pickle.PickleBuffer(piece),))
        return self._stand_ins.setdefault(id(piece), stand_in)


def dumps(value: object) -> bytes:
    """Pickle a value as a message would be, into bytes that `pickle.loads` can read."""
    output = Pickled()
    Pickler(output).dump(value)
    payload = records.payload_of(output)
    return pickle.dumps(_Call(receiving.load, (payload,)), PROTOCOL) if payload[1:] else payload[0]


class _Call:
    """Is unpickled as `function(*arguments)`."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Snapshot:
    """The packed records of a class, which its instances take along while they are current.

    To be quick, it takes code, scalars and special attributes to change only by being rebound.
    """

    def __init__(self, roots: list[Key], recorder: Recorder) -> None:
        self._installed = receiving.installed_count()
        found = records.closure(roots, recorder.record)
        self.packed, self.large = records.pack(found)
        self._sizes: list[tuple[Owner, int]] = []
        self._fixed: dict[Owner, list[tuple[str, int, object]]] = {}
        self._mutable: list[tuple[Owner, str, Sent]] = []
        for record in found:
            self._watch(record)
        self.is_costly = bool(self.large or self._mutable)

    def is_current(self) -> bool:
        if self._installed != receiving.installed_count():
            return False
        for owner, size in self._sizes:
            if owner.target is None or len(names := owner.names) != size:
                return False
            if not _are_bound(names, self._fixed.get(owner, ())):
                return False
        return all(recording.is_unchanged(*each) for each in self._mutable)

    def _watch(self, record: Record) -> None:
        owner, name = owners.known(record.key[0]), record.key[1]
        if not (sent := owner.sent(name)) or name in (classes.EXTRAS, VISITS):
            return
        if name == HEADER:
            self._sizes.append((owner, len(owner.names)))
            return
        value = owner.names.get(name, ABSENT)
        if sent.record is not record:
            self._installed = -1  # Another thread has seen a later value.
        elif value is sent.constant or classes.is_dunder(name) or _is_plain_code(value):
            # A constant is kept, or the next one might be given its id.
            self._fixed.setdefault(owner, []).append((name, sent.identity, sent.constant))
        else:
            self._mutable.append((owner, name, sent))


def _is_kept_by_receivers(definition: Definition) -> bool:
    is_of_guest = owners.own_visits() if definition.is_own else VISITS in definition.received
    return not is_of_guest and owners.home_of(definition.target) is not None


def _are_bound(names: Mapping[str, Any], fixed: Iterable[tuple[str, int, object]]) -> bool:
    for name, identity, _ in fixed:  # noqa: SIM110 (a generator takes twice as long)
        if id(names.get(name, ABSENT)) != identity:
            return False
    return True


def _is_plain_code(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return value.__code__.co_freevars in ((), ("__class__",))
    return issubclass(type(value), _CODE) or type(value).__name__ == "_tuplegetter"


def _attribute(value: object, *path: str) -> object:
    for name in path:
        value = getattr(value, name)
    return value
