"""The controller's side of collectives and moves: checks them, and issues them."""

import math
from collections.abc import Sequence

from mesh_client.tensor import engine, groups
from mesh_client.tensor.layout import Layout
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import Ref, TensorMesh, new_id


def dimensions(mesh: TensorMesh, dims: str | Sequence[str]) -> tuple[str, ...]:
    """Return the labels that `dims` names, which are all of them if it is empty."""
    extent = mesh.shape.extent
    labels = (dims,) if isinstance(dims, str) else tuple(dims) or tuple(extent)
    for label in labels:
        if label not in extent:
            raise KeyError(f"{extent} has no dimension {label!r}")
    if len(set(labels)) != len(labels):
        raise ValueError(f"{labels} names a dimension twice")
    return labels


def reduce(ref: Ref, dims: tuple[str, ...], kind: str, scatter: bool) -> Ref:
    """Issue a collective along `dims`."""
    mesh = ref.mesh
    size = math.prod(mesh.shape.extent[dim] for dim in dims)
    result = Ref(mesh, _result_layout(ref.layout, size, kind, scatter))
    peers = mesh.stream.peers()
    reduction = groups.Reduction(
        new_id(), issuing_line(), peers, mesh.shape, dims, kind, scatter, result.layout
    )
    mesh.issue("reduce", groups.reduce, ref.id, reduction, makes=[result])
    return result


def _result_layout(layout: Layout, size: int, kind: str, scatter: bool) -> Layout:
    shape, dtype = layout.shape, layout.dtype
    if kind not in groups.REDUCTIONS:
        raise ValueError(f"the reduction must be one of {groups.REDUCTIONS}, not {kind!r}")
    if kind == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"'avg' needs a floating-point tensor, not {dtype}")
    if kind in ("product", "min", "max") and dtype.is_complex:
        raise TypeError(f"{kind!r} needs a real tensor, not {dtype}")
    if scatter and shape[:1] != (size,):
        raise ValueError(
            f"scatter=True gives one row to each of {size} procs, so the first dimension must "
            f"be {size}, but the shape is {shape}"
        )
    shape = shape[1:] if scatter else shape
    return Layout.dense((size, *shape) if kind == "stack" else shape, dtype, layout.device)


def narrow(ref: Ref, mesh: TensorMesh) -> Ref:
    """Return the shards on some of a tensor's procs, sharing their memory."""
    result, ref.known_value = Ref(mesh, ref.layout), None
    mesh.issue("slice_mesh", engine.alias, ref.id, makes=[result])
    return result


def paired_dimensions(source: TensorMesh, target: TensorMesh) -> tuple[str, ...] | None:
    """Return the dimensions by which a move pairs procs, or None if it goes by rank order."""
    ours, theirs = source.shape.extent, target.shape.extent
    long = tuple(dim for dim, size in ours.items() if size > 1)
    if all(theirs.get(dim) == ours[dim] for dim in long):
        return long
    if len(source.shape) == len(target.shape):
        return None
    raise ValueError(
        f"cannot move a tensor from {ours} to {theirs}: the target needs as many procs, or each "
        "of the source's dimensions; pick the senders with slice_mesh, or reduce first"
    )


def move(ref: Ref, target: TensorMesh) -> Ref:
    """Issue a copy to another mesh."""
    source, layout = ref.mesh, ref.layout
    plan = groups.Move(
        new_id(), issuing_line(), source.shape, target.shape, paired_dimensions(source, target)
    )
    senders, receivers = source.stream.peers(), target.stream.peers()
    result = Ref(target, Layout.dense(layout.shape, layout.dtype, layout.device))
    source.issue("to_mesh", groups.send, ref.id, plan, receivers)
    if source.stream is not target.stream:
        source.stream.flush()
    target.issue("to_mesh", groups.receive, plan, senders, result.layout, makes=[result])
    return result
