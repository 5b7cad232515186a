"""Runs the user's functions and endpoints on shards, and keeps their results distributed."""

# Much of torch has no annotations.
# mypy: allow-untyped-calls

import functools
import pkgutil
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree

from mesh_client.calls.future import Future, mapped
from mesh_client.calls.interface import Propagate, check_propagate
from mesh_client.calls.sender import EndpointSender
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.meshes.placement import ProcMeshInfo
from mesh_client.tensor import engine, inference, packing
from mesh_client.tensor.activation import active, no_mesh
from mesh_client.tensor.handle import Tensor, wrap
from mesh_client.tensor.layout import Layout
from mesh_client.tensor.lending import Loan, call_and_keep, run_in
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import Place, Ref, common_place, place_of
from mesh_client.value_mesh import ValueMesh
from mesh_server.transport import codec

_NO_LAYOUT = Layout.dense((), torch.uint8, "cpu")
_MAX_OUTLINES = 1024
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)

_rref_outlines: weakref.WeakKeyDictionary[EndpointSender, dict[object, Any]] = (
    weakref.WeakKeyDictionary()
)
"""The shapes that `rref` has learnt for each endpoint."""


class Remote:
    """A function that runs on each proc of a mesh, with shards for its distributed arguments.

    The mesh is that of those arguments or, if there are none, the active one.
    """

    def __init__(self, function: Callable[..., Any] | str, propagate: Propagate = None) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or its dotted name, not {function!r}")
        if isinstance(function, str):
            self.name, function = function, functools.partial(_call_by_name, function)
        else:
            functools.update_wrapper(self, function, updated=())
            self.name = getattr(function, "__qualname__", repr(function))
        self._function = function
        self._propagate = function if propagate == "mocked" else check_propagate(propagate)
        self._outlines: dict[object, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Issue the call, and return its result with the tensors in it distributed."""
        place, packed = pack_call(self, args, kwargs)
        if self._propagate == "inspect":
            place.issue(self.name, engine.drop_result, packed)
            return None

        def issue(result: Ref, changes: Sequence[Ref]) -> None:
            place.issue(self.name, engine.keep_result, packed, makes=[result], changes=changes)

        return _distributed(self.name, place, issue, self._propagate, self._outlines, args, kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Run it on every proc, and give what each returns."""
        place, packed = pack_call(self, args, kwargs)
        return place.ask(self.name, engine.call_function, packed)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Run it on the mesh's only proc. `ValueError` if it has more."""
        place, packed = pack_call(self, args, kwargs)
        if len(place.shape) != 1:
            raise ValueError(f"call_one needs one proc, but the mesh has {place.shape.extent}")
        answers = place.ask(self.name, engine.call_function, packed)
        return mapped(answers, lambda each: each.values()[0])

    def __reduce__(self) -> tuple[Any, ...]:
        """On a proc it is the plain function, so that one remote function can call another."""
        return _same, (self._function,)


def _same(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    found = pkgutil.resolve_name(name)
    return (found._function if isinstance(found, Remote) else found)(*args, **kwargs)


@overload
def remote(function: Callable[..., Any] | str, *, propagate: Propagate = None) -> Remote: ...
@overload
def remote(*, propagate: Propagate = None) -> Callable[[Callable[..., Any]], Remote]: ...
def remote(function: Any = None, *, propagate: Propagate = None) -> Any:
    """Make a function, or the one with a dotted name, run on the procs. Also a decorator.

    `propagate` gives the shapes of its result: a function of the same arguments that is run here
    on tensors without values, "mocked" for the function itself, or "inspect" for no result. With
    None each call waits for the shapes, and with "cached" the first with such arguments does.
    """
    if function is None:
        return functools.partial(Remote, propagate=check_propagate(propagate))
    return Remote(function, propagate)


def pack_call(function: Remote, args: Any, kwargs: Any) -> tuple[Place, list[bytes]]:
    """Return where a call runs, and a snapshot of it."""
    packed, refs = packing.pack((function, args, kwargs), f"the call of {function.name}")
    for ref in refs:
        ref.known = None
    place = common_place(refs, function.name) if refs else active.get()
    if place is None:
        raise RuntimeError(
            f"{function.name} has no distributed argument, and no mesh is active; "
            "call it under `with procs.activate():`"
        )
    return place, packed


def rref(sender: EndpointSender, propagate: Propagate, args: Any, kwargs: Any) -> Any:
    """Do the work of `Endpoint.rref`."""
    reach, name, what = sender.actors, sender.name, sender.title
    if sender.takes_port or propagate == "mocked":
        raise TypeError(f"rref takes neither a response port nor 'mocked', but {what} has one")
    sender.check_arguments(args, kwargs)
    address = reach.info
    place = place_of(
        ProcMesh(ProcMeshInfo(address.job, address.proc_mesh, address.procs, None), reach.shape)
    )
    loan = Loan(reach, place)
    with packing.reducing(loan.reduce):
        packed = codec.flatten(*codec.encode_call(args, kwargs))

    def issue(result: Ref, changes: Sequence[Ref]) -> None:
        call = place.stream.name, loan.id, name, issuing_line(), packed
        run_in(reach).call_settled(call_and_keep, *call)
        loan.settle(what, result, changes)

    if propagate == "inspect":
        propagate = _nothing
    outlines = _rref_outlines.setdefault(sender, {})
    return _distributed(what, place, issue, propagate, outlines, args, kwargs)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _distributed(
    what: str,
    place: Place,
    issue: Callable[[Ref, Sequence[Ref]], None],
    propagate: Propagate,
    outlines: dict[object, Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """Issue a call, and return its result. An outline has `{layout}` in the place of a tensor."""
    result = Ref(place, _NO_LAYOUT)
    if callable(propagate):
        outline, changes = _foresee(what, propagate, args, kwargs)
        issue(result, changes)
    else:
        issue(result, ())
        key = _signature(args, kwargs) if propagate == "cached" else None
        if key in outlines:
            outline = outlines[key]
        else:
            outline = place.ask(what, engine.outline, result.id).get().values()[0]
            if key and len(outlines) < _MAX_OUTLINES and _has_no_values(outline):
                outlines[key] = outline
    refs: list[Ref] = []

    def make(leaf: Any) -> Any:
        if not _is_tensor(leaf):
            return leaf
        refs.append(Ref(place, *leaf))
        return wrap(refs[-1])

    made = pytree.tree_map(make, outline)
    if refs:
        place.issue(what, engine.unpack, result.id, [ref.layout for ref in refs], makes=refs)
    else:
        place.issue(what, engine.confirm, result.id)
    return made


def _is_tensor(leaf: Any) -> bool:
    return type(leaf) is set and len(leaf) == 1 and isinstance(next(iter(leaf)), Layout)


def _has_no_values(outline: Any) -> bool:
    return all(leaf is None or _is_tensor(leaf) for leaf in pytree.tree_leaves(outline))


def _foresee(
    what: str, propagate: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, list[Ref]]:
    """Return the outline of a call's result, and the arguments that it changes in place."""
    fakes: list[tuple[Ref, torch.Tensor, int]] = []

    def stand_in(tensor: Tensor) -> torch.Tensor:
        fake = inference.fake(tensor._ref.layout)
        fakes.append((tensor._ref, fake, fake._version))
        return fake

    with no_mesh.activate(), inference.faking():
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, (args, kwargs))
        try:
            result = propagate(*args, **kwargs)
        except (
            fake_tensor.DataDependentOutputException,
            fake_tensor.DynamicOutputShapeException,
        ) as error:
            raise inference.DataDependentError(
                f"the propagate of {what} used {error.func}, which needs values that the "
                "controller does not have; give one that only makes tensors of the right shapes"
            ) from None
        outline = pytree.tree_map_only(torch.Tensor, lambda each: {Layout.of(each)}, result)
    return outline, [ref for ref, fake, version in fakes if fake._version != version]


def _signature(args: Any, kwargs: Any) -> object:
    """Return a key for arguments that are tensors and plain values, and None for any others."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if not all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in leaves):
        return None
    described = (each._ref.layout if type(each) is Tensor else repr(each) for each in leaves)
    return str(structure), *described
