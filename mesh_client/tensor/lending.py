"""Lends shards to the actors of the same procs, in order with the operators around the call.

The call goes straight to the actor, so it keeps its place among the caller's other messages.
Unpickling a tensor there waits until the engine has come to the loan. The engine then waits for a
second message, which the actor takes after the call whatever has become of that.
"""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import torch

from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.future import Future
from mesh_client.calls.interface import APPLY
from mesh_client.calls.sender import EndpointSender, SpecialArgumentError
from mesh_client.tensor import packing
from mesh_client.tensor.engine import Engine
from mesh_client.tensor.post import EnginePeers
from mesh_client.tensor.shards import Poison, PoisonedError, shards_of
from mesh_client.tensor.source_lines import SourceLine
from mesh_client.tensor.stream import Place, Ref, new_id
from mesh_server.model.shape import Shape
from mesh_server.transport import codec


class DistributedTensorError(SpecialArgumentError):
    """A distributed tensor was pickled. If that was for an actor call, the call borrows it."""

    def __init__(self) -> None:
        super().__init__(
            "a distributed tensor can be sent only to an endpoint of an actor on its procs; "
            "use fetch_shard to get its value"
        )

    def resend(self, reach: ActorRef, send: Callable[[], None]) -> None:
        """Send the call again, with a loan."""
        loan = Loan(reach)
        try:
            with packing.reducing(loan.reduce):
                send()
        finally:
            loan.settle()


def run_in(actors: ActorRef) -> Endpoint[..., Any, Any]:
    """Return the endpoint that calls `function(actor, *args)` in each actor's turn."""
    return Endpoint(EndpointSender(actors, APPLY, False))


class Loan:
    """The shards that one call takes to the actors of `reach`."""

    def __init__(self, reach: ActorRef, place: Place | None = None) -> None:
        self.id = new_id()
        self._reach = reach
        self._place = place
        self._refs: list[Ref] = []

    def reduce(self, ref: Ref) -> tuple[Any, ...]:
        """Add a tensor to the loan, and return what to pickle it as."""
        address, shape, place = self._reach.info, self._reach.shape, ref.place
        same_procs = (address.job, address.proc_mesh) == (
            place.procs.info.job,
            place.procs.info.mesh,
        )
        if not (same_procs and all(rank in place.shape.ndslice for rank in shape.ndslice)):
            raise ValueError(
                f"it lives on {place}, and not on every proc of {address.name!r}; "
                "move it with to_mesh, or send what fetch_shard gives"
            )
        self._place = self._place or place.view(shape)
        self._refs.append(ref)
        ref.known = None
        return _borrow, (place.stream.name, self.id, ref.id)

    def settle(
        self, what: str = "an actor call", result: Ref | None = None, changes: Sequence[Ref] = ()
    ) -> None:
        """Have the engines make the loan, and the actors end it. Call it after the call is sent."""
        if place := self._place:
            peers = EnginePeers.of(place.stream.engines)
            lent = self.id, self._reach, peers, bool(result)
            place.issue(what, _lend, *lent, makes=[result] if result else [], changes=changes)
            place.stream.flush()
            run_in(self._reach).call_settled(_give_back, place.stream.name, self.id)


def _lend(
    engine: Engine, loan: int, reach: ActorRef, peers: EnginePeers, has_result: bool
) -> list[Any]:
    board = engine.shards.board
    errand = run_in(ActorRef(reach.info, Shape.single(engine.shards.rank)))
    pings: list[Future[Any]] = []

    def check_actor() -> None:
        peers.refuse_if_replaced()
        if not pings or (pings[0].done() and pings[0].get() is None):
            pings[:] = [errand.call_one(_do_nothing)]

    board.put(("lent", loan), True)
    try:
        board.take(("returned", loan), check_actor)
        if not has_result:
            return []
        if not board.has(("result", loan)):
            raise RuntimeError("the actor did not run the call")
        result = board.read(("result", loan))
    except Exception:
        if has_result:
            raise
        return []  # The caller hears of the actor's end through its own call.
    finally:
        board.discard(("lent", loan))
        board.discard(("result", loan))
    if type(result) is Poison:
        raise PoisonedError(result)
    return [result]


def _borrow(engine: str, loan: int, number: int) -> torch.Tensor:
    shards = shards_of(engine)
    shards.board.read(("lent", loan))
    tensor: torch.Tensor = shards.get(number)
    return tensor.detach()


def _give_back(actor: object, engine: str, loan: int) -> None:
    shards_of(engine).board.put(("returned", loan), True)


def _do_nothing(actor: object) -> None:
    pass


def call_and_keep(
    actor: object, engine: str, loan: int, method: str, source_line: SourceLine, packed: list[bytes]
) -> Awaitable[None] | None:
    """Call a method of `actor`, and leave its result or its failure with the engine."""
    shards = shards_of(engine)

    def fail(error: Exception) -> None:
        what = f"{type(actor).__name__}.{method}"
        shards.board.put(("result", loan), shards.blame(error, what, source_line))

    async def finish(pending: Awaitable[Any]) -> None:
        try:
            shards.board.put(("result", loan), await pending)
        except Exception as error:
            fail(error)

    try:
        args, kwargs = codec.load_flat(packed)
        result = getattr(actor, method)(*args, **kwargs)
    except Exception as error:
        fail(error)
        return None
    if inspect.iscoroutine(result):
        return finish(result)
    shards.board.put(("result", loan), result)
    return None
