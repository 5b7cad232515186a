"""The controller's stand-in for a tensor on each proc, and the operators on it."""

# Much of torch has no annotations.
# mypy: allow-untyped-calls

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor import collectives, engine, packing, splitting
from mesh_client.tensor.inference import LACKS_GPU, Operator, Plan, infer, stand_in_device
from mesh_client.tensor.layout import META, Layout
from mesh_client.tensor.lending import DistributedTensorError
from mesh_client.tensor.source_lines import is_recomputing, issuing_line
from mesh_client.tensor.stream import Place, Ref, common_place, place_of
from mesh_server.model.shape import Selection

aten = torch.ops.aten

_SCALAR_READS = frozenset({aten._local_scalar_dense.default, aten.item.default})
_ONLY_PROCS_KNOW = _SCALAR_READS | {aten.is_set_to.default}  # Layouts do not say what is shared.
_MAX_PLANS = 1 << 14
_NUMBERS = frozenset({int, float, bool, complex})
_CPU = torch.device("cpu")
_DATA: Any = torch._C.TensorBase.__dict__["data"]

_operators: dict[object, Operator] = {}
_plans: dict[tuple[object, ...], Plan] = {}


class Tensor(torch.Tensor):
    """A tensor with one shard on each proc of `mesh`. `shape` and `dtype` are those of a shard."""

    _ref: Ref

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch(function, args, kwargs or {}, None)

    @property
    def mesh(self) -> ProcMesh:
        """The procs that hold its shards."""
        return self._ref.place.procs

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Where the shards are. Any CUDA device stands for each proc's own GPU."""
        return torch.device(self._ref.layout.device)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        """Whether the shards are on GPUs."""
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Whether the shards have no values."""
        return self.device == META

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Convert each shard, as `torch.Tensor.to` does."""
        named = {name: stand_in_device(value) for name, value in kwargs.items()}
        return super().to(*map(stand_in_device, args), **named)

    def cuda(self, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """Copy each shard to its proc's own GPU."""
        return self.to("cuda", non_blocking=non_blocking, **kwargs)

    def reduce(
        self, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
    ) -> "Tensor":
        """Combine the shards along mesh dimensions, and give each of those procs the result.

        `reduction` is "sum", "avg", "product", "min", "max" or "stack". With `scatter`, the first
        dimension has one row for each of those procs, and each gets the reduction of its own.
        """
        labels = collectives.dimensions(self._ref.place, dims)
        result: Tensor = _Reduce.apply(self, labels, reduction, scatter)
        return result

    def reduce_(
        self, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
    ) -> "Tensor":
        """Do as `reduce`, in place. `ValueError` if that would change the shape."""
        if (reduction == "stack") != bool(scatter):
            raise ValueError(f"{reduction!r} with {scatter=} changes the shape; use reduce")
        self.copy_(self.reduce(dims, reduction, scatter))
        return self

    def slice_mesh(self, /, **coordinates: Selection) -> "Tensor":
        """Return the shards on `mesh.slice(**coordinates)`, which share their memory."""
        place = self._ref.place
        result: Tensor = _Narrow.apply(self, place.view(place.shape.select(**coordinates)))
        return result

    def to_mesh(self, mesh: ProcMesh) -> "Tensor":
        """Copy the shards to other procs, repeating them along dimensions that only `mesh` has.

        Procs are paired by their coordinates or, if the labels differ, in rank order.
        """
        result: Tensor = _Move.apply(self, place_of(mesh))
        return result

    def tolist(self) -> Any:
        """Wait for the values, which must be the same on every proc."""
        place = self._ref.place
        return _agreed("tolist()", place, "aten.alias.default", [{self._ref.id}], {})

    def numpy(self, *, force: bool = False) -> NoReturn:
        """Refuse, since the values are on the procs."""
        raise RuntimeError("a distributed tensor has no values here; use fetch_shard to get one")

    @property
    def data(self) -> torch.Tensor:
        """The same shards outside autograd. Assigning to it replaces them."""
        data: torch.Tensor = _DATA.__get__(self)
        return data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            other = dispatch(aten.clone.default, (other,), {}, self._ref.place)
        assert isinstance(other, Tensor)
        ref = collectives.narrow(other._ref, other._ref.place)
        _DATA.__set__(self, other)
        self._ref = ref

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        attributes = {name: value for name, value in vars(self).items() if name != "_ref"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if reduce := packing.reducer.get():
            return reduce(self._ref)
        raise DistributedTensorError

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Tensor({self._ref.layout}, mesh={self._ref.place.shape.extent})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else format(repr(self), spec)


def wrap(ref: Ref) -> Tensor:
    """Return the tensor that stands for `ref`."""
    layout = ref.layout
    tensor: Tensor = torch.Tensor._make_wrapper_subclass(
        Tensor,
        layout.shape,
        layout.strides,
        layout.offset,
        dtype=layout.dtype,
        device=_CPU if layout.device == "cpu" else stand_in_device(layout.device),
        storage_size=layout.capacity,
    )
    tensor._ref = ref
    if layout.is_conj or layout.is_neg:
        layout.mark(tensor)
    return tensor


def dispatch(function: Any, args: Any, kwargs: dict[str, Any], place: Place | None) -> Any:
    """Issue an operator where its tensors are or, if it has no distributed one, at `place`."""
    operator = _operators.get(function) or _operators.setdefault(function, Operator(function))
    if kwargs and LACKS_GPU and kwargs.get("device") == META:
        kwargs = {**kwargs, "device": torch.device("cuda", 0)}
    if operator.is_random and is_recomputing() and operator.draws(args, kwargs):
        raise NotImplementedError(
            f"checkpoint cannot repeat the numbers that {operator.name} drew on the procs, so the "
            "gradients would be wrong; draw them outside it, or call it in a @remote function"
        )
    if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        # torch gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(False):
            return dispatch(function, args, kwargs, place)
    key: list[object] = [operator, torch.get_default_dtype(), *kwargs]
    tensors: list[Any] = []
    sent = _scan(args, key, tensors, operator.ignores_numbers)
    named = kwargs and dict(zip(kwargs, _scan(kwargs.values(), key, tensors, False), strict=True))
    refs = [each._ref for each in tensors if type(each) is Tensor]
    if refs or place is None:
        place = common_place(refs, operator.name)
    plan = _plans.get(signature := tuple(key))
    if plan is None:
        if function in _SCALAR_READS and refs[0].known is not None:
            with torch._C._DisableTorchDispatch():
                return refs[0].known.item()
        if function is splitting.BY_TENSOR:
            return function.decompose(*args, **kwargs)
        plan = None if function in _ONLY_PROCS_KNOW else _plan(function, operator, args, kwargs)
        if plan is None:
            what = "item()" if function in _SCALAR_READS else operator.name
            return _agreed(what, place, operator.name, sent, named)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[signature] = plan
    changed = [_writable(tensors[at], operator) for at in plan.written]
    for ref in refs:
        if ref.known is not None:
            _follow(ref, function, args, kwargs)
    if operator.returns_nothing and not changed:
        place.issue(operator.name, engine.verify, operator.name, issuing_line(), sent, named)
        return None
    if not tensors and operator.takes_dtype and (layout := plan.results[0][0]):
        named = {**named, "dtype": layout.dtype}  # The procs may have another default.
    made, leaves = [], []
    for layout, argument, constant in plan.results:
        if layout:
            ref = Ref(place, layout)
            made.append(ref.id)
            leaves.append(wrap(ref))
        else:
            leaves.append(constant if argument is None else tensors[argument])
    if made or changed:
        work = plan.kernel, sent, named
        command = operator.name, place.shape, issuing_line(), made, changed, engine.operate, work
        place.stream.issue(command)
    for at, layout in plan.reshaped:
        _reshape(tensors[at], layout)
    return leaves[0] if plan.structure is None else pytree.tree_unflatten(leaves, plan.structure)


def _scan(values: Iterable[Any], key: list[Any], tensors: list[Any], loose: bool) -> list[Any]:
    """Return the values as the engine takes them, adding to a plan's key and to the tensors."""
    sent = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value._ref.layout)
            value = {value._ref.id}
        elif kind in _NUMBERS:
            key.append(kind if loose else (kind, value))
        elif kind is list or kind is tuple or kind is torch.Size:
            key.append(len(value))
            value = _scan(value, key, tensors, loose)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(Layout.of(value))
            with torch._C._DisableTorchDispatch():
                value = value.detach().clone()
        elif kind is torch.Generator:
            key.append(kind)
            value = _offshoot(value)
        elif isinstance(value, torch.UntypedStorage):
            raise NotImplementedError("a distributed tensor cannot take a storage of this proc")
        else:
            key.append(value)
        sent.append(value)
    return sent


def _offshoot(generator: torch.Generator) -> torch.Generator:
    """Return a generator for one operator, seeded from one that stays on the controller."""
    with torch._C._DisableTorchDispatch():
        seed = torch.randint(1 << 62, (), generator=generator, device=generator.device).item()
    return torch.Generator(generator.device.type).manual_seed(int(seed))


def _plan(function: Any, operator: Operator, args: Any, kwargs: Any) -> Plan | None:
    def layout_of(tensor: torch.Tensor) -> Layout:
        return tensor._ref.layout if isinstance(tensor, Tensor) else Layout.of(tensor)

    return infer(function, operator, args, kwargs, layout_of)


def _writable(tensor: torch.Tensor, operator: Operator) -> int:
    if not isinstance(tensor, Tensor):
        raise RuntimeError(
            f"{operator.name} would write distributed values into a local tensor; "
            "make that tensor under activate(), or use fetch_shard"
        )
    return tensor._ref.id


def _follow(ref: Ref, function: Any, args: Any, kwargs: Any) -> None:
    """Keep up with a counter, such as an optimizer's step, so that reading it does not wait."""
    if function is aten.add_.Tensor and type(args[1]) in _NUMBERS:
        with torch._C._DisableTorchDispatch():
            function(ref.known, args[1], **kwargs)
    else:
        ref.known = None


def _reshape(tensor: Tensor, layout: Layout) -> None:
    """Change the stand-in as an operator such as `t_` or `resize_` changes the shards."""
    tensor._ref.layout = layout
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._PreserveDispatchKeyGuard(),
    ):
        torch._C._set_meta_in_tls_dispatch_include(True)
        aten.as_strided_.default(tensor, (0,), (1,), 0)
        aten.resize_.default(tensor, (layout.capacity // layout.dtype.itemsize,))
        aten.as_strided_.default(tensor, layout.shape, layout.strides, layout.offset)


def _plain_value(worker: engine.Engine, name: str, args: list[Any], kwargs: Any) -> Any:
    value = engine.call_operator(worker, name, args, kwargs)
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _agreed(what: str, place: Place, name: str, args: list[Any], kwargs: Any) -> Any:
    """Wait for an operator's plain value, which must be the same on every proc."""
    (origin, first), *others = place.ask(what, _plain_value, name, args, kwargs).get()
    for point, value in others:
        if value != first and repr(value) != repr(first):  # NaN is not equal to itself.
            raise RuntimeError(
                f"{what} has no single value: it is {first!r:.80} at {origin} and {value!r:.80} at "
                f"{point}; use fetch_shard to get one proc's, or reduce first"
            )
    return first


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dims: tuple[str, ...], kind: str, scatter: bool) -> Any:
        ctx.how = dims, kind, scatter
        return wrap(collectives.reduce(tensor._ref, dims, kind, scatter))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        dims, kind, scatter = ctx.how
        if kind not in ("sum", "avg", "stack"):
            raise NotImplementedError(f"reduce with {kind!r} has no gradient; use 'stack' first")
        result = gradient.reduce(dims, "stack" if scatter else "sum", scatter=kind == "stack")
        count = math.prod(gradient.mesh.extent[dim] for dim in dims)
        return result / count if kind == "avg" else result, None, None, None


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, place: Place) -> Any:
        ctx.source = tensor._ref.place
        twin: Any = tensor.detach()  # With one version counter, autograd notices either's changes.
        twin._ref = collectives.narrow(tensor._ref, place)
        return twin

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        options = {"dtype": gradient.dtype, "device": gradient.device}
        whole = dispatch(aten.zeros.default, (gradient.shape,), options, ctx.source)
        wrap(collectives.narrow(whole._ref, gradient._ref.place)).copy_(gradient)
        return whole, None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, place: Place) -> Any:
        ctx.source = tensor._ref.place
        return wrap(collectives.move(tensor._ref, place))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        target = gradient._ref.place
        if len(target.shape) > len(ctx.source.shape):
            matched = collectives.matching(ctx.source, target) or ()
            repeated = [dim for dim in target.shape.extent if dim not in matched]
            gradient = gradient.reduce(repeated).slice_mesh(**dict.fromkeys(repeated, 0))
        return _Move.apply(gradient, ctx.source), None
