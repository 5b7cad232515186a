"""Brings values from the procs to the controller."""

from collections.abc import Callable, Mapping
from typing import Any

from mesh_client.calls.future import Future, finished, mapped
from mesh_client.tensor import engine
from mesh_client.tensor.activation import no_mesh
from mesh_client.tensor.functions import Remote, pack_call
from mesh_client.tensor.stream import TensorMesh, common_mesh, pack
from mesh_server.transport import codec

Coordinates = Mapping[str, int] | None


def fetch_shard(value: Any, shard: Coordinates = None, /, **coordinates: int) -> Future[Any]:
    """Fetch `value`, with each distributed tensor in it replaced by a copy of one proc's shard.

    Args:
        value: A distributed tensor, or any picklable object that holds some, all of one mesh.
        shard, coordinates: The proc, as a dict or as keywords. A dimension left out is at 0.

    Raises:
        ActorError: From the future, if an operator that the value depends on has failed.
        SupervisionError: From the future, if the proc has ended.

    Example:
        local = fetch_shard(loss, gpus=1).get()
    """
    if isinstance(coordinates.get("shard"), Mapping):
        shard = coordinates.pop("shard")  # type: ignore[assignment]
    packed, tensors = pack(value, "the value")
    refs = [each.shard_ref for each in tensors]
    if not refs:
        return finished(codec.load_flat(packed))
    mesh = _one_proc(common_mesh(refs, "fetch_shard"), {**(shard or {}), **coordinates})
    return mapped(mesh.ask("fetch_shard", engine.load, packed), lambda answers: answers.item())


def inspect(value: Any, shard: Coordinates = None, /, **coordinates: int) -> Any:
    """Wait for `fetch_shard`, and return its result."""
    return fetch_shard(value, shard, **coordinates).get()


def show(value: Any, shard: Coordinates = None, /, **coordinates: int) -> None:
    """Print what `inspect` returns."""
    with no_mesh.activate():
        print(inspect(value, shard, **coordinates))


def call_on_shard_and_fetch(
    function: Callable[..., Any], /, *args: Any, shard: Coordinates = None, **kwargs: Any
) -> Future[Any]:
    """Run a function, `@remote` or plain, on one proc's shards, and fetch what it returns."""
    remote = function if isinstance(function, Remote) else Remote(function)
    mesh, packed, _ = pack_call(remote, args, kwargs)
    answers = _one_proc(mesh, shard or {}).ask(remote.name, engine.call_function, packed)
    return mapped(answers, lambda each: each.item())


def _one_proc(mesh: TensorMesh, coordinates: Mapping[str, int]) -> TensorMesh:
    shape = mesh.shape.select(**{**dict.fromkeys(mesh.shape.extent, 0), **coordinates})
    if shape.labels:
        raise TypeError(f"a shard's coordinates are integers, not {dict(coordinates)}")
    return mesh.view(shape)
