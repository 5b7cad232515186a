"""Keeps a `DTensor` from being taken for the shard of another rank.

A `DTensor` is one rank's shard and a `DeviceMesh`, which holds that rank's coordinates and the
names of its process groups. So a mesh travels with its origin, and is refused by a process that
has another rank or other groups. A process with no process group, such as the script, may hold one
and pass it on. If it joins a group later, the mesh is checked when it is next used.
"""

import copyreg
import functools
from typing import Any

MODULE = "torch.distributed.device_mesh"
"""Where torch defines `DeviceMesh`."""

_ORIGIN = "_sent_from"
_NEW: Any = vars(copyreg)["__newobj__"]

Origin = tuple[int | None, list[list[int] | None]]
"""A process's rank, and the members of its process group along each dimension of a mesh."""


def reduce(mesh: Any) -> tuple[Any, ...]:
    """Return what `Pickler.reducer_override` should for a `DeviceMesh`."""
    state = mesh.__getstate__()
    origin = vars(mesh).get(_ORIGIN) or (state.get("_rank"), _members(state))
    return _NEW, (mesh.__class__,), (state, origin), None, None, _arrive


def _members(state: dict[str, Any]) -> list[list[int] | None]:
    import torch.distributed as dist

    c10d: Any = dist.distributed_c10d

    def members(name: Any) -> list[int] | None:
        try:
            return dist.get_process_group_ranks(c10d._resolve_process_group(name))
        except (RuntimeError, KeyError, ValueError):  # This process has no such group.
            return None

    return list(map(members, state.get("_dim_group_names", ())))


def _arrive(mesh: Any, sent: tuple[dict[str, Any], Origin]) -> None:
    import torch.distributed as dist

    state, origin = sent
    if dist.is_initialized():
        _check(state, origin)
        mesh.__setstate__(state)
    else:
        vars(mesh).update(state, _pg_registry={}, **{_ORIGIN: origin})
        mesh.__class__ = _unchecked(mesh.__class__)


def _check(state: dict[str, Any], origin: Origin) -> None:
    import torch.distributed as dist

    rank, groups = origin
    if rank is not None and rank != dist.get_rank():
        mismatch = f"from rank {rank} has reached rank {dist.get_rank()}"
    elif groups != (own := _members(state)):
        mismatch = f"for process groups of the ranks {groups} has reached a process with {own}"
    else:
        return
    raise RuntimeError(
        f"a DTensor or DeviceMesh {mismatch}, where it would give wrong values. Send "
        "tensor.full_tensor() or tensor.to_local(), or use per_rank to give each rank of an equal "
        "mesh its own shard"
    )


@functools.cache
def _unchecked(kind: Any) -> type:
    """Return the class of a mesh that has arrived before its process had a process group."""
    import torch.distributed as dist

    class Unchecked(kind):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return kind
            if dist.is_initialized() and not name.startswith("__"):
                state: Any = vars(self)
                _check(state, state[_ORIGIN])
                self.__class__ = kind
                del state[_ORIGIN]
                self.__setstate__(dict(state))
            return object.__getattribute__(self, name)

        def __getstate__(self) -> dict[str, Any]:
            return {key: value for key, value in kind.__getstate__(self).items() if key != _ORIGIN}

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return _NEW, (kind,), self.__getstate__()

    return Unchecked
