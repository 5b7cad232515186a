"""Refuses to let `torch.utils.checkpoint` draw other random numbers than its forward pass did."""

import sys
import threading

import torch
from torch.utils import checkpoint

from mesh_client.tensor.stream import TensorMesh


class _Restored(threading.local):
    mesh: TensorMesh | None = None
    """The procs whose generators this thread's latest `set_rng_state` has restored."""


_restored = _Restored()


def note_restored(mesh: TensorMesh | None) -> None:
    """Record which procs a `set_rng_state` has reached."""
    _restored.mesh = mesh


def check_draw(mesh: TensorMesh, what: str) -> None:
    """Raise `NotImplementedError` if a checkpoint draws again on procs that it has not rewound."""
    if _is_recomputing() and not (_restored.mesh and _restored.mesh.includes(mesh)):
        raise NotImplementedError(
            f"checkpoint cannot repeat the numbers that {what} drew on the procs, so the gradients "
            "would be wrong; call both it and backward() inside that mesh's activate() block, "
            "under torch.autograd.set_multithreading_enabled(False) if the script has a GPU"
        )


def _is_recomputing() -> bool:
    frame = sys._getframe(1) if torch._C._current_graph_task_id() != -1 else None
    while frame and frame.f_code.co_filename != checkpoint.__file__:
        frame = frame.f_back
    return frame is not None
