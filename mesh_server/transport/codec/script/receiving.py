"""Installs the records that arrive with a message. Pickles name the public functions here.

A record is installed only if it is newer than the one that this process has for its name, and
never in its origin. So a value that this process has assigned stays until the origin's changes.
Installs hold the lock of imports, so no other thread sees a class before it is whole.
"""

import io
import pickle
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from mesh_server.transport.codec import unpickling
from mesh_server.transport.codec.pickling import Piece
from mesh_server.transport.codec.script import guests, owners, records
from mesh_server.transport.codec.script.owners import Definition, Owner, Received
from mesh_server.transport.codec.script.records import HEADER, VISITS, Key, Record


class _Installs:
    """What all of this process's installs share."""

    count = 0
    """How many records have been installed."""


before_update: ContextVar[Callable[[Callable[[], bool]], object] | None]
before_update = ContextVar("before_update", default=None)
"""Is called, and may wait, before values that the script has changed are installed. It is given a
function that tells whether any of them would replace one that this process has."""


def installed_count() -> int:
    """Return a number that rises whenever a record is installed."""
    return _Installs.count


def class_of_instance(owner_id: str, packed: bytes, *large: Piece) -> Any:
    """Return a class. If this process has it, nothing is changed or even looked at."""
    known = owners.find(owner_id)
    if type(known) is Definition and known.is_whole and (cls := known.target):
        return cls
    return updated_owner(owner_id, packed, *large)


def class_by_id(owner_id: str) -> Any:
    """Return a class that an earlier message has installed."""
    return owners.known(owner_id).target


def updated_owner(owner_id: str, packed: bytes, *large: Piece) -> Any:
    """Install what is new, and return a class or a namespace's dict."""
    arrived = _announced(records.unpack(packed, large))
    with unpickling.lock:
        return _Installer(arrived).run().target_of(owner_id)


def updated_global(key: Key, packed: bytes, *large: Piece) -> Any:
    """Install what is new, and return a global's value in the version that was sent."""
    arrived = _announced(records.unpack(packed, large))
    with unpickling.lock:
        installer = _Installer(arrived).run()
        return installer.part_of(installer.records[key], 0)


def load(payload: Sequence[Piece]) -> Any:
    """Load a whole message that was kept as a payload."""
    return unpickling.loads(payload[0], records.buffers_of(payload))


class _Installer:
    """Installs a list of records that holds all that they need."""

    def __init__(self, arrived: list[Record]) -> None:
        self.records = {record.key: record for record in arrived}
        self._targets: dict[str, Any] = {}
        self._loaded: dict[tuple[Key, int], list[Any]] = {}

    def run(self) -> "_Installer":
        """Install the records that are new here."""
        for record in records.load_order(list(self.records.values())):
            self._install(record)
        for owner_id in self._targets:
            if type(owner := owners.known(owner_id)) is Definition:
                owner.is_whole = True
        return self

    def target_of(self, owner_id: str) -> Any:
        """Return the class or the dict of an owner, which is made if this process lacks it."""
        if owner_id not in self._targets:
            owner = owners.find(owner_id)
            if owner is None or (target := owner.target) is None:
                make, *arguments = self._load(self.records[owner_id, HEADER])[0]
                target = (owners.find(owner_id) or make(owner_id, *arguments)).target
            self._targets[owner_id] = target
        return self._targets[owner_id]

    def part_of(self, record: Record, position: int) -> Any:
        """Return an object of a record's payload: the one that is in use here, or else a copy."""
        owner_id, name = record.key
        if (owner_id, HEADER) in self.records:
            self._install(record)
            owner = owners.known(owner_id)
            if (part := _part_in_use(owner, name, record.version, position)) is not None:
                return part
        return self._load(record)[position]

    def _install(self, record: Record) -> None:
        owner_id, name = record.key
        self.target_of(owner_id)
        owner = owners.known(owner_id)
        if not _is_new(owner, record):
            return
        parts = [] if name == HEADER else self._load(record)
        if _is_new(owner, record):  # A signal handler may have installed it meanwhile.
            if name == VISITS:
                guests.on_received(owner, parts[0])
            elif parts and not _is_assigned_here(owner, record):
                owner.bind(name, parts[0])
            owner.received[name] = Received(record, list(map(_reference, parts)))
            _Installs.count += 1

    def _load(self, record: Record) -> list[Any]:
        if (record.key, record.version) not in self._loaded:
            self._loaded[record.key, record.version] = _Unpickler(self, record).parts()
        return self._loaded[record.key, record.version]


class _Unpickler(pickle.Unpickler):
    def __init__(self, installer: _Installer, record: Record) -> None:
        super().__init__(io.BytesIO(record.payload[0]), buffers=records.buffers_of(record.payload))
        self._installer = installer
        self._lenders = record.lenders

    def parts(self) -> list[Any]:
        value, parts = self.load()
        return [value, *parts]

    def find_class(self, module: str, name: str) -> Any:
        unpickling.import_module(module)
        return super().find_class(module, name)

    def persistent_load(self, reference: str | tuple[int, int]) -> Any:
        """Resolve an owner's owner_id, or the number of a lender and a position in its payload."""
        if isinstance(reference, str):
            return self._installer.target_of(reference)
        return self._installer.part_of(self._lenders[reference[0]], reference[1])


def _announced(arrived: list[Record]) -> list[Record]:
    if hook := before_update.get():
        values = (each for each in arrived if each.key[1] not in (HEADER, VISITS))
        changed = [each for each in values if each.version > 1]
        if changed := [each for each in changed if _would_install(each)]:
            hook(lambda: any(_would_install(each, over_another=True) for each in changed))
    return arrived


def _would_install(record: Record, *, over_another: bool = False) -> bool:
    owner = owners.find(record.key[0])
    if owner is None:
        return not over_another
    return _is_new(owner, record) and (not over_another or record.key[1] in owner.received)


def _is_new(owner: Owner, record: Record) -> bool:
    held = owner.received.get(record.key[1])
    return not owner.is_own and (held is None or held.record.version < record.version)


def _is_assigned_here(owner: Owner, record: Record) -> bool:
    """Whether this process bound a global before the first version of it arrived."""
    is_global = type(owner) is not Definition
    return is_global and record.version == 1 and record.key[1] in owner.names


def _part_in_use(owner: Owner, name: str, version: int, position: int) -> object:
    if owner.is_own:
        sent, value = owner.sent(name), owner.names.get(name)
        is_same = sent and sent.record.version == version and sent.identity == id(value)
        return value if is_same and position == 0 else None
    record, parts = owner.received[name]
    return parts[position]() if record.version == version and parts else None


def _reference(part: object) -> Callable[[], object]:
    """Refer to an object, weakly if its type allows, so that dropping a global frees it."""
    return weakref.ref(part) if type(part).__weakrefoffset__ else lambda: part
