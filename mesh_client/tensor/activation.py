"""Decides which mesh, if any, new tensors are made on."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tabulate
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_client.tensor import collectives, engine, random_state
from mesh_client.tensor.handle import Tensor, aten, dispatch, never_compile, wrap
from mesh_client.tensor.inference import LACKS_GPU
from mesh_client.tensor.layout import META, Layout
from mesh_client.tensor.source_lines import issuing_line
from mesh_client.tensor.stream import Ref, TensorMesh, active, setting, tensor_mesh_of
from mesh_server.transport.codec import storages, tensors

_LIFT = aten.lift_fresh.default  # What `torch.tensor(data)` dispatches.
_EMPTY = aten.empty.memory_format
_LAZY_CONSTRUCTORS = [
    kind.__new__.__code__
    for kind in (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
]
_CODEC_FILES = storages.__file__, tensors.__file__


class _FactoryMode(TorchDispatchMode):
    """Runs factories such as `torch.ones` on the active mesh. Local tensors stay local."""

    def __init__(self) -> None:
        super().__init__()
        # The mesh and the device of the latest operator on a distributed tensor.
        self._latest: TensorMesh | None = None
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
                ref = args[0].shard_ref
                self._latest, self._is_on_gpu = ref.mesh, ref.layout.device != "cpu"
            return dispatch(function, args, kwargs, None)
        mesh = self._mesh_for(function, args, kwargs)
        if mesh is None:
            return function(*args, **kwargs)
        if function is _EMPTY and sys._getframe(1).f_code in _LAZY_CONSTRUCTORS:
            raise NotImplementedError(
                "a lazy module cannot be made on a mesh; give its sizes, as to the ordinary module"
            )
        if function is not _LIFT:
            return dispatch(function, args, kwargs, mesh)
        result = dispatch(aten.clone.default, args, kwargs, mesh)
        if not result.ndim:
            result.shard_ref.known_value = args[0].clone()
        return result

    def _mesh_for(self, function: Any, args: Any, kwargs: dict[str, Any]) -> TensorMesh | None:
        if function is not _LIFT and any(map(_holds_tensor, (*args, *kwargs.values()))):
            return None
        if function.namespace == "profiler":
            return None
        if kwargs.get("device") == META and not (LACKS_GPU and self._is_on_gpu):
            return None  # The user means "meta": it was not copied from a fake CUDA tensor.
        if issuing_line()[0] in _CODEC_FILES:  # A message is being pickled or unpickled.
            return None
        # A backward pass may cross meshes, and run on threads of its own.
        in_backward = torch._C._current_graph_task_id() != -1
        return self._latest if in_backward and self._latest else active.get()


never_compile(_FactoryMode.__torch_dispatch__)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, torch.Tensor)


class _ModeOnThread(threading.local):
    """Keeps one mode on a thread while any `activate` block is open, however they interleave."""

    def __init__(self) -> None:
        self._blocks = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        if not self._blocks:
            self._undo.enter_context(_FactoryMode())
            # So that torch.tensor(data, device="cuda") reaches the mode before any GPU.
            before = torch._C._only_lift_cpu_tensors()
            self._undo.callback(torch._C._set_only_lift_cpu_tensors, before)
            torch._C._set_only_lift_cpu_tensors(True)
        self._blocks += 1

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            self._undo.close()


_mode_on_thread = _ModeOnThread()


@contextlib.contextmanager
def activate(procs: ProcMesh) -> Iterator[ProcMesh]:
    """Implement `ProcMesh.activate`."""
    mesh = tensor_mesh_of(procs)
    random_state.install()
    with _mode_on_thread, setting(active, mesh):
        yield procs
    mesh.stream.flush()


class NoMesh:
    """The type of `no_mesh`."""

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Within the block, new tensors are local again."""
        return setting(active, None)


no_mesh = NoMesh()
"""`with no_mesh.activate():` makes local tensors inside the block of a mesh."""


def get_active_mesh() -> ProcMesh:
    """Return the mesh of the innermost `with procs.activate():` block.

    Raises:
        ValueError: No mesh is active.
    """
    if mesh := active.get():
        return mesh.procs
    raise ValueError("no mesh is active; use `with procs.activate():`")


def rank_tensor(procs: ProcMesh, dims: str | Sequence[str]) -> Tensor:
    """Implement `ProcMesh.rank_tensor`."""
    mesh = tensor_mesh_of(procs)
    labels = collectives.dimensions(mesh, dims)
    ref = Ref(mesh, Layout.dense((), torch.int64, "cpu"))
    mesh.issue("rank_tensor", engine.coordinate, mesh.shape, labels, makes=[ref])
    return wrap(ref)


def to_table(procs: ProcMesh) -> str:
    """Implement `ProcMesh.to_table`."""
    answers = tensor_mesh_of(procs).ask("to_table", engine.host_and_pid).get()
    rows = [[*point.values(), *answer] for point, answer in answers]
    return tabulate.tabulate(rows, [*procs.extent, "host", "pid"])
