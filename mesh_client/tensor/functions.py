"""Runs the user's functions and endpoints on shards, and keeps their results distributed."""

import functools
import pkgutil
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch.utils import _pytree as pytree

from mesh_client.calls.channel import send
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.interface import Propagate, check_propagate
from mesh_client.calls.port import Port
from mesh_client.calls.sender import EndpointSender
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.meshes.placement import ProcMeshInfo
from mesh_client.tensor import engine, inference
from mesh_client.tensor.activation import no_mesh
from mesh_client.tensor.actor_calls import ActorCall, call_and_keep
from mesh_client.tensor.handle import Tensor, wrap
from mesh_client.tensor.layout import NO_LAYOUT, Layout, spec_of
from mesh_client.tensor.modes import Modes
from mesh_client.tensor.peers import apply_endpoint
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import (
    Ref,
    TensorMesh,
    active,
    common_mesh,
    pack,
    pass_on,
    reducer,
    setting,
    tensor_mesh_of,
)
from mesh_client.value_mesh import ValueMesh
from mesh_server.model.shape import Shape
from mesh_server.transport import codec

_MAX_CACHED_SPECS = 1024
_random = random.Random()  # Our own, which leaves the user's seeded sequence alone.
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)

_rref_result_specs: weakref.WeakKeyDictionary[EndpointSender, dict[object, Any]] = (
    weakref.WeakKeyDictionary()
)
"""The shapes that `rref` has learnt for each endpoint."""


