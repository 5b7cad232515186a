"""Owners: the namespaces and classes that hold the script's names, as this process knows them.

The process in which an owner was made is its *origin*. Only the origin makes records of its names.
Any other process passes on the records that it received, whatever it has assigned since.
"""

import builtins
import collections
import enum
import os
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from mesh_server.transport.codec.script import classes
from mesh_server.transport.codec.script.classes import MAIN, MP_MAIN
from mesh_server.transport.codec.script.records import HEADER, VISITS, Key, Record, Visit

KEPT_LOCAL_CLASSES = 1024
"""How many received classes that have no global name are kept after their last use."""


class _Absent(enum.Enum):
    ABSENT = enum.auto()


ABSENT = _Absent.ABSENT
"""The value of a name that is not bound."""


class Sent(NamedTuple):
    """A record in its origin, with what tells whether the value has changed since."""

    record: Record
    identity: int
    digest: bytes
    buffers: tuple[bytes, ...]
    """The large buffers, which the digest leaves out: comparing is quicker than hashing."""
    parts: Mapping[int, int]
    """The position in the payload's list of each object that other values may share, by its id."""
    constant: object
    """The value itself if it cannot change in place, and otherwise `ABSENT`."""


class Received(NamedTuple):
    """A record that has been installed, and references to the objects in its payload's list."""

    record: Record
    parts: Sequence[Callable[[], object]] = ()


by_id: dict[str, "Owner"] = {}
holders: dict[int, Key] = {}
"""For the id of an object in a value that was sent, that value's key. It may be out of date."""

_by_target: dict[int, "Owner"] = {}
_released: weakref.WeakValueDictionary[str | int, "Owner"] = weakref.WeakValueDictionary()
"""Stands in for both `by_id` and `_by_target`, for the owners that `release` has taken out."""
_ANCHOR = "__mesh_owners__"
_recent: collections.deque[tuple["Definition", type]] = collections.deque()
_unclaimed: list[types.ModuleType] = []

SCRIPT_VARIABLE = "MESH_SCRIPT"
"""Tells a new proc which script it descends from."""


class _Script:
    """The script that this process is, or descends from. A job has several if it has guests."""

    id = os.urandom(8).hex()
    is_inherited = False
    """Whether `__main__` is kept for that script's namespace."""
    visits: tuple[Visit, ...] = ()
    """Where this process is a guest now."""


def own_visits() -> tuple[Visit, ...]:
    """Return the value of `VISITS` for the owners that this process is the origin of."""
    return _Script.visits


def set_own_visits(visits: tuple[Visit, ...]) -> None:
    """Change that value, for all later messages."""
    _Script.visits = visits
    for owner in by_id.copy().values():
        if type(owner) is Definition:
            owner.snapshot = None


def script_id() -> str:
    """Return the value of `SCRIPT_VARIABLE` for the procs that this process spawns."""
    return _Script.id


class Owner(ABC):
    """A namespace or a class. Without an `owner_id`, this process is its origin."""

    def __init__(self, owner_id: str | None) -> None:
        self.is_own = owner_id is None
        self.id = owner_id or os.urandom(8).hex()
        self.received: dict[str, Received] = {}
        self.visits: set[Visit] | None = None
        """If it came from a guest, the visits for which this process still keeps it."""
        self._sent: dict[str, dict[int, Sent]] = {}

    @property
    @abstractmethod
    def target(self) -> Any:
        """The dict of globals, or the class."""

    @property
    @abstractmethod
    def names(self) -> Mapping[str, Any]:
        """A live view of its names."""

    @abstractmethod
    def header(self) -> tuple[Any, ...]:
        """Return a function and its arguments, which make a copy that is given this id first."""

    @abstractmethod
    def bind(self, name: str, value: object) -> None:
        """Give a name a value, which may be `ABSENT`."""

    def value_of(self, name: str) -> object:
        """Return what the record of `name` would hold now."""
        if name == VISITS:
            return _Script.visits
        return self.header() if name == HEADER else self.names.get(name, ABSENT)

    def contents(self) -> list[Key]:
        """Return the keys that must go wherever its header does."""
        return [(self.id, VISITS)] if _Script.visits else []

    def sent(self, name: str) -> Sent | None:
        """Return the latest record that this process has made of a name."""
        versions = self._sent.get(name, {}).copy()
        return versions[max(versions)] if versions else None

    def publish(self, sent: Sent) -> bool:
        """Keep a new record, unless another thread or a signal handler has made that version."""
        key, version = sent.record.key, sent.record.version
        versions = self._sent.setdefault(key[1], {})
        if versions.setdefault(version, sent) is not sent:
            return False
        latest = max(versions.copy())
        for older in versions.copy().keys() - {latest}:
            _drop_holders(versions.pop(older, None))
        holders.update(dict.fromkeys(sent.parts, key))
        return version == latest


