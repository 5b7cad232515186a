"""Passes shards to the actors of the same procs, in order with the operators around the call.

The call goes straight to the actor, so it keeps its order among the caller's other messages. The
engine gets a command to pause for it. The two meet in the engine's inbox, under three keys:

- "ready": the engine has reached that command. Unpickling a tensor in the actor waits for this.
- "result": for `rref`, what the endpoint has returned or raised.
- "done": the engine may go on. It is a second message to the actor, so it comes even if the call
  fails or is cancelled.
"""

import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch

from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.scope import here
from mesh_client.calls.sender import SpecialArgumentError
from mesh_client.tensor.engine import Engine
from mesh_client.tensor.peers import Peers, apply_endpoint, deliver
from mesh_client.tensor.shards import checked, shard, shards_of
from mesh_client.tensor.source_lines import SourceLine
from mesh_client.tensor.stream import Ref, TensorMesh, new_id, pass_on, reducer, setting
from mesh_server.transport import codec

_log = logging.getLogger("actormesh")

_EXPLAIN_SECONDS = 10.0


class DistributedTensorError(SpecialArgumentError):
    """A distributed tensor was pickled. An actor call catches this, and tries again by `resend`."""

    def __init__(self, *_: object) -> None:  # Unpickling passes the message.
        super().__init__(
            "a distributed tensor can be sent only to an actor on its procs; "
            "use fetch_shard to get its value"
        )

    def resend(self, actors: ActorRef, send: Callable[[], None]) -> None:
        call = ActorCall(actors)
        try:
            with setting(reducer, call.reduce):
                send()
        finally:
            call.pause_engines()

    def respawn(self, planned: ActorRef, spawn: Callable[[], ActorRef]) -> ActorRef:
        call = ActorCall(planned, unpickler=_wait_in_constructor)
        with setting(reducer, call.reduce):
            call.actors = spawn()
        call.pause_engines()
        return call.actors


class ActorCall:
    """The controller's side of one call that takes or returns distributed tensors."""

    def __init__(
        self,
        actors: ActorRef,
        mesh: TensorMesh | None = None,
        unpickler: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        self.id = new_id()
        self._unpickler = unpickler or _wait_for_shard
        self.actors = actors
        self._mesh = mesh
        self.tensors: list[Any] = []
        """The distributed arguments. Holding them keeps their shards until the call is issued."""

    def reduce(self, tensor: Any) -> tuple[Any, ...]:
        """Return what to pickle an argument as. `ValueError` if an actor's proc has no shard."""
        ref: Ref = tensor.shard_ref
        info, shape, mesh = self.actors.info, self.actors.shape, ref.mesh
        same_procs = info.job == mesh.procs.info.job and info.proc_mesh == mesh.procs.info.mesh
        if not (same_procs and all(rank in mesh.shape.ndslice for rank in shape.ndslice)):
            raise ValueError(
                f"it lives on {mesh}, and not on every proc of {info.name!r}; "
                "move it with to_mesh, or send what fetch_shard gives"
            )
        self._mesh = self._mesh or mesh.view(shape)
        self.tensors.append(tensor)
        ref.known_value = None
        return self._unpickler, (mesh.stream.name, self.id, ref.id)

    def pause_engines(
        self, what: str = "an actor call", result: Ref | None = None, changes: Sequence[Ref] = ()
    ) -> None:
        """Issue the engines' pause, and send the message that ends it. Send the call first."""
        if mesh := self._mesh:
            pass_on(self.tensors)
            engine = mesh.stream.name
            args = self.id, Peers.of(self.actors.info, engine), bool(result)
            mesh.issue(what, _pause, *args, makes=[result] if result else [], changes=changes)
            mesh.stream.flush()
            apply_endpoint(self.actors).call_settled(deliver, engine, ("done", self.id), True)


def _pause(engine: Engine, call_id: int, actors: Peers, has_result: bool) -> list[Any]:
    inbox = engine.shards.inbox
    inbox.put(("ready", call_id), True)
    is_alive, began = actors.liveness_check([engine.shards.rank]), time.monotonic()

    def check() -> None:
        is_alive()
        if time.monotonic() - began > _EXPLAIN_SECONDS:
            _explain_wait(engine, actors.actors.name)

    try:
        inbox.take(("done", call_id), check)
        if not has_result:
            return []
        if not inbox.has(("result", call_id)):
            raise RuntimeError("the actor did not run the call")
        return [checked(inbox.read(("result", call_id)))]
    except Exception:
        if has_result:
            raise
        return []  # The caller hears of the actor's end through its own call.
    finally:
        inbox.discard(("ready", call_id))
        inbox.discard(("result", call_id))


def _explain_wait(engine: Engine, actor_name: str) -> None:
    """Say once why later commands do not run, in case the actor is waiting for one of them."""
    runner = here().actor
    if runner and not engine.has_explained_wait and len(runner.mailbox.unfinished()) > 1:
        engine.has_explained_wait = True
        _log.warning(
            "later tensor operations have waited %g s for %r, which takes or returns distributed "
            "tensors. If it is waiting for one of those operations, make its endpoint a "
            "@concurrent_endpoint, and do not call it by rref",
            _EXPLAIN_SECONDS,
            actor_name,
        )


def _wait_for_shard(engine: str, call_id: int, value_id: int) -> torch.Tensor:
    shards_of(engine).inbox.read(("ready", call_id))
    return shard(engine, value_id)


def _wait_in_constructor(engine: str, call_id: int, value_id: int) -> torch.Tensor:
    if (actor := here().actor) and actor.generation:
        raise RuntimeError(
            "this constructor was given a distributed tensor, which was lost when its proc was "
            "replaced; pass it to an endpoint instead, or pass what fetch_shard gives"
        )
    return _wait_for_shard(engine, call_id, value_id)


def call_and_keep(
    actor: object, engine: str, call_id: int, method: str, line: SourceLine, packed: list[bytes]
) -> Awaitable[None] | None:
    """Call a method of `actor` for `rref`, and put its result or failure in the engine's inbox."""
    shards, key = shards_of(engine), ("result", call_id)
    what = f"{type(actor).__name__}.{method}"

    async def finish(pending: Awaitable[Any]) -> None:
        try:
            shards.inbox.put(key, await pending)
        except Exception as error:
            shards.inbox.put(key, shards.poison_for(error, what, line))

    try:
        args, kwargs = codec.load_flat(packed)
        result = getattr(actor, method)(*args, **kwargs)
    except Exception as error:
        result = shards.poison_for(error, what, line)
    if inspect.iscoroutine(result):
        return finish(result)
    shards.inbox.put(key, result)
    return None
