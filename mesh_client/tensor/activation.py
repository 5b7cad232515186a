"""Decides which mesh, if any, new tensors are made on."""

# Much of torch has no annotations.
# mypy: allow-untyped-calls

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tabulate
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor import collectives, engine
from mesh_client.tensor.handle import Tensor, aten, dispatch, wrap
from mesh_client.tensor.inference import LACKS_GPU
from mesh_client.tensor.layout import META, Layout
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import Place, Ref, place_of
from mesh_server.transport.codec import tensors as codec_tensors

active: contextvars.ContextVar[Place | None] = contextvars.ContextVar("mesh", default=None)
"""It belongs to a task, while torch's modes belong to a thread."""

_LIFT = aten.lift_fresh.default


class _Mode(TorchDispatchMode):
    """Sends factories to the active mesh. Operators on local tensors stay local."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: Place | None = None
        self._is_on_gpu = False
        if LACKS_GPU:
            # Under a mode of this kind, torch accepts device="cuda" without starting CUDA.
            self._mode_key = torch._C._TorchDispatchModeKey.FAKE

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Do without torch's wrapper for the compiler, which would double an operator's cost."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if Tensor in types:
            if args and type(args[0]) is Tensor:
                ref = args[0]._ref
                self._latest, self._is_on_gpu = ref.place, ref.layout.device != "cpu"
            return dispatch(function, args, kwargs, None)
        place = self._place_for(function, args, kwargs)
        if place is None:
            return function(*args, **kwargs)
        if function is not _LIFT:
            return dispatch(function, args, kwargs, place)
        result = dispatch(aten.clone.default, args, kwargs, place)
        if not result.ndim:
            result._ref.known = args[0].clone()
        return result

    def _place_for(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Place | None:
        if function is not _LIFT and any(map(_holds_tensor, (*args, *kwargs.values()))):
            return None
        if function.namespace == "profiler":
            return None
        if kwargs.get("device") == META and not (LACKS_GPU and self._is_on_gpu):
            return None  # It is meant, and no copy of a CUDA stand-in's options.
        if issuing_line()[0] == codec_tensors.__file__:  # A message is being unpickled.
            return None
        # A backward pass may cross meshes, and run on threads of its own.
        in_backward = torch._C._current_graph_task_id() != -1
        return self._latest if in_backward and self._latest else active.get()


def _holds_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, torch.Tensor)


class _Installation(threading.local):
    """Keeps one mode on a thread while any of its blocks is open, in whichever order they end."""

    def __init__(self) -> None:
        self._blocks = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self._blocks:
            self._undo.enter_context(_Mode())
            # So that torch.tensor(data, device="cuda") reaches the mode before any GPU.
            before = torch._C._only_lift_cpu_tensors()
            self._undo.callback(torch._C._set_only_lift_cpu_tensors, before)
            torch._C._set_only_lift_cpu_tensors(True)
        self._blocks += 1

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self._undo.close()


_installation = _Installation()


@contextlib.contextmanager
def activate(procs: ProcMesh) -> Iterator[ProcMesh]:
    """Do the work of `ProcMesh.activate`."""
    place = place_of(procs)
    with _installation, _choose(place):
        yield procs
    place.stream.flush()


@contextlib.contextmanager
def _choose(place: Place | None) -> Iterator[None]:
    token = active.set(place)
    try:
        yield
    finally:
        active.reset(token)


class NoMesh:
    """The type of `no_mesh`."""

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, new tensors are local again."""
        return _choose(None)


no_mesh = NoMesh()
"""`with no_mesh.activate():` makes local tensors inside the block of a mesh."""


def get_active_mesh() -> ProcMesh:
    """Return the mesh of the innermost `activate` block. `ValueError` if there is none."""
    if place := active.get():
        return place.procs
    raise ValueError("no mesh is active; use `with procs.activate():`")


def rank_tensor(procs: ProcMesh, dims: str | Sequence[str]) -> Tensor:
    """Do the work of `ProcMesh.rank_tensor`."""
    place = place_of(procs)
    labels = collectives.dimensions(place, dims)
    ref = Ref(place, Layout.dense((), torch.int64, "cpu"))
    place.issue("rank_tensor", engine.coordinate, place.shape, labels, makes=[ref])
    return wrap(ref)


def to_table(procs: ProcMesh) -> str:
    """Do the work of `ProcMesh.to_table`."""
    answers = place_of(procs).ask("to_table", engine.whereabouts).get()
    rows = [[*point.values(), *answer] for point, answer in answers]
    return tabulate.tabulate(rows, [*procs.extent, "host", "pid"])