class Namespace(Owner):
    """The globals of a script or a notebook."""

    def __init__(self, names: dict[str, Any], owner_id: str | None = None) -> None:
        super().__init__(owner_id)
        self._names = names

    @property
    def target(self) -> dict[str, Any]:
        return self._names

    @property
    def names(self) -> dict[str, Any]:
        return self._names

    def header(self) -> tuple[Any, ...]:
        about = map(self._names.get, ("__file__", "__package__", "__doc__"))
        return make_namespace, *about, _Script.id

    def bind(self, name: str, value: object) -> None:
        if value is ABSENT:
            self._names.pop(name, None)
        else:
            self._names[name] = value


class Definition(Owner):
    """A class of the script. It is forgotten when the class is collected."""

    def __init__(self, cls: type, owner_id: str | None = None) -> None:
        super().__init__(owner_id)
        self.is_whole = self.is_own
        """Whether its attributes, and all that they need, have been installed."""
        self.kept: type | None = None
        """The class, if it must outlive its last use."""
        self.snapshot: Any = None
        """What was last sent with one of its instances."""
        address = id(cls)
        self._class = weakref.ref(cls, lambda _: self._forget(address))

    @property
    def target(self) -> Any:
        return self._class()

    @property
    def names(self) -> Mapping[str, Any]:
        attributes: Mapping[str, Any] = vars(self.target)
        return attributes

    def header(self) -> tuple[Any, ...]:
        return make_definition, home_of(self.target) is not None, *classes.skeleton_of(self.target)

    def bind(self, name: str, value: object) -> None:
        if value is ABSENT:
            classes.delete_attribute(self.target, name)
        else:
            classes.set_attribute(self.target, name, value)

    def value_of(self, name: str) -> object:
        return classes.extras_of(self.target) if name == classes.EXTRAS else super().value_of(name)

    def contents(self) -> list[Key]:
        """Return its attributes, and the global through which plain pickle would find it."""
        names = dict.fromkeys([*classes.attribute_names(self.target), *self._sent.copy()])
        home = home_of(self.target)
        outermost = [(home.id, self.target.__qualname__.partition(".")[0])] if home else []
        attributes = [(self.id, name) for name in names if name not in (HEADER, VISITS)]
        return super().contents() + attributes + outermost

    def _forget(self, address: int) -> None:
        if by_id.get(self.id) is self:
            del by_id[self.id]
        if _by_target.get(address) is self:
            del _by_target[address]
        for key in self.id, address:
            if _released.get(key) is self:
                del _released[key]
        for name in self._sent:
            _drop_holders(self.sent(name))


class _Anchor(list[Owner]):
    """Released owners. Each one's namespace or class holds this, so they are collected together."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # Another library may pickle a class with all its attributes.


def find(owner_id: str) -> Owner | None:
    """Return the owner that has this id, if this process knows it."""
    return by_id.get(owner_id) or _released.get(owner_id)


def known(owner_id: str) -> Owner:
    """Return an owner that this process must know."""
    return by_id.get(owner_id) or _released[owner_id]


def release(group: Sequence[Owner]) -> None:
    """Keep received owners only while something refers to a function or class of one of them."""
    anchor = _Anchor(group)
    for owner in group:
        if (target := owner.target) is not None:
            owner.bind(_ANCHOR, anchor)
            _released[owner.id] = _released[id(target)] = owner
            del by_id[owner.id], _by_target[id(target)]
    others = [each for each in _recent if each[0].id in by_id]
    _recent.clear()
    _recent.extend(others)


def any_released() -> bool:
    """Whether an owner has been released, and not yet collected."""
    return bool(_released)


def keep(owner: Owner) -> None:
    """Undo `release`, if the owner was released."""
    by_id[owner.id] = _by_target[id(owner.target)] = owner
    _released.pop(owner.id, None)
    _released.pop(id(owner.target), None)


def namespace_of(names: dict[str, Any]) -> Owner:
    """Return the owner of a function's globals."""
    return _owner_of(names) or _register(Namespace(names))


