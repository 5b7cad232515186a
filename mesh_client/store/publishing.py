"""A rank's side of a publish: it copies its state into a slab of its host's keeper."""

from collections.abc import Mapping
from typing import Any

import torch

from mesh_client.calls.future import Future
from mesh_client.store import slabs, states
from mesh_client.store.manifests import Chunk, Entry, Manifest, pack_values
from mesh_client.store.session import Session, answer, unreachable
from mesh_client.store.slabs import Slab, mapped_slabs
from mesh_client.store.streams import Copies
from mesh_server.transport import waiting

_MAX_UNOPENED_SLABS = 3


class OutgoingPart:
    """A state, laid out as a part. Its plain values are copied now, and its tensors by `write`."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.manifest = Manifest()
        self._tensors: dict[int, torch.Tensor] = {}
        self._starts: dict[object, int] = {}
        values = {}
        for name, (path, _, value) in states.leaves_of(state).items():
            if states.is_tensor(value):
                dtype, full_shape, pieces, is_replica = states.shards_of(name, value)
                chunks = () if is_replica else tuple(self._add(*piece) for piece in pieces)
                self.manifest.entries[name] = Entry(path, dtype, full_shape, chunks)
            else:
                self.manifest.entries[name], values[name] = Entry(path), value
        self._values = pack_values(values)
        self._copies = Copies(self._tensors.values())
        self.size = self.manifest.values_start + len(self._values)

    def _add(self, offset: states.Ints, tensor: torch.Tensor) -> Chunk:
        """Tied weights are stored once."""
        shape, is_plain = tuple(tensor.shape), type(tensor) is torch.Tensor
        view = (
            tensor.device,
            tensor.dtype,
            shape,
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        )
        key = (tensor.data_ptr(), view) if is_plain else id(tensor)
        if key not in self._starts:
            start = self._starts[key] = self.manifest.reserve(tensor.dtype, shape)
            self._tensors[start] = tensor
        return Chunk(offset, shape, self._starts[key])

    def write(self, mapping: slabs.Mapping) -> None:
        """Copy it all to a slab."""
        mapping.bytes[self.manifest.values_start : self.size] = self._values
        self._copies.run(
            (mapping.view(tensor.dtype, start, tuple(tensor.shape)), tensor)
            for start, tensor in self._tensors.items()
        )


def publish(session: Session, state: Mapping[Any, Any], number: int) -> Future[None]:
    """Tell the directory at once, which keeps the caller's calls in order, and copy on a thread."""
    part, directory, caller = OutgoingPart(state), session.directory, session.caller
    if session.packed is None or session.packed[0] != part.manifest.entries:
        session.packed = part.manifest.entries, *part.manifest.pack()
    _, digest, manifest = session.packed
    begun = directory.begin.call_one(caller, number, session.epoch(), part.size)
    earlier, done = session.last_publish, waiting.Flag()

    def work() -> None:
        try:
            earlier.wait()
            if started := answer(begun):
                id, slab = started
                try:
                    _write(session, part, id, slab, digest, manifest)
                except Exception:
                    directory.abort.broadcast(caller, id)
                    raise
        finally:
            done.set()

    future = session.in_background(work, daemon=False)  # The process waits for it at its exit.
    session.last_publish = done
    return future


def _write(
    session: Session, part: OutgoingPart, id: int, first: Slab, digest: bytes, manifest: bytes
) -> None:
    """Write and commit a part, and do so again if the keeper ends meanwhile."""
    directory, caller, failures = session.directory, session.caller, 0
    slab: Slab | bool | None = first
    while isinstance(written := slab, Slab):
        try:
            part.write(mapped_slabs.get(written))
            slabs.check_held(written)
        except OSError as error:
            if (failures := failures + 1) == _MAX_UNOPENED_SLABS:
                raise unreachable(session, error) from None
            slab = answer(directory.replace_slab.call_one(caller, id))
            continue
        slab = answer(directory.commit.call_one(caller, id, written, digest, None))
        if slab is False:
            slab = answer(directory.commit.call_one(caller, id, written, digest, manifest))
