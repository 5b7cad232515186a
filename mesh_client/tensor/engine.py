"""The actor that holds a proc's shards, and runs the controller's commands on them."""

import functools
import importlib
import logging
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.calls.scope import here
from mesh_client.tensor.layout import Layout, spec_of
from mesh_client.tensor.modes import default_dtype
from mesh_client.tensor.shards import Poison, PoisonedError, shards_of
from mesh_client.tensor.source_lines import SourceLine
from mesh_server.devices.current import proc_device
from mesh_server.model.shape import Shape
from mesh_server.transport import codec

_log = logging.getLogger("actormesh")

Command = tuple[
    str, Shape, SourceLine, Sequence[int], Sequence[int], Callable[..., Any], tuple[Any, ...]
]
"""`(name, ranks that run it, issuing line, ids made, ids changed, function, args)`.

`function(engine, *args)` returns the values that are made. It is a plain tuple, for speed.
"""


class Engine(Actor):
    """Runs commands in order. One that fails poisons its results, and the rest go on."""

    def __init__(self, name: str) -> None:
        self.shards = shards_of(name)
        self.groups: dict[object, Any] = {}
        """The process groups that this proc is in."""
        self.last_made: Sequence[int] = ()
        self.has_explained_wait = False
        self._last_batch = 0
        self._lost: Poison | None = None
        self.unheard: dict[object, Poison] = {}
        """By `Poison.cause`, what has failed a user's function without the script hearing of it."""

    @endpoint
    def run(self, number: int, batch: list[Command | int]) -> None:
        """Run this proc's part of a batch, unless it is a repeat. A bare id frees that value."""
        if number <= self._last_batch:
            return
        self._last_batch = number
        values, last_shape, is_member = self.shards.values, None, False
        # No shard requires a gradient, but an LSTM keeps what its backward needs only in this mode.
        with torch.enable_grad():
            for command in batch:
                if isinstance(command, int):
                    values.pop(command, None)
                    continue
                if command[1] is not last_shape:
                    last_shape = command[1]
                    is_member = self.shards.rank in last_shape.ndslice
                if is_member:
                    self._run(command)

    @endpoint
    def evaluate(
        self, what: str, source_line: SourceLine, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Return `function(self, *args)`, or the `Poison` that says why there is no value."""
        try:
            return function(self, *args)
        except Exception as error:
            return self.shards.poison_for(error, what, source_line)

    @endpoint
    def call_packed(self, what: str, source_line: SourceLine, packed: list[bytes]) -> Any:
        """Return what a user's function gives, or raise. For callers that do not open the reply."""
        try:
            return call_function(self, packed)
        except PoisonedError as error:
            raise self.shards.poison_for(error, what, source_line).error() from None

    def report_lost(self, poison: Poison, what: str) -> None:
        """Report a failure that no fetch will show: log it now, and fail the script at its end."""
        _log.error("%s did not finish, because %s", what, poison.error())
        self._lost = self._lost or poison

    @functools.cached_property
    def gpu(self) -> torch.device:
        """This proc's own GPU, which becomes the engine's current device."""
        if not torch.cuda.is_available():
            raise RuntimeError(f"device 'cuda' was asked for, but {socket.gethostname()} has none")
        return proc_device()

    def __cleanup__(self, error: BaseException | None) -> None:
        while self.groups:
            self.groups.popitem()[1].backend.shutdown()
        self.shards.close()
        if poison := self._lost or next(iter(self.unheard.values()), None):
            raise poison.error()

    def _run(self, command: Command) -> None:
        what, _, source_line, made, changed, function, args = command
        try:
            self.shards.values.update(zip(made, function(self, *args), strict=True))
        except (Exception, SystemExit) as error:
            poison = self.shards.poison_for(error, what, source_line)
            self.shards.values.update(dict.fromkeys(made, poison))
            self.shards.poison_storage(changed, poison)
            if not (made or changed):
                self.report_lost(poison, what)
            elif function is unpack and poison.cause not in self.unheard:
                self.unheard[poison.cause] = poison
                _log.warning("%s did not finish; fetching its result raises the cause", what)
        self.last_made = made


class OperatorCall(NamedTuple):
    """An operator to run. For each leaf of its result, `layouts` has a new tensor's, or None."""

    name: str
    layouts: tuple[Layout | None, ...]
    offset: int | None
    """For `as_strided` with an offset: the storage offset that its tensor is assumed to have."""
    default_dtype: torch.dtype | None
    """The script's default, if the operator may compute in that."""
    converts: bool
    """Whether converting its tensors to `default_dtype` has the same effect as that default."""


class Packed(NamedTuple):
    """An argument that is unpickled when its operator runs, and not with the whole batch."""

    pieces: list[bytes]


@functools.cache
def _operator(path: str) -> Callable[..., Any]:
    if path == "aten._efficientzerotensor.default":  # Its result has no memory to write to.
        path = "aten.zeros.default"
    module, _, name = path.rpartition(":")
    if module:
        importlib.import_module(module)
    found: Callable[..., Any] = functools.reduce(getattr, name.split("."), torch.ops)  # type: ignore[assignment]
    return found


def _resolve(engine: Engine, values: Any) -> list[Any]:
    """Replace each `{id}` by its shard. No operator takes a set, and sets pickle quickly."""
    resolved = []
    for value in values:
        kind = type(value)
        if kind is set:
            value = engine.shards.get(*value)
        elif kind is list:
            value = _resolve(engine, value)
        elif kind is torch.device and value.type == "cuda":
            value = engine.gpu
        elif kind is torch.Tensor:  # A copy of the controller's, which the message may hold.
            value = value.to(engine.gpu if value.is_cuda else value.device, copy=True)
        elif kind is Packed:
            (value,) = _resolve(engine, [codec.load_flat(value.pieces)])
        resolved.append(value)
    return resolved


def call_operator(engine: Engine, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Return what an operator gives for this proc's shards."""
    if kwargs:
        kwargs = dict(zip(kwargs, _resolve(engine, kwargs.values()), strict=True))
    return _operator(name)(*_resolve(engine, args), **kwargs)


def run_operator(
    engine: Engine, call: OperatorCall, args: list[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """Run an operator, and return the new tensors among its results."""
    if call.offset is not None:
        _check_offset(_resolve(engine, args[:1])[0], call.offset)
    if call.default_dtype is None or call.default_dtype is torch.get_default_dtype():
        result = call_operator(engine, call.name, args, kwargs)
    elif call.converts:  # The default is the whole process's, so other actors would see a change.
        convert = functools.partial(torch.Tensor.to, dtype=call.default_dtype)
        args, named = pytree.tree_map_only(
            torch.Tensor, convert, _resolve(engine, [args, [*kwargs.values()]])
        )
        result = _operator(call.name)(*args, **dict(zip(kwargs, named, strict=True)))
    else:
        with default_dtype(call.default_dtype):
            result = call_operator(engine, call.name, args, kwargs)
    if not call.layouts:
        return []
    leaves = [result] if type(result) is torch.Tensor else pytree.tree_leaves(result)
    return [
        torch.zeros(layout.shape, dtype=layout.dtype) if leaf is None else layout.conform(leaf)
        for leaf, layout in zip(leaves, call.layouts, strict=True)
        if layout
    ]


def _check_offset(shard: torch.Tensor, assumed: int) -> None:
    if shard.storage_offset() != assumed:
        raise RuntimeError(
            f"the shard starts at element {shard.storage_offset()} of its storage, but the "
            f"controller was told {assumed}, so an explicit storage_offset would misread it; "
            "clone() it first, or give a propagate that returns the same view"
        )


def run_check(
    engine: Engine, name: str, source_line: SourceLine, args: list[Any], kwargs: Any
) -> list[Any]:
    """Run an operator that only checks its argument, such as the status of an inversion.

    A failure also poisons what was computed together with that argument.
    """
    try:
        call_operator(engine, name, args, kwargs)
    except PoisonedError:  # Its cause is reported by whatever uses the spoiled values.
        pass
    except Exception as error:
        if any({value_id} in args for value_id in engine.last_made if type(args[0]) is set):
            engine.shards.poison_storage(
                engine.last_made, engine.shards.poison_for(error, name, source_line)
            )
            return []
        raise
    return []


def alias(engine: Engine, value_id: int) -> list[Any]:
    """Return a second tensor on the memory of a shard."""
    return [engine.shards.get(value_id).detach()]


def load(engine: Engine, packed: list[bytes]) -> Any:
    """Unpickle a value, with this proc's shards in place of distributed tensors."""
    return codec.load_flat(packed)


def call_function(engine: Engine, packed: list[bytes]) -> Any:
    """Return what a user's function gives for this proc's shards."""
    function, args, kwargs, modes = codec.load_flat(packed)
    with torch.enable_grad(), modes.applied():
        return function(*args, **kwargs)


def keep_result(engine: Engine, packed: list[bytes]) -> list[Any]:
    """Run a user's function, and keep its whole result as one value."""
    return [call_function(engine, packed)]


def drop_result(engine: Engine, packed: list[bytes]) -> list[Any]:
    """Run a user's function for its effects."""
    call_function(engine, packed)
    return []


def result_spec(engine: Engine, value_id: int) -> Any:
    """Return the `spec_of` a kept result."""
    return spec_of(engine.shards.get(value_id))


def unpack(engine: Engine, value_id: int, layouts: Sequence[Layout]) -> list[Any]:
    """Return the tensors of a kept result, which must be as the controller expects."""
    leaves = pytree.tree_leaves(engine.shards.get(value_id))
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    expected, found = list(map(str, layouts)), [str(Layout.of(each)) for each in tensors]
    if found != expected:
        raise RuntimeError(f"it returned the tensors {found}, but {expected} were expected")
    return [layout.conform(each) for layout, each in zip(layouts, tensors, strict=True)]


def coordinate(engine: Engine, shape: Shape, dims: Sequence[str]) -> list[Any]:
    """Return this proc's position along some dimensions of `shape`, in row-major order."""
    point, position = shape.point_of(engine.shards.rank), 0
    for dim in dims:
        position = position * shape.extent[dim] + point[dim]
    return [torch.tensor(position)]


def host_and_pid(engine: Engine) -> tuple[str, int]:
    """Return the name of this proc's host, and its process id."""
    return here().ctx.proc.place.host_name, os.getpid()


def mark_heard(engine: Engine, cause: object) -> list[Any]:
    """Note that a fetch has raised this `Poison.cause` in the script."""
    engine.unheard.pop(cause, None)
    return []


def mark_passed_on(engine: Engine, value_id: int) -> list[Any]:
    """Note that a value is an argument of a call which raises if the value is poisoned."""
    if engine.unheard:
        try:
            engine.shards.get(value_id)
        except PoisonedError as error:
            mark_heard(engine, error.poison.cause)
        except RuntimeError:  # It was lost with its proc, which the call says too.
            pass
    return []


def require(engine: Engine, value_id: int) -> list[Any]:
    """Fail if a kept result has failed. It is for one that has no tensor to poison."""
    engine.shards.get(value_id)
    return []
