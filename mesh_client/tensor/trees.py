"""`reduce`, `slice_mesh` and `to_mesh` for every distributed tensor in a list, tuple or dict."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from torch.utils import _pytree as pytree

from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor.handle import Tensor
from mesh_server.model.shape import Selection

T = TypeVar("T")


def reduce(
    tensors: T, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> T:
    """Return `tensors` with `Tensor.reduce` applied to each distributed tensor in it."""
    return _mapped(tensors, lambda each: each.reduce(dims, reduction, scatter))


def reduce_(
    tensors: T, dims: str | Sequence[str], reduction: str = "sum", scatter: bool = False
) -> T:
    """Do as `reduce`, in place."""
    return _mapped(tensors, lambda each: each.reduce_(dims, reduction, scatter))


def slice_mesh(tensors: T, /, **coordinates: Selection) -> T:
    """Return `tensors` with `Tensor.slice_mesh` applied to each distributed tensor in it."""
    return _mapped(tensors, lambda each: each.slice_mesh(**coordinates))


def to_mesh(tensors: T, mesh: ProcMesh) -> T:
    """Return `tensors` with `Tensor.to_mesh` applied to each distributed tensor in it."""
    return _mapped(tensors, lambda each: each.to_mesh(mesh))


def _mapped(tensors: T, method: Callable[[Tensor], Tensor]) -> T:
    """A tensor that appears twice, as tied weights do, is handled once."""
    distinct = {id(leaf): leaf for leaf in pytree.tree_leaves(tensors) if isinstance(leaf, Tensor)}
    results = {key: method(tensor) for key, tensor in distinct.items()}
    return cast(T, pytree.tree_map_only(Tensor, lambda each: results[id(each)], tensors))