def definition_of(cls: type) -> Definition:
    """Return the owner of a class's attributes."""
    found = _owner_of(cls) or _register(Definition(cls))
    assert isinstance(found, Definition)
    return found


def home_of(value: Any) -> Owner | None:
    """Return the namespace in which the qualified name of a class or function leads to it."""
    first, *rest = getattr(value, "__qualname__", "").split(".")
    if "<locals>" in rest:
        return None
    everyone: list[Owner | None] = [*by_id.copy().values()]
    everyone += (each() for each in _released.valuerefs())
    for names in (_main_globals(), *(each.names for each in everyone if type(each) is Namespace)):
        found = names.get(first)
        for part in rest:
            found = getattr(found, part, None)
        if found is value:
            return namespace_of(names)
    return None


def open_main() -> None:
    """Make `__main__` an empty module, which the first namespace to arrive will be.

    In a proc, that is the first of its own script's, so that a guest's cannot take the place.
    """
    if inherited := os.environ.pop(SCRIPT_VARIABLE, ""):
        _Script.id, _Script.is_inherited = inherited, True
    main = types.ModuleType(MAIN)
    main.__spec__ = ModuleSpec(MAIN, None)
    # A child of `multiprocessing` gives that name to any program that is later run as `__main__`.
    alias = types.ModuleType(MP_MAIN)
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules[MAIN], name)
    sys.modules.update({MAIN: main, alias.__name__: alias})
    _unclaimed[:] = [main]


def make_namespace(
    owner_id: str, file: str | None, package: str | None, doc: str | None, script: str = ""
) -> Owner:
    """Make this process's copy of a namespace."""
    is_free = _unclaimed and id(vars(_unclaimed[0])) not in _by_target
    is_foreign = _Script.is_inherited and script not in ("", _Script.id)
    names = vars(_unclaimed.pop() if is_free and not is_foreign else types.ModuleType(MAIN))
    # By this spec, `multiprocessing` knows that its children must not run the file.
    spec = ModuleSpec(f"{package}.{MAIN}" if package else MAIN, None)
    names.update(__spec__=spec, __package__=package, __doc__=doc, __builtins__=builtins)
    names.update({"__file__": file} if file else {})
    return _register(Namespace(names, owner_id))


def make_definition(owner_id: str, is_named: bool, *skeleton: Any) -> Owner:
    """Make this process's copy of a class, without its attributes."""
    cls = classes.make_empty(*skeleton)
    definition = Definition(cls, owner_id)
    if is_named:
        definition.kept = cls
    else:
        _recent.append((definition, cls))
    if len(_recent) > KEPT_LOCAL_CLASSES:
        oldest, _ = _recent.popleft()  # Its methods would keep it alive.
        oldest.received = {name: Received(each.record) for name, each in oldest.received.items()}
    return _register(definition)


def _main_globals() -> dict[str, Any]:
    """Return the script's globals. In a child of `multiprocessing`, `__main__` only has a copy."""
    names = vars(sys.modules[MAIN])
    for value in names.copy().values() if names.get("__name__") == MP_MAIN else ():
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == MP_MAIN:
            return value.__globals__
    return names


def _owner_of(target: object) -> Owner | None:
    return _by_target.get(id(target)) or _released.get(id(target))


def _register(owner: Owner) -> Owner:
    by_id[owner.id] = owner
    winner = _by_target.setdefault(id(owner.target), owner)
    if winner is not owner:
        del by_id[owner.id]
    return winner


def _drop_holders(sent: Sent | None) -> None:
    if sent is None:
        return
    for address in sent.parts:
        if holders.get(address) == sent.record.key:
            holders.pop(address, None)
