"""The controller's side of the engines: it sends them commands, and names their values."""

import contextlib
import contextvars
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from mesh_client.calls import scope
from mesh_client.calls.future import Future, mapped
from mesh_client.meshes.actor_mesh import ActorMesh, actors_of, spawn_actors
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor.engine import Command, Engine, mark_heard, mark_passed_on
from mesh_client.tensor.layout import Layout
from mesh_client.tensor.peers import InboxActor, Peers
from mesh_client.tensor.shards import Poison, shard
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.value_mesh import ValueMesh
from mesh_server.model.shape import Shape
from mesh_server.transport import codec
from mesh_server.transport import loop as io
from mesh_server.transport.wakeup import Wakeup

T = TypeVar("T")

_BATCH = 256
_LINGER_SECONDS = 0.005

new_id = itertools.count(1).__next__


class _Batch:
    """Commands that are sent together. It takes no more once it has a `next`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.commands: list[Command | int] = []
        self.next: _Batch | None = None


class CommandStream:
    """Sends commands to the engines of one proc mesh, in order and in batches.

    It takes no lock, so threads, signal handlers and finalizers may all use it. Whoever flushes
    sends every batch that is not known to have left, and an engine skips one that it has run.
    """

    def __init__(self, here: scope.Scope, procs: ProcMesh) -> None:
        self.name = f"_tensors_{os.urandom(4).hex()}"
        self.ctx = here.ctx
        self.proc_mesh = procs.info.mesh
        self.meshes: dict[Shape, TensorMesh] = {}
        self._whole = Shape.from_sizes({"procs": procs.info.size})
        self._unsent = self._open = _Batch(1)
        self._flush_soon = Wakeup(self._after_a_moment, self._start_flush)
        self._late_flush: threading.Thread | None = None
        self._owner = weakref.ref(here.owned), here.actor and weakref.ref(here.actor)
        self.engines = self._spawn(self.name, Engine, self.name)

    @functools.cached_property
    def _inbox_actors(self) -> ActorMesh:
        return self._spawn(f"{self.name}_inbox", InboxActor)

    def peers(self) -> Peers:
        """Return how a command that is issued now can send to these engines."""
        return Peers.of(actors_of(self._inbox_actors).info, self.name)

    def issue(self, command: Command) -> None:
        """Queue a command. It is sent when the batch is full, at a `flush`, or after a delay."""
        self._open.commands.append(command)
        if len(self._open.commands) >= _BATCH:
            self.flush()
        else:
            self._flush_soon.request()

    def free(self, value_id: int) -> None:
        """Have the procs drop a value. It never blocks, so any finalizer may call it."""
        self._open.commands.append(value_id)
        self._flush_soon.request()

    def flush(self) -> None:
        """Send what is queued to the procs that are alive."""
        last = self._open
        new = _Batch(last.number + 1)
        if last.commands and self._open is last:  # No other code can run before the next line.
            last.next = self._open = new
        while self._unsent.next:
            self._wait_for_room()  # First, or each waiting thread would pickle a copy of the batch.
            if not (following := (batch := self._unsent).next):
                break
            self._as_owner(self.engines.run.call_settled, batch.number, batch.commands)
            if self._unsent is batch:
                self._unsent = following

    def unless_poison(self, value: Any) -> Any:
        """Return what `Engine.evaluate` gave, or raise the error that it stands for.

        All of the owner's engines are told of an error, since it may have come from another mesh.
        """
        if type(value) is not Poison:
            return value
        owned = self._owner[0]()
        for stream in {self, *(() if owned is None else _streams.get(owned, {}).values())}:
            stream.mark_heard(value)
        raise value.error()

    def mark_heard(self, poison: Poison) -> None:
        """Tell every engine that the script has heard of this failure, so none reports it again."""
        self.issue(("a fetch", self._whole, issuing_line(), (), (), mark_heard, (poison.cause,)))
        with contextlib.suppress(RuntimeError):  # The procs or their job have ended.
            self.flush()

    def _wait_for_room(self) -> None:
        target = actors_of(self.engines).target(self.ctx)
        if target.account.maybe_full:
            sender = self._as_owner(lambda: scope.here().sender)
            self.ctx.router.wait_for_credit(target, sender, self.name)

    def _spawn(self, name: str, cls: type, *args: object) -> ActorMesh:
        where = self.ctx.job, self.proc_mesh, self._whole
        spawn = functools.partial(spawn_actors, procs=len(self._whole))
        actors: ActorMesh = self._as_owner(spawn, *where, name, cls, (args, {}))
        return actors

    def _as_owner(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in the scope that made the stream, which autograd's threads lack."""
        owned, actor = self._owner
        context = contextvars.Context()
        owner = scope.Scope(self.ctx, owned() or scope.OwnedMeshes(), actor() if actor else None)
        context.run(scope.current.set, owner)
        return context.run(function, *args)

    def _after_a_moment(self, callback: Callable[[], None]) -> None:
        if not io.forked:
            loop = self.ctx.proc.loop
            with contextlib.suppress(RuntimeError):  # The loop has closed, with its job.
                loop.call_soon_threadsafe(loop.call_later, _LINGER_SECONDS, callback)

    def _start_flush(self) -> None:
        """Flush on a thread: a send may wait for room in a mailbox, and the I/O loop must not."""
        if self.ctx.proc.closed:
            self._open.commands.clear()
        elif self._late_flush and self._late_flush.is_alive():
            self._flush_soon.request()
        elif self._open.commands:
            self._late_flush = threading.Thread(
                target=self._flush_late, name="mesh-tensors", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                self._late_flush.start()

    def _flush_late(self) -> None:
        try:
            self.flush()
        except RuntimeError:
            if not self.ctx.proc.closed:  # Otherwise the job has ended, which a fetch would report.
                raise


class TensorMesh:
    """A `ProcMesh` with the stream to its engines. Equal meshes share one, so compare by `is`."""

    def __init__(self, stream: CommandStream, procs: ProcMesh) -> None:
        self.stream = stream
        self.procs = procs
        self.shape = procs.shape

    def view(self, shape: Shape) -> "TensorMesh":
        """Return the mesh for another selection of ranks from the same procs."""
        meshes = self.stream.meshes
        if shape not in meshes:
            meshes.setdefault(shape, TensorMesh(self.stream, ProcMesh(self.procs.info, shape)))
        return meshes[shape]

    def issue(
        self,
        what: str,
        function: Callable[..., Any],
        *args: Any,
        makes: Sequence["Ref"] = (),
        changes: Sequence["Ref"] = (),
    ) -> None:
        """Have each proc run `function(engine, *args)`, which returns the values of `makes`.

        If it fails, `makes` and `changes` are poisoned, and error messages call it `what`.
        """
        made, changed = [ref.id for ref in makes], [ref.id for ref in changes]
        self.stream.issue((what, self.shape, issuing_line(), made, changed, function, args))

    def engines(self) -> ActorMesh:
        """Return the engines of these procs. Flush the stream before calling them."""
        return ActorMesh(actors_of(self.stream.engines).info, self.shape)

    def ask(self, what: str, function: Callable[..., Any], *args: Any) -> Future[ValueMesh[Any]]:
        """Fetch each proc's `function(engine, *args)`, after every command issued so far."""
        self.stream.flush()
        answers = self.engines().evaluate.call(what, issuing_line(), function, *args)
        check = self.stream.unless_poison
        return mapped(answers, lambda each: ValueMesh(self.shape, list(map(check, each.values()))))

    def includes(self, other: "TensorMesh") -> bool:
        """Whether each proc of `other` is one of these."""
        ours = self.shape.ndslice
        return other is self or (
            other.stream is self.stream and all(rank in ours for rank in other.shape.ndslice)
        )

    def __str__(self) -> str:
        ranks = self.shape.ndslice
        return f"{self.shape.extent} (from rank {ranks.offset} of mesh {self.stream.proc_mesh})"


active: contextvars.ContextVar[TensorMesh | None] = contextvars.ContextVar("mesh", default=None)
"""The mesh of the innermost `activate` block. Each task of a thread has its own."""


class Ref:
    """Names a value on each proc of a mesh. The procs free the value when this is collected."""

    __slots__ = ("id", "known_value", "layout", "mesh", "whole")

    def __init__(self, mesh: TensorMesh, layout: Layout) -> None:
        self.id = new_id()
        self.mesh = mesh
        self.layout = layout
        self.known_value: torch.Tensor | None = None
        """A copy of a scalar, such as an optimizer's step, while the controller can track it."""
        self.whole: tuple[weakref.ref[torch.Tensor], object] | None = None
        """For a `slice_mesh` view and its views: the whole tensor, and its `grad_fn` back then."""

    def __del__(self) -> None:
        self.mesh.stream.free(self.id)


reducer: contextvars.ContextVar[Callable[[Any], tuple[Any, ...]] | None] = contextvars.ContextVar(
    "reducer", default=None
)
"""Says what a distributed tensor is pickled as. While it is None, pickling one is an error."""


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def pack(value: object, what: str) -> tuple[list[bytes], list[Any]]:
    """Return a pickle of `value` for an engine to load, and the distributed tensors in it."""
    tensors: list[Any] = []

    def reduce(tensor: Any) -> tuple[Any, ...]:
        tensors.append(tensor)
        return shard, (tensor.shard_ref.mesh.stream.name, tensor.shard_ref.id)

    with setting(reducer, reduce):
        return codec.flatten(*codec.encode(value, what)), tensors


def pass_on(tensors: Sequence[Any]) -> None:
    """Tell the engines that a call will report the failure of any of these distributed tensors."""
    for tensor in tensors:
        tensor.shard_ref.mesh.issue("a call", mark_passed_on, tensor.shard_ref.id)


def common_mesh(refs: Sequence[Ref], what: str) -> TensorMesh:
    """Return the mesh of some tensors, or raise `RuntimeError` if they have several."""
    mesh = refs[0].mesh
    for ref in refs:
        if ref.mesh is not mesh:
            raise RuntimeError(
                f"{what} got tensors of different meshes, {mesh} and {ref.mesh}; "
                "move one with tensor.to_mesh(other.mesh)"
            )
    return mesh


_streams: weakref.WeakKeyDictionary[scope.OwnedMeshes, dict[int, CommandStream]] = (
    weakref.WeakKeyDictionary()
)


def tensor_mesh_of(procs: ProcMesh) -> TensorMesh:
    """Return the `TensorMesh` of `procs`. Each owner's first use of them spawns its engines."""
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"tensors live on a ProcMesh, not on {procs!r}")
    procs.info.refuse_if_stopped()
    here = scope.scope_in(procs.info.job)
    streams, mesh = _streams.setdefault(here.owned, {}), procs.info.mesh
    if mesh not in streams:
        for stopped in streams.keys() - here.owned.proc_meshes:
            streams.pop(stopped, None)
        streams.setdefault(mesh, CommandStream(here, procs))  # If two race, one is left idle.
    stream = streams[mesh]
    return stream.meshes.setdefault(procs.shape, TensorMesh(stream, procs))
