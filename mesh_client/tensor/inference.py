"""Infers the layouts of an operator's results without running it, with torch's fake tensors."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from mesh_client.tensor.corrections import corrected
from mesh_client.tensor.engine import OperatorCall
from mesh_client.tensor.layout import META, Layout

LACKS_GPU = not torch.cuda.is_available()
"""If so, torch's C++ side is told that CUDA tensors are on "meta", for which it needs no GPU."""

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
NEEDS_VALUES = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
_lock = threading.RLock()


class DataDependentError(RuntimeError):
    """The shape of a result depends on values, which the controller does not have."""


class OperatorSchema:
    """The facts about an operator that `dispatch` needs, read once from its schema."""

    def __init__(self, function: Any) -> None:
        schema = function._schema
        self.name = str(function)
        custom = torch._library.custom_ops._maybe_get_opdef(function)
        self.path = f"{custom._init_fn.__module__}:{self.name}" if custom else self.name
        """Its name, after that of the module which a proc must import to register it."""
        self.is_pointwise = torch.Tag.pointwise in function.tags
        self.is_foreach = "._foreach_" in self.name
        self.ignores_numbers = self.is_pointwise or self.is_foreach
        """Whether the types of its numbers decide its results' layouts, and not their values."""
        self.returns_tensors = any("Tensor" in str(each.type) for each in schema.returns)
        self.returns_nothing = not schema.returns
        self.is_view = function.is_view
        self.is_composite = function.has_kernel_for_dispatch_key(COMPOSITE)
        """Whether torch builds it of others. Only inference mode lets such an operator through."""
        self.is_random = torch.Tag.nondeterministic_seeded in function.tags
        self._dropout_arguments = [
            (index, each.name, each.default_value)
            for index, each in enumerate(schema.arguments)
            if each.name in ("dropout", "dropout_p", "train", "training")
        ]
        names = [each.name for each in schema.arguments]
        is_strided = self.name.startswith("aten.as_strided")
        self._offset_at = names.index("storage_offset") if is_strided else None
        self.takes_dtype = any(
            each.name == "dtype" and each.kwarg_only for each in schema.arguments
        )
        self.written = [
            (index, each.name)
            for index, each in enumerate(schema.arguments)
            if (each.alias_info and each.alias_info.is_write)
            or (each.name.startswith("running_") and "backward" not in self.name)
        ]

    def addresses_storage(self, args: Any, kwargs: Any) -> bool:
        """Whether it is given a position in the storage of its first argument."""
        if self._offset_at is None:
            return False
        at = self._offset_at
        return (args[at] if at < len(args) else kwargs.get("storage_offset")) is not None

    def draws(self, args: Any, kwargs: Any) -> bool:
        """Whether a random operator draws numbers, which attention without dropout does not."""
        return all(
            args[at] if at < len(args) else kwargs.get(name, default)
            for at, name, default in self._dropout_arguments
        )


class Plan(NamedTuple):
    """What an operator does to arguments of certain layouts. Indices count only the tensors."""

    call: OperatorCall
    results: list[tuple[Layout | None, int | None, Any]]
    """For each leaf of the result: a new tensor's layout, an argument's index, or a constant."""
    structure: Any
    """How the leaves nest, or None if the result is one leaf."""
    written: list[int]
    reshaped: list[tuple[int, Layout]]
    """The arguments whose layouts it changes, with their new layouts."""


