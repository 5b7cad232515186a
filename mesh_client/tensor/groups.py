"""The procs' side of collectives and moves.

Process groups are the engine's own: they use neither torch's default group nor its variables.
"""

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mesh_client.calls.scope import here
from mesh_client.spmd.environment import reachable_address
from mesh_client.tensor.engine import Engine
from mesh_client.tensor.layout import Layout
from mesh_client.tensor.peers import Peers
from mesh_client.tensor.shards import Inbox, Poison, checked
from mesh_client.tensor.source_lines import SourceLine
from mesh_server.model.shape import Shape

_TIMEOUT = datetime.timedelta(minutes=10)  # It starts only when every member is ready.
_OPERATIONS = {"sum": "SUM", "avg": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}

_UNSUPPORTED_INTEGERS = frozenset({torch.int16, torch.uint16, torch.uint32})

REDUCTIONS = (*_OPERATIONS, "stack")


class Reduction(NamedTuple):
    """One collective. `id` distinguishes its messages from those of any other."""

    id: int
    source_line: SourceLine
    peers: Peers
    shape: Shape
    dims: tuple[str, ...]
    kind: str
    scatter: bool
    result: Layout


class _Store(torch._C._distributed_c10d.Store):
    """Lets the members of a new group exchange addresses through their inboxes."""

    def __init__(self, inbox: Inbox, peers: Peers, members: Sequence[int], token: int) -> None:
        super().__init__()
        self._board = inbox
        self._peers = peers
        self._members = members
        self._token = token

    def set(self, key: str, value: Any) -> None:
        self._peers.send(self._members, (self._token, key), value)

    def get(self, key: str) -> bytes:
        value: bytes = self._board.read(
            (self._token, key), self._peers.liveness_check(self._members)
        )
        return value

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._board.has((self._token, key)) for key in keys)

    def clone(self) -> "_Store":
        return self


class _Group(NamedTuple):
    token: int
    """The id of the reduction that made the group. Its members all have the same."""
    backend: Any
    store: _Store


def reduce(engine: Engine, value_id: int, reduction: Reduction) -> list[Any]:
    """Take this proc's part in a collective. If any member cannot, none starts it."""
    members = _members(reduction, engine.shards.rank)
    key = members, reduction.result.device
    group = engine.groups.get(key)
    try:
        source, result = _buffers(engine.shards.get(value_id), reduction)
        state = group and group.token
    except Exception as error:
        state = engine.shards.poison_for(error, "reduce", reduction.source_line)
    token = _agree(engine, reduction, members, state)
    try:
        if not group or group.token != token:
            _abandon(engine, key)
            store = _Store(engine.shards.inbox, reduction.peers, members, token)
            backend = _connect(store, members.index(engine.shards.rank), len(members), source)
            group = engine.groups[key] = _Group(token, backend, store)
        _run(group.backend, source, result, reduction)
    except Exception:
        _abandon(engine, key)
        del group
        raise
    if reduction.kind == "avg":
        result.div_(len(members))
    return [result.to(reduction.result.dtype)]


def _abandon(engine: Engine, key: object) -> None:
    """Drop a group without waiting for its members. Closing its connections frees them."""
    if group := engine.groups.pop(key, None):
        group.backend.abort()


def _members(reduction: Reduction, rank: int) -> tuple[int, ...]:
    """Return the ranks that differ from `rank` only along the dimensions, in their order."""
    shape, point = reduction.shape, reduction.shape.point_of(rank)
    shapes = [shape.select(**{dim: point[dim] for dim in point if dim not in reduction.dims})]
    for dim in reduction.dims:
        shapes = [each.select(**{dim: at}) for each in shapes for at in range(shape.extent[dim])]
    return tuple(each.ndslice.offset for each in shapes)


def _buffers(tensor: torch.Tensor, reduction: Reduction) -> tuple[torch.Tensor, torch.Tensor]:
    source = tensor.resolve_conj().resolve_neg().contiguous()
    if reduction.kind != "stack":
        source = source.to(_working_dtype(source, reduction.kind))
    return source, _result_buffer(source, reduction)


def _working_dtype(tensor: torch.Tensor, kind: str) -> torch.dtype:
    """Return a dtype that the backend takes, and in which the partial results do not overflow."""
    dtype = tensor.dtype
    if dtype in _UNSUPPORTED_INTEGERS:
        return torch.int64
    is_narrow = (dtype.is_floating_point or dtype.is_complex) and dtype.to_real().itemsize < 4
    # Between GPUs twice the bytes are too high a price, unless the range demands it.
    if is_narrow and (tensor.is_cpu or (kind == "avg" and dtype is not torch.bfloat16)):
        return torch.complex64 if dtype.is_complex else torch.float32
    return dtype