class Remote:
    """A function that runs on each proc of a mesh, with shards for its distributed arguments.

    The mesh is that of those arguments or, if there are none, the active one. `remote` makes one.
    """

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate = None) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted name, not {function!r}")
        if isinstance(function, str):
            self.name, function = function, functools.partial(_call_by_name, function)
        else:
            functools.update_wrapper(self, function, updated=())
            self.name = getattr(function, "__qualname__", repr(function))
        self.__wrapped__ = function
        self._propagate = function if propagate == "mocked" else check_propagate(propagate)
        self._result_specs: dict[object, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Issue the call, and return its result with the tensors in it distributed."""
        mesh, packed, tensors = pack_call(self, args, kwargs)
        if self._propagate == "inspect":
            mesh.issue(self.name, engine.drop_result, packed)
            mesh.stream.flush()
            return None

        def issue(result: Ref, changes: Sequence[Ref]) -> None:
            mesh.issue(self.name, engine.keep_result, packed, makes=[result], changes=changes)

        return _run_and_wrap(
            self.name, mesh, issue, self._propagate, self._result_specs, args, kwargs, tensors
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Run it on every proc, and fetch what each returns."""
        mesh, packed, _ = pack_call(self, args, kwargs)
        return mesh.ask(self.name, engine.call_function, packed)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run it on the mesh's only proc. `ValueError` if it has more."""
        mesh, packed, _ = pack_call(self, args, kwargs)
        if len(mesh.shape) != 1:
            raise ValueError(f"call_one needs one proc, but the mesh has {mesh.shape.extent}")
        answers = mesh.ask(self.name, engine.call_function, packed)
        return mapped(answers, lambda each: each.values()[0])

    def __send__(
        self, args: Any, kwargs: Any, port: Port[Any] | None, selection: Literal["all", "choose"]
    ) -> None:
        """Implement `mesh_client.send` for this function."""
        mesh, packed, tensors = pack_call(self, args, kwargs)
        pass_on(tensors)
        if port is None:
            if selection == "choose":
                mesh = mesh.view(Shape.single(_random.choice(mesh.shape.ranks())))
            mesh.issue(self.name, engine.drop_result, packed)
        mesh.stream.flush()
        if port is not None:
            call = self.name, issuing_line(), packed
            send(mesh.engines().call_packed, call, {}, port, selection)

    def __reduce__(self) -> tuple[Any, ...]:
        """On a proc it is the plain function, so that one remote function can call another."""
        return _same, (self.__wrapped__,)


def _same(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    found = pkgutil.resolve_name(name)
    return (found.__wrapped__ if isinstance(found, Remote) else found)(*args, **kwargs)


@overload
def remote(function: Callable[..., Any] | str, *, propagate: Propagate = None) -> Remote: ...
@overload
def remote(*, propagate: Propagate = None) -> Callable[[Callable[..., Any]], Remote]: ...
def remote(function: Any = None, *, propagate: Propagate = None) -> Any:
    """Make a function, or the one with a dotted name, run on the procs. Also a decorator.

    Args:
        function: What to run on each proc, with that proc's shards for its distributed arguments.
        propagate: How to learn the shapes of the result. A function is called in the script, on
            tensors without values, and "mocked" calls `function` itself that way. With None each
            call waits for the first proc, and with "cached" only the first call with such shapes
            does. With "inspect" the result is None.

    Example:
        count = remote(lambda x: x.new_tensor(len(x.unique())), propagate=lambda x: x.new_empty(()))
    """
    if function is None:
        return functools.partial(Remote, propagate=check_propagate(propagate))
    return Remote(function, propagate)


def pack_call(
    function: Remote, args: Any, kwargs: Any
) -> tuple[TensorMesh, list[bytes], list[Tensor]]:
    """Return the mesh that a call runs on, the pickled call, and the distributed tensors in it."""
    call = function, args, kwargs, Modes.current()
    packed, tensors = pack(call, f"the call of {function.name}")
    refs = [each.shard_ref for each in tensors]
    for ref in refs:
        ref.known_value = None
    mesh = common_mesh(refs, function.name) if refs else active.get()
    if mesh is None:
        raise RuntimeError(
            f"{function.name} has no distributed argument, and no mesh is active; "
            "call it under `with procs.activate():`"
        )
    return mesh, packed, tensors


def rref(sender: EndpointSender, propagate: Propagate, args: Any, kwargs: Any) -> Any:
    """Implement `Endpoint.rref`."""
    actors, name, what = sender.actors, sender.name, sender.title
    if sender.takes_port or propagate == "mocked":
        raise TypeError(f"rref takes neither a response port nor 'mocked', but {what} has one")
    sender.check_arguments(args, kwargs)
    procs = ProcMeshInfo(actors.info.job, actors.info.proc_mesh, actors.info.procs, None)
    mesh = tensor_mesh_of(ProcMesh(procs, actors.shape))
    call = ActorCall(actors, mesh)
    with setting(reducer, call.reduce):
        packed = codec.flatten(*codec.encode_call(args, kwargs))

    def issue(result: Ref, changes: Sequence[Ref]) -> None:
        details = mesh.stream.name, call.id, name, issuing_line(), packed
        apply_endpoint(actors).call_settled(call_and_keep, *details)
        call.pause_engines(what, result, changes)

    if propagate == "inspect":
        propagate = _no_result
    result_specs = _rref_result_specs.setdefault(sender, {})
    return _run_and_wrap(what, mesh, issue, propagate, result_specs, args, kwargs, call.tensors)


def _no_result(*args: object, **kwargs: object) -> None:
    pass


def _run_and_wrap(
    what: str,
    mesh: TensorMesh,
    issue: Callable[[Ref, Sequence[Ref]], None],
    propagate: Propagate,
    result_specs: dict[object, Any],
    args: Any,
    kwargs: Any,
    inputs: list[Tensor],
) -> Any:
    """Issue a call, and return its result with distributed tensors. See `spec_of` for specs."""
    result = Ref(mesh, NO_LAYOUT)
    changed: list[Tensor] = []
    if callable(propagate):
        result_spec, changed = _propagate_shapes(what, propagate, args, kwargs)
        issue(result, [each.shard_ref for each in changed])
    else:
        issue(result, ())
        key = _signature(args, kwargs) if propagate == "cached" else None
        if key in result_specs:
            result_spec = result_specs[key]
        else:
            result_spec = mesh.ask(what, engine.result_spec, result.id).get().values()[0]
            if key and len(result_specs) < _MAX_CACHED_SPECS and _has_no_values(result_spec):
                result_specs[key] = result_spec
    refs: list[Ref] = []

    def make(leaf: Any) -> Any:
        if not _is_tensor(leaf):
            return leaf
        refs.append(Ref(mesh, *leaf))
        return wrap(refs[-1])

    made = pytree.tree_map(make, result_spec)
    if refs:
        mesh.issue(what, engine.unpack, result.id, [ref.layout for ref in refs], makes=refs)
    else:
        mesh.issue(what, engine.require, result.id)
    mesh.stream.flush()  # It may have effects, and the script or its procs may be about to end.
    local = [each for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    _block_gradients(what, [*inputs, *local], pytree.tree_leaves(made), changed)
    return made


class _NoGradient(torch.autograd.Function):
    """Joins what a user's function has written to its inputs, so that `backward()` raises."""

    @staticmethod
    def forward(ctx: Any, what: str, written: Tensor, *inputs: torch.Tensor) -> Tensor:
        ctx.what = what
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise NotImplementedError(
            f"no gradient flows through {ctx.what}, which ran on the procs; detach() its arguments "
            "or its result, or call it in a torch.autograd.Function that has its own backward"
        )


def _block_gradients(
    what: str, inputs: list[torch.Tensor], results: list[Any], changed: list[Tensor]
) -> None:
    """Tell autograd what a call has computed, so that no gradient is dropped in silence."""
    torch.autograd.graph.increment_version(changed)
    sources = [each for each in inputs if each.requires_grad]
    if not (sources and torch.is_grad_enabled()):
        return
    for tensor in (*results, *changed):
        if isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex()):
            is_parameter = tensor.requires_grad and tensor.is_leaf  # It has taken a step.
            if not is_parameter:
                _NoGradient.apply(what, tensor, *sources)


def _is_tensor(leaf: Any) -> bool:
    return type(leaf) is set and len(leaf) == 1 and isinstance(next(iter(leaf)), Layout)


def _has_no_values(result_spec: Any) -> bool:
    return all(leaf is None or _is_tensor(leaf) for leaf in pytree.tree_leaves(result_spec))


def _propagate_shapes(
    what: str, propagate: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, list[Tensor]]:
    """Return the spec of a call's result, and the arguments that it changes in place."""
    fakes: list[tuple[Tensor, torch.Tensor, int]] = []

    def to_fake(tensor: Tensor) -> torch.Tensor:
        fake = inference.fake(tensor.shard_ref.layout)
        fakes.append((tensor, fake, fake._version))
        return fake

    with no_mesh.activate(), inference.fake_mode():
        args, kwargs = pytree.tree_map_only(Tensor, to_fake, (args, kwargs))
        try:
            result = propagate(*args, **kwargs)
        except inference.NEEDS_VALUES as error:
            raise inference.DataDependentError(
                f"the propagate of {what} used {error.func}, which needs values that the "
                "controller does not have; give one that only makes tensors of the right shapes"
            ) from None
        result_spec = spec_of(result)
    return result_spec, [tensor for tensor, fake, version in fakes if fake._version != version]


def _signature(args: Any, kwargs: Any) -> object:
    """Return a key for arguments that are tensors and plain values, and None for any others."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
        return None
    described = (each.shard_ref.layout if type(each) is Tensor else repr(each) for each in leaves)
    return str(structure), Modes.current(), *described
