"""The controller's line to the engines of one proc mesh."""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mesh_client.calls import scope
from mesh_client.calls.future import Future, mapped
from mesh_client.meshes.actor_mesh import ActorMesh, actors_of, spawn_actors
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor.engine import Command, Engine, unless_poison
from mesh_client.tensor.layout import Layout
from mesh_client.tensor.post import Post
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.value_mesh import ValueMesh
from mesh_server.model.shape import Shape
from mesh_server.transport import loop as io

_BATCH = 256
_LINGER_SECONDS = 0.005

new_id = itertools.count(1).__next__


class Stream:
    """Batches commands, and sends them in order. Any thread may use it."""

    def __init__(self, here: scope.Scope, procs: ProcMesh) -> None:
        self.name = f"_tensors_{os.urandom(4).hex()}"
        self.ctx = here.ctx
        self.proc_mesh = procs.info.mesh
        self.places: dict[Shape, Place] = {}
        self._whole = Shape.from_sizes({"procs": procs.info.size})
        self._pending: collections.deque[Command | int] = collections.deque()
        self._sending = threading.RLock()
        self._is_due = False
        self._owner = weakref.ref(here.owned), here.actor and weakref.ref(here.actor)
        self.engines = self._spawn(self.name, Engine)

    @functools.cached_property
    def posts(self) -> ActorMesh:
        """The actors through which other procs reach these engines while they are busy."""
        return self._spawn(f"{self.name}_post", Post)

    def issue(self, command: Command) -> None:
        """Queue a command. It leaves with a full batch, with a fetch, or in a moment."""
        self._pending.append(command)
        if len(self._pending) >= _BATCH:
            self.flush()
        elif not self._is_due:
            self._flush_soon()

    def free(self, number: int) -> None:
        """Have the procs drop a value. It takes no lock, so a finalizer may call it."""
        self._pending.append(number)
        if not self._is_due:
            self._flush_soon()

    def flush(self) -> None:
        """Send what is queued to the procs that are alive."""
        with self._sending:
            batch = [self._pending.popleft() for _ in range(len(self._pending))]
            if batch:
                self._as_owner(self.engines.run.call_settled, batch)

    def _spawn(self, name: str, cls: type) -> ActorMesh:
        where = self.ctx.job, self.proc_mesh, self._whole
        spawn = functools.partial(spawn_actors, procs=len(self._whole))
        actors: ActorMesh = self._as_owner(spawn, *where, name, cls, ((self.name,), {}))
        return actors

    def _as_owner(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in the scope that made the stream, which autograd's threads lack."""
        owned, actor = self._owner
        context = contextvars.Context()
        owner = scope.Scope(self.ctx, owned() or scope.OwnedMeshes(), actor() if actor else None)
        context.run(scope.current.set, owner)
        return context.run(function, *args)

    def _flush_soon(self) -> None:
        self._is_due = True
        if not io.forked:
            loop = self.ctx.proc.loop
            with contextlib.suppress(RuntimeError):  # The loop has closed, with its job.
                loop.call_soon_threadsafe(loop.call_later, _LINGER_SECONDS, self._start_flush)

    def _start_flush(self) -> None:
        """A send may wait for room in a mailbox, which the I/O loop must not."""
        self._is_due = False
        if self.ctx.proc.closed:
            self._pending.clear()
        elif self._pending:
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                threading.Thread(target=self._flush_late, name="mesh-tensors", daemon=True).start()

    def _flush_late(self) -> None:
        with contextlib.suppress(RuntimeError):  # The job has ended, which a fetch would report.
            self.flush()


class Place:
    """A mesh that holds tensors. There is one for each shape, so `is` compares them."""

    def __init__(self, stream: Stream, procs: ProcMesh) -> None:
        self.stream = stream
        self.procs = procs
        self.shape = procs.shape

    def view(self, shape: Shape) -> "Place":
        """Return the place of other ranks of the same procs."""
        places = self.stream.places
        if shape not in places:
            places.setdefault(shape, Place(self.stream, ProcMesh(self.procs.info, shape)))
        return places[shape]

    def issue(
        self,
        what: str,
        function: Callable[..., Any],
        *args: Any,
        makes: Sequence["Ref"] = (),
        changes: Sequence["Ref"] = (),
    ) -> None:
        """Have each proc run `function(engine, *args)`, which gives the values of `makes`."""
        made, changed = [ref.id for ref in makes], [ref.id for ref in changes]
        self.stream.issue((what, self.shape, issuing_line(), made, changed, function, args))

    def ask(self, what: str, function: Callable[..., Any], *args: Any) -> Future[ValueMesh[Any]]:
        """Give each proc's `function(engine, *args)`, after every command issued so far."""
        self.stream.flush()
        engines = ActorMesh(actors_of(self.stream.engines).info, self.shape)
        answers = engines.evaluate.call(what, issuing_line(), function, *args)
        return mapped(
            answers, lambda each: ValueMesh(self.shape, list(map(unless_poison, each.values())))
        )

    def __str__(self) -> str:
        ranks = self.shape.ndslice
        return f"{self.shape.extent} (from rank {ranks.offset} of mesh {self.stream.proc_mesh})"


class Ref:
    """A value on each proc of a place, which they free when this is dropped."""

    __slots__ = ("id", "known", "layout", "place")

    def __init__(self, place: Place, layout: Layout) -> None:
        self.id = new_id()
        self.place = place
        self.layout = layout
        self.known: torch.Tensor | None = None
        """Its value, while it is a number that the controller has followed."""

    def __del__(self) -> None:
        self.place.stream.free(self.id)


def common_place(refs: Sequence[Ref], what: str) -> Place:
    """Return the place of some tensors, or raise `RuntimeError` if they have several."""
    place = refs[0].place
    for ref in refs:
        if ref.place is not place:
            raise RuntimeError(
                f"{what} got tensors of different meshes, {place} and {ref.place}; "
                "move one with tensor.to_mesh(other.mesh)"
            )
    return place


_streams: weakref.WeakKeyDictionary[scope.OwnedMeshes, dict[int, Stream]] = (
    weakref.WeakKeyDictionary()
)
_opening = threading.Lock()


def place_of(procs: ProcMesh) -> Place:
    """Return the place of a mesh. The caller's first use of its procs spawns their engines."""
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"tensors live on a ProcMesh, not on {procs!r}")
    procs.info.refuse_if_stopped()
    here = scope.scope_in(procs.info.job)
    with _opening:
        streams = _streams.setdefault(here.owned, {})
        if procs.info.mesh not in streams:
            for mesh in [mesh for mesh in streams if mesh not in here.owned.proc_meshes]:
                del streams[mesh]
            streams[procs.info.mesh] = Stream(here, procs)
        stream = streams[procs.info.mesh]
        if procs.shape not in stream.places:
            stream.places[procs.shape] = Place(stream, procs)
        return stream.places[procs.shape]