def _result_buffer(source: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    result = source.new_empty(reduction.result.shape)
    return result if reduction.kind == "stack" or reduction.scatter else result.copy_(source)


def _agree(engine: Engine, reduction: Reduction, members: Sequence[int], state: Any) -> int:
    """Return the token of the group to use, which is new unless every member has the same.

    `state` is the token of this member's group, None, or the poison that all of them then raise.
    """
    shards, peers, (leader, *others) = engine.shards, reduction.peers, members
    if shards.rank != leader:
        peers.send([leader], (reduction.id, shards.rank), state)
        decision = peers.receive(shards.inbox, leader, (reduction.id, leader))
    else:
        states = [state]
        for rank in others:
            try:
                states.append(peers.receive(shards.inbox, rank, (reduction.id, rank)))
            except Exception as error:
                states.append(shards.poison_for(error, "reduce", reduction.source_line))
        token = state if state and set(states) == {state} else reduction.id
        decision = next((each for each in states if type(each) is Poison), token)
        peers.send(others, (reduction.id, leader), decision)
    return int(checked(decision))


def _connect(store: _Store, rank: int, size: int, like: torch.Tensor) -> Any:
    if like.is_cuda:
        return dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=reachable_address(here().ctx))]
    options._timeout = _TIMEOUT  # noqa: SLF001 (torch's own)
    return gloo(store, rank, size, options)


def _run(backend: Any, source: torch.Tensor, result: torch.Tensor, reduction: Reduction) -> None:
    _start(backend, source, result, reduction).wait()
    if reduction.kind in ("min", "max") and source.is_floating_point():
        # The backends pass over a NaN, so ask whether any member has one.
        is_nan = source.isnan()
        any_nan = _result_buffer(is_nan, reduction)
        _start(backend, is_nan, any_nan, reduction._replace(kind="max")).wait()
        result.masked_fill_(any_nan, torch.nan)


def _start(backend: Any, source: torch.Tensor, result: torch.Tensor, reduction: Reduction) -> Any:
    source, result = (each.as_strided((each.numel(),), (1,)) for each in (source, result))
    if reduction.kind == "stack":
        source, result = source.view(torch.uint8), result.view(torch.uint8)
        if reduction.scatter:
            return backend.alltoall_base(result, source, [], [], dist.AllToAllOptions())
        return backend._allgather_base(result, source)
    name = _OPERATIONS[reduction.kind]
    if source.dtype is torch.bool:
        name, carrier = "MAX" if name in ("SUM", "MAX") else "MIN", torch.uint8
    else:
        carrier = source.dtype.to_real()
    source, result = source.view(carrier), result.view(carrier)
    options = dist.ReduceScatterOptions() if reduction.scatter else dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, name)
    if reduction.scatter:
        return backend._reduce_scatter_base(result, source, options)
    return backend.allreduce([result], options)


class Move(NamedTuple):
    """One `to_mesh`. Procs pair up by their `matched` coordinates, or else in rank order."""

    id: int
    source_line: SourceLine
    source: Shape
    target: Shape
    matched: tuple[str, ...] | None

    def counterparts(self, rank: int, own: Shape, other: Shape) -> list[int]:
        """Return the ranks of `other` that `rank` of `own` sends to or receives from."""
        point = own.point_of(rank)
        if self.matched is None:
            return [other.ndslice[point.rank]]
        return other.select(**{dim: point[dim] for dim in self.matched}).ranks()


def send(engine: Engine, value_id: int, move: Move, targets: Peers) -> list[Any]:
    """Send a shard, or the reason that there is none, without waiting for the receivers."""
    ranks = move.counterparts(engine.shards.rank, move.source, move.target)
    for rank in ranks:
        try:
            targets.send([rank], move.id, engine.shards.get(value_id).detach().cpu())
        except Exception as error:
            targets.send(
                [rank], move.id, engine.shards.poison_for(error, "to_mesh", move.source_line)
            )
    return []


def receive(engine: Engine, move: Move, sources: Peers, layout: Layout) -> list[Any]:
    """Wait for the shard that this proc is sent."""
    (rank,) = move.counterparts(engine.shards.rank, move.target, move.source)
    value = checked(sources.receive(engine.shards.inbox, rank, move.id))
    return [layout.empty("cpu" if layout.device == "cpu" else engine.gpu).copy_(value)]
