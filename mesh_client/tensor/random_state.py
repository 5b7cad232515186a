"""Makes `torch.manual_seed` and the random number state reach the procs of the active mesh.

These functions dispatch no operator. All of them, however they were imported, go through the name
`default_generator` in `torch.random`, so the first `activate` puts a stand-in there. Outside a
block it passes everything on to the real generator.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mesh_client.tensor import checkpointing
from mesh_client.tensor.engine import Engine
from mesh_client.tensor.handle import Tensor, wrap
from mesh_client.tensor.layout import NO_LAYOUT, Layout
from mesh_client.tensor.stream import Ref, TensorMesh, active


class _Rest(NamedTuple):
    """What a state that was taken in a block restores, besides the procs' CPU generators."""

    script: torch.Tensor
    gpus: Ref


class _MeshGenerator:
    """Stands for the script's default generator together with those of the active mesh."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)

    def manual_seed(self, seed: int) -> torch.Generator:
        generator = torch.default_generator.manual_seed(seed)
        if mesh := active.get():
            mesh.issue("manual_seed", _on_procs, torch.manual_seed, seed)
        return generator

    def seed(self) -> int:
        if mesh := active.get():
            mesh.issue("seed", _on_procs, torch.seed)
        return torch.default_generator.seed()

    def get_state(self) -> torch.Tensor:
        own = torch.default_generator.get_state()
        if (mesh := active.get()) is None:
            return own
        cpus = Ref(mesh, Layout.dense(tuple(own.shape), own.dtype, "cpu"))
        gpus = Ref(mesh, NO_LAYOUT)
        mesh.issue("get_rng_state", _get_states, makes=[cpus, gpus])
        state = wrap(cpus)
        vars(state)["rest_of_state"] = _Rest(own, gpus)
        return state

    def set_state(self, state: torch.Tensor) -> torch.Generator:
        mesh, is_backward = active.get(), torch._C._current_graph_task_id() != -1
        checkpointing.note_restored(None)
        if not isinstance(state, Tensor):
            torch.default_generator.set_state(state)
            if mesh and not is_backward:
                own = torch.default_generator.get_state()
                mesh.issue("set_rng_state", _on_procs, torch.set_rng_state, own)
            return torch.default_generator
        rest, theirs = vars(state).get("rest_of_state"), state.shard_ref.mesh
        if rest:
            torch.default_generator.set_state(rest.script)
        # A checkpoint rewinds the procs, and can wind forward again only those of the active mesh.
        if not is_backward or (mesh and mesh.includes(theirs)):
            _set_on(theirs, state.shard_ref, rest)
            checkpointing.note_restored(theirs if rest else None)
        return torch.default_generator


def _set_on(mesh: TensorMesh, cpus: Ref, rest: _Rest | None) -> None:
    mesh.issue("set_rng_state", _set_states, cpus.id, rest and rest.gpus.id)


@functools.cache
def install() -> None:
    """Put the stand-in in place, once."""
    vars(torch.random)["default_generator"] = _MeshGenerator()


def _on_procs(engine: Engine, function: Callable[..., object], *args: object) -> list[Any]:
    function(*args)
    return []


def _get_states(engine: Engine) -> list[Any]:
    has_gpu = torch.cuda.is_initialized()
    return [torch.get_rng_state(), torch.cuda.get_rng_state(engine.gpu) if has_gpu else None]


def _set_states(engine: Engine, cpu_id: int, gpu_id: int | None) -> list[Any]:
    torch.set_rng_state(engine.shards.get(cpu_id))
    if gpu_id and (state := engine.shards.get(gpu_id)) is not None:
        torch.cuda.set_rng_state(state, engine.gpu)
    return []
