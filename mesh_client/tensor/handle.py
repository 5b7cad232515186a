"""`Tensor`, the controller's handle to a shard on each proc, and how its operators are sent."""

import copy
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor import checkpointing, collectives, engine, kernels
from mesh_client.tensor.actor_calls import DistributedTensorError
from mesh_client.tensor.inference import LACKS_GPU, OperatorSchema, Plan, fake_device, infer
from mesh_client.tensor.layout import META, Layout
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import Ref, TensorMesh, common_mesh, reducer, tensor_mesh_of
from mesh_server.model.shape import Selection
from mesh_server.transport import codec

aten = torch.ops.aten

_SCALAR_READS = frozenset({aten._local_scalar_dense.default, aten.item.default})
_ONLY_PROCS_KNOW = _SCALAR_READS | {aten.is_set_to.default}  # Layouts do not say what is shared.
_MAX_PLANS = 1 << 14
_NUMBERS = frozenset({int, float, bool, complex})
_CONSTANTS = frozenset(
    {type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
_CPU = torch.device("cpu")
_DATA: Any = torch._C.TensorBase.__dict__["data"]

_operators: dict[object, OperatorSchema] = {}
_plans: dict[tuple[object, ...], Plan] = {}


class Tensor(torch.Tensor):
    """A tensor with one shard on each proc of `mesh`. `shape` and `dtype` are those of a shard.

    Operators run on the procs, and the script does not wait for them until it asks for a value.

    Example:
        with procs.activate():
            total = torch.ones(3).reduce("gpus")
        print(inspect(total))
    """

    shard_ref: Ref

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return dispatch(function, args, kwargs or {}, None)

    @property
    def mesh(self) -> ProcMesh:
        """The procs that hold its shards."""
        return self.shard_ref.mesh.procs

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """Where the shards are. Any CUDA device stands for each proc's own GPU."""
        return torch.device(self.shard_ref.layout.device)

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
        named = {name: fake_device(value) for name, value in kwargs.items()}
        return super().to(*map(fake_device, args), **named)

    def cuda(self, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        """Copy each shard to its proc's own GPU."""
        return self.to("cuda", non_blocking=non_blocking, **kwargs)

    def reduce(
        self, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
    ) -> "Tensor":
        """Combine the shards along mesh dimensions, and give each of those procs the result.

        Args:
            dims: One or several of the mesh's dimensions. An empty tuple means all of them.
            reduction: "sum", "avg", "product", "min", "max" or "stack".
            scatter: The shards have one row for each of those procs, which gets only that row.

        Raises:
            KeyError: The mesh has no such dimension.
            TypeError: The reduction does not suit the dtype.
            ValueError: The reduction is unknown, or `scatter` does not fit the shape.
        """
        labels = collectives.dimensions(self.shard_ref.mesh, dims)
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
        mesh = self.shard_ref.mesh
        result: Tensor = _Narrow.apply(self, mesh.view(mesh.shape.select(**coordinates)))
        result.shard_ref.whole = self.shard_ref.whole or (weakref.ref(self), self.grad_fn)
        return result

    def to_mesh(self, mesh: ProcMesh) -> "Tensor":
        """Copy the shards to other procs, repeating them along dimensions that only `mesh` has.

        Procs are paired by their coordinates or, if the labels differ, in rank order.

        Raises:
            ValueError: `mesh` has neither all of this tensor's dimensions nor as many procs.
        """
        result: Tensor = _Move.apply(self, tensor_mesh_of(mesh))
        return result

    def tolist(self) -> Any:
        """Wait for the values, which must be the same on every proc."""
        mesh = self.shard_ref.mesh
        return _common_value("tolist()", mesh, "aten.alias.default", [{self.shard_ref.id}], {})

    def numpy(self, *, force: bool = False) -> NoReturn:
        """Raise `RuntimeError`, since the values are on the procs."""
        raise RuntimeError("a distributed tensor has no values here; use fetch_shard to get one")

    @property
    def data(self) -> torch.Tensor:
        """The same shards outside autograd. Assigning to it replaces them."""
        data: torch.Tensor = _DATA.__get__(self)
        return data

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            other = dispatch(aten.clone.default, (other,), {}, self.shard_ref.mesh)
        assert isinstance(other, Tensor)
        ref = collectives.narrow(other.shard_ref, other.shard_ref.mesh)
        _DATA.__set__(self, other)
        self.shard_ref = ref

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        attributes = {name: value for name, value in vars(self).items() if name != "shard_ref"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if reduce := reducer.get():
            return reduce(self)
        raise DistributedTensorError

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Tensor({self.shard_ref.layout}, mesh={self.shard_ref.mesh.shape.extent})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else format(repr(self), spec)


def never_compile(function: Any) -> None:
    """Keep `torch.compile` from tracing a function and what it calls, at no cost to a call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # noqa: SLF001 (torch's own)
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # noqa: SLF001


never_compile(Tensor.__torch_dispatch__)


def wrap(ref: Ref) -> Tensor:
    """Return a new `Tensor` for the shards that `ref` names."""
    layout = ref.layout
    tensor: Tensor = torch.Tensor._make_wrapper_subclass(
        Tensor,
        layout.shape,
        layout.strides,
        layout.offset,
        dtype=layout.dtype,
        device=_CPU if layout.device == "cpu" else fake_device(layout.device),
        storage_size=layout.capacity,
    )
    tensor.shard_ref = ref
    if layout.is_conj or layout.is_neg:
        layout.set_flags(tensor)
    return tensor


def dispatch(function: Any, args: Any, kwargs: dict[str, Any], mesh: TensorMesh | None) -> Any:
    """Issue an operator where its tensors are or, if it has no distributed one, at `mesh`."""
    operator = _operators.get(function) or _operators.setdefault(function, OperatorSchema(function))
    if kwargs and LACKS_GPU and kwargs.get("device") == META:
        kwargs = {**kwargs, "device": torch.device("cuda", 0)}
    if operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
        # torch gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(False):
            return dispatch(function, args, kwargs, mesh)
    key: list[object] = [operator, torch.get_default_dtype(), *kwargs]
    tensors: list[Any] = []
    sent = _encode_arguments(args, key, tensors, operator.ignores_numbers)
    named = kwargs and dict(
        zip(kwargs, _encode_arguments(kwargs.values(), key, tensors, False), strict=True)
    )
    refs = [each.shard_ref for each in tensors if type(each) is Tensor]
    if refs or mesh is None:
        mesh = common_mesh(refs, operator.name)
    if operator.is_random and operator.draws(args, kwargs):
        checkpointing.check_draw(mesh, operator.name)
    plan = _plans.get(signature := tuple(key))
    if plan is None:
        if function in _SCALAR_READS and refs[0].known_value is not None:
            with torch._C._DisableTorchDispatch():
                return refs[0].known_value.item()
        if function is kernels.SPLIT_BY_TENSOR:
            return function.decompose(*args, **kwargs)
        if function is kernels.CAN_SET_DATA:
            return kernels.can_set_data(*args)
        if function not in _ONLY_PROCS_KNOW:
            plan = infer(function, operator, args, kwargs, _layout_of)
        if plan is None:
            what = "item()" if function in _SCALAR_READS else operator.name
            return _common_value(what, mesh, operator.name, sent, named)
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[signature] = plan
    changed = [_writable(tensors[at], operator) for at in plan.written]
    for ref in refs:
        if ref.known_value is not None:
            _update_known_value(ref, function, args, kwargs)
        if ref.whole and torch.is_grad_enabled() and function is not aten.detach.default:
            _check_slice(ref, ref.id in changed, tensors)
    if operator.returns_nothing and not changed:
        mesh.issue(operator.name, engine.run_check, operator.name, issuing_line(), sent, named)
        return None
    if not tensors and operator.takes_dtype and (layout := plan.results[0][0]):
        named = {**named, "dtype": layout.dtype}  # The procs may have another default.
    made, leaves = [], []
    for layout, argument, constant in plan.results:
        if layout:
            ref = Ref(mesh, layout)
            if operator.is_view and refs:
                ref.whole = refs[0].whole if function is not aten.detach.default else None
            made.append(ref.id)
            leaves.append(wrap(ref))
        else:
            leaves.append(constant if argument is None else tensors[argument])
    if made or changed:
        work = plan.call, sent, named
        line, run = issuing_line(), engine.run_operator
        mesh.stream.issue((operator.name, mesh.shape, line, made, changed, run, work))
    for at, layout in plan.reshaped:
        _reshape(tensors[at], layout)
    return leaves[0] if plan.structure is None else pytree.tree_unflatten(leaves, plan.structure)


def _encode_arguments(
    values: Iterable[Any], key: list[Any], tensors: list[Any], loose: bool
) -> list[Any]:
    """Return arguments as the engine takes them. Also append to a plan's `key` and to `tensors`.

    With `loose`, the key gets only the types of numbers, and not their values.
    """
    sent = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            tensors.append(value)
            key.append(value.shard_ref.layout)
            value = {value.shard_ref.id}
        elif kind in _NUMBERS:
            key.append(kind if loose else (kind, value))
        elif kind is list or kind is tuple or kind is torch.Size:
            key.append(len(value))
            value = _encode_arguments(value, key, tensors, loose)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append(Layout.of(value))
            with torch._C._DisableTorchDispatch():
                is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
                value = value.detach().clone() if is_plain else _packed(value.detach())
        elif kind is torch.Generator:
            key.append(kind)
            value = _packed(_derive_generator(value))
        elif isinstance(value, torch.UntypedStorage):
            raise NotImplementedError("a distributed tensor cannot take a storage of this proc")
        else:
            key.append(value)
            value = value if kind in _CONSTANTS else _packed(value)
        sent.append(value)
    return sent


def _packed(value: object) -> engine.Packed:
    """Pickle an argument on its own, so that a failure at either end costs only its operator."""
    return engine.Packed(codec.flatten(*codec.encode(value, "an operator's argument")))


def _derive_generator(generator: torch.Generator) -> torch.Generator:
    """Return a generator for one operator, seeded from one that stays on the controller."""
    with torch._C._DisableTorchDispatch():
        seed = torch.randint(1 << 62, (), generator=generator, device=generator.device).item()
    return torch.Generator(generator.device.type).manual_seed(int(seed))


def _layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shard_ref.layout if isinstance(tensor, Tensor) else Layout.of(tensor)


def _writable(tensor: torch.Tensor, operator: OperatorSchema) -> int:
    if not isinstance(tensor, Tensor):
        raise RuntimeError(
            f"{operator.name} would write distributed values into a local tensor; "
            "make that tensor under activate(), or use fetch_shard"
        )
    return tensor.shard_ref.id


def _check_slice(ref: Ref, is_written: bool, tensors: list[torch.Tensor]) -> None:
    """Refuse what would give wrong gradients: autograd does not know that a slice is a view."""
    assert ref.whole
    whole, grad_fn = ref.whole[0](), ref.whole[1]
    if (is_written and any(each.requires_grad for each in tensors)) or (
        whole is not None and whole.grad_fn is not grad_fn
    ):
        raise RuntimeError(
            "gradients cannot flow through an in-place change to a slice_mesh view, or to the "
            "tensor that it views; clone() the view first, or make the change under torch.no_grad()"
        )


def _update_known_value(ref: Ref, function: Any, args: Any, kwargs: Any) -> None:
    """Track a counter, such as an optimizer's step, so that reading it does not wait."""
    if function is aten.add_.Tensor and type(args[1]) in _NUMBERS:
        with torch._C._DisableTorchDispatch():
            function(ref.known_value, args[1], **kwargs)
    else:
        ref.known_value = None


def _reshape(tensor: Tensor, layout: Layout) -> None:
    """Change the handle as an operator such as `t_` or `resize_` changes the shards."""
    tensor.shard_ref.layout = layout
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


def _common_value(what: str, mesh: TensorMesh, name: str, args: list[Any], kwargs: Any) -> Any:
    """Wait for an operator's plain value, which must be the same on every proc."""
    (origin, first), *others = mesh.ask(what, _plain_value, name, args, kwargs).get()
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
        return wrap(collectives.reduce(tensor.shard_ref, dims, kind, scatter))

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
    def forward(ctx: Any, tensor: Tensor, mesh: TensorMesh) -> Any:
        ctx.source = tensor.shard_ref.mesh
        twin: Any = tensor.detach()  # With one version counter, autograd notices either's changes.
        twin.shard_ref = collectives.narrow(tensor.shard_ref, mesh)
        return twin

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        options = {"dtype": gradient.dtype, "device": gradient.device}
        whole = dispatch(aten.zeros.default, (gradient.shape,), options, ctx.source)
        wrap(collectives.narrow(whole.shard_ref, gradient.shard_ref.mesh)).copy_(gradient)
        return whole, None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, mesh: TensorMesh) -> Any:
        ctx.source = tensor.shard_ref.mesh
        return wrap(collectives.move(tensor.shard_ref, mesh))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        target = gradient.shard_ref.mesh
        if len(target.shape) > len(ctx.source.shape):
            matched = collectives.paired_dimensions(ctx.source, target) or ()
            repeated = [dim for dim in target.shape.extent if dim not in matched]
            gradient = gradient.reduce(repeated).slice_mesh(**dict.fromkeys(repeated, 0))
        return _Move.apply(gradient, ctx.source), None