@functools.cache
def _shared_fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False
    return mode


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Filter out the shape errors that torch logs, since it raises them too."""
    return not record.exc_info


@contextlib.contextmanager
def fake_mode() -> Iterator[None]:
    """Within the block, torch makes tensors that have no values."""
    with _lock, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        fake_tensor.log.addFilter(_has_no_traceback)
        try:
            with _shared_fake_mode():
                yield
        finally:
            fake_tensor.log.removeFilter(_has_no_traceback)


def fake_device(value: Any) -> Any:
    """Map a CUDA device to the one that the controller uses for it. Leave other values alone."""
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return META if LACKS_GPU else torch.device("cuda", 0)
    return value


def fake(layout: Layout) -> torch.Tensor:
    """Return a tensor without values. Call it in `fake_mode`."""
    with _disable_current_modes():
        meta = layout.empty("meta").detach()
        device = torch.device(fake_device(layout.device))
        tensor = fake_tensor.FakeTensor(_shared_fake_mode(), meta, device)
    return layout.set_flags(tensor)


def infer(
    function: Any,
    operator: OperatorSchema,
    args: Any,
    kwargs: Any,
    layout_of: Callable[[Any], Layout],
) -> Plan | None:
    """Return the plan, or None if the result is a plain value that only the procs can give."""
    fakes: list[torch.Tensor] = []

    def to_fake(tensor: torch.Tensor) -> torch.Tensor:
        fakes.append(fake(layout_of(tensor)))
        return fakes[-1]

    with fake_mode():
        args, kwargs = pytree.tree_map_only(torch.Tensor, to_fake, (args, kwargs))
        kwargs = pytree.tree_map_only(torch.device, fake_device, kwargs)
        before = list(map(Layout.of, fakes))
        offset = before[0].offset if operator.addresses_storage(args, kwargs) else None
        try:
            result = corrected(function, args, kwargs, function(*args, **kwargs))
        except NEEDS_VALUES:
            if not operator.returns_tensors:
                return None
            raise DataDependentError(
                f"the shape that {operator.name} gives depends on the data, which the controller "
                "does not have; use a form with a fixed shape such as torch.where, call it in a "
                "@remote function, or fetch_shard the tensor first"
            ) from None
        except fake_tensor.UnsupportedOperatorException:
            raise NotImplementedError(
                f"torch cannot tell the shape of {operator.name} without running it; "
                "call it in a @remote function"
            ) from None
        targets = [args[at] if at < len(args) else kwargs.get(key) for at, key in operator.written]
        changed = set(map(id, pytree.tree_leaves(targets)))
        given = {id(each): at for at, each in enumerate(fakes)}
        written = {key: at for key, at in given.items() if key in changed}
        after = {at: Layout.of(fakes[at]) for at in written.values()}
        leaves, structure = pytree.tree_flatten(result)
        # An operator such as `to` or `dropout` may give back the very tensor that it was given.
        results = [_describe(leaf, given if operator.is_composite else written) for leaf in leaves]
    layouts = tuple(layout for layout, _, _ in results)
    given_back = [each.dtype for each in (*layouts, *after.values()) if each]
    promotion = _promotion(operator, args, kwargs, given_back)
    return Plan(
        OperatorCall(operator.path, layouts if any(layouts) else (), offset, *promotion),
        results,
        None if structure.is_leaf() else structure,
        list(after),
        [(at, layout) for at, layout in after.items() if layout != before[at]],
    )


def _promotion(
    operator: OperatorSchema, args: Any, kwargs: Any, results: list[torch.dtype]
) -> tuple[torch.dtype | None, bool]:
    """Return `default_dtype` and `converts` for an `OperatorCall`.

    The default matters where integers are promoted to it. A factory is given its dtype instead.
    """
    outs = {name for _, name in operator.written}
    leaves = pytree.tree_leaves((args, [kwargs[name] for name in kwargs.keys() - outs]))
    integral = [_is_integral(each.dtype) for each in leaves if isinstance(each, torch.Tensor)]
    if not (any(integral) if operator.is_foreach else all(integral)):
        return None, False
    default = torch.get_default_dtype()
    if not operator.name.startswith("aten."):  # A custom operator may do anything.
        return default, False
    has_dtype = operator.takes_dtype and (kwargs.get("dtype") or not integral)
    has_fraction = any(isinstance(each, float | complex) for each in leaves)
    if has_dtype or (not has_fraction and all(map(_is_integral, results))):
        return None, False
    is_comparison = results == [torch.bool] and len(integral) == 1
    is_plain = operator.is_pointwise and not (operator.is_composite or operator.written)
    return default, is_plain and (results == [default] or is_comparison)


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _describe(leaf: Any, returned: dict[int, int]) -> tuple[Layout | None, int | None, Any]:
    if not isinstance(leaf, torch.Tensor):
        return None, None, leaf
    return (
        (None, returned[id(leaf)], None) if id(leaf) in returned else (Layout.of(leaf), None, None)
    )
