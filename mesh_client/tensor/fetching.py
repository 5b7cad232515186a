"""Brings values from the procs to the controller."""

from collections.abc import Callable, Mapping
from typing import Any

from mesh_client.calls.future import Future, finished, mapped
from mesh_client.tensor import engine
from mesh_client.tensor.activation import no_mesh
from mesh_client.tensor.functions import Remote, pack_call
from mesh_client.tensor.packing import pack
from mesh_client.tensor.stream import Place, common_place
from mesh_server.transport import codec

Coordinates = Mapping[str, int] | None


def fetch_shard(value: Any, shard: Coordinates = None, /, **coordinates: int) -> Future[Any]:
    """Give `value` with each distributed tensor in it replaced by a copy of one proc's shard.

    A dimension that neither `shard` nor a keyword names is at 0. The future raises `ActorError` if
    a command that the value depends on failed, and `SupervisionError` if the proc has ended.
    """
    if isinstance(coordinates.get("shard"), Mapping):
        shard = coordinates.pop("shard")  # type: ignore[assignment]
    packed, refs = pack(value, "the value")
    if not refs:
        return finished(codec.load_flat(packed))
    place = _one_proc(common_place(refs, "fetch_shard"), {**(shard or {}), **coordinates})
    return mapped(place.ask("fetch_shard", engine.load, packed), lambda answers: answers.item())


def inspect(value: Any, shard: Coordinates = None, /, **coordinates: int) -> Any:
    """Wait for `fetch_shard`, and return what it gives."""
    return fetch_shard(value, shard, **coordinates).get()


def show(value: Any, shard: Coordinates = None, /, **coordinates: int) -> None:
    """Print what `inspect` returns."""
    with no_mesh.activate():
        print(inspect(value, shard, **coordinates))


def call_on_shard_and_fetch(
    function: Callable[..., Any], /, *args: Any, shard: Coordinates = None, **kwargs: Any
) -> Future[Any]:
    """Run a function, `@remote` or plain, on one proc's shards, and give what it returns."""
    remote = function if isinstance(function, Remote) else Remote(function)
    place, packed = pack_call(remote, args, kwargs)
    answers = _one_proc(place, shard or {}).ask(remote.name, engine.call_function, packed)
    return mapped(answers, lambda each: each.item())


def _one_proc(place: Place, coordinates: Mapping[str, int]) -> Place:
    shape = place.shape.select(**{**dict.fromkeys(place.shape.extent, 0), **coordinates})
    if shape.labels:
        raise TypeError(f"a shard's coordinates are integers, not {dict(coordinates)}")
    return place.view(shape)
