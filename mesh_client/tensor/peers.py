"""Messages between the procs of a mesh. A wait for one ends if its sender has died."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self

from mesh_client.actors.actor import Actor
from mesh_client.calls.actor_ref import ActorMeshInfo, ActorRef
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.future import Future
from mesh_client.calls.interface import APPLY
from mesh_client.calls.scope import scope_in
from mesh_client.calls.sender import EndpointSender
from mesh_client.tensor.shards import Inbox, shards_of
from mesh_server.model.shape import Shape


class InboxActor(Actor):
    """Receives messages for its proc's engine, whose own mailbox is held up by later commands."""


def apply_endpoint(actors: ActorRef) -> Endpoint[..., Any, Any]:
    """Return the endpoint, which every actor has, that calls `function(actor, *args)`."""
    return Endpoint(EndpointSender(actors, APPLY, False))


def deliver(actor: object, engine: str, key: Hashable, value: object) -> None:
    """For `apply_endpoint`: put a value in the inbox of an engine of the actor's proc."""
    shards_of(engine).inbox.put(key, value)


def _ping(actor: object) -> None:
    pass


class Peers(NamedTuple):
    """Actors through which one command reaches the inboxes of `engine` on their procs."""

    actors: ActorMeshInfo
    engine: str
    generation: int
    """The generation of their proc mesh when the command was issued."""

    @classmethod
    def of(cls, actors: ActorMeshInfo, engine: str) -> Self:
        """Record the current generation, as far as this proc has heard."""
        route = scope_in(actors.job).ctx.router.routes.get(actors.proc_mesh)
        return cls(actors, engine, route.view.generation)

    def send(self, ranks: Iterable[int], key: Hashable, value: object) -> None:
        """Put a copy of `value` in the inbox of each of these ranks that is alive."""
        for rank in ranks:
            self._endpoint(rank).call_settled(deliver, self.engine, key, value)

    def receive(self, inbox: Inbox, rank: int, key: Hashable) -> Any:
        """Wait for what `rank` sends under `key`. Raises if it has ended or been replaced."""
        return inbox.take(key, self.liveness_check([rank]))

    def liveness_check(self, ranks: Iterable[int]) -> Callable[[], None]:
        """Return a function to poll, which raises once one of `ranks` can no longer send."""
        pings: dict[int, Future[None]] = {}

        def check() -> None:
            # A replacement would answer the ping, but it never got the command.
            if self.of(self.actors, self.engine).generation > self.generation:
                raise RuntimeError("procs were replaced while this one waited for them")
            for rank in ranks:
                if rank in pings and pings[rank].done():
                    pings.pop(rank).get()
                if rank not in pings:
                    pings[rank] = self._endpoint(rank).call_one(_ping)

        return check

    def _endpoint(self, rank: int) -> Endpoint[..., Any, Any]:
        return apply_endpoint(ActorRef(self.actors, Shape.single(rank)))
