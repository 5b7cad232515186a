"""Messages between engines, which wait for each other without ever waiting for the dead."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.calls.future import Future
from mesh_client.calls.scope import scope_in
from mesh_client.meshes.actor_mesh import ActorMesh, actors_of
from mesh_client.tensor.shards import Shards, shards_of
from mesh_server.model.shape import Shape


class Post(Actor):
    """Takes messages for the engine of its proc, whose own mailbox holds later commands."""

    def __init__(self, engine: str) -> None:
        self._board = shards_of(engine).board

    @endpoint
    def put(self, key: Hashable, value: object) -> None:
        """Leave a value for the engine."""
        self._board.put(key, value)

    @endpoint
    def ping(self) -> None:
        """Answer."""


class EnginePeers(NamedTuple):
    """The posts of a proc mesh, and the generation of that mesh when a command was issued."""

    posts: ActorMesh
    generation: int

    @classmethod
    def of(cls, posts: ActorMesh) -> Self:
        """Note the generation, as far as this proc has heard."""
        address = actors_of(posts).info
        return cls(
            posts, scope_in(address.job).ctx.router.routes.get(address.proc_mesh).view.generation
        )

    def post_of(self, rank: int) -> ActorMesh:
        """Return the post on one proc."""
        return ActorMesh(actors_of(self.posts).info, Shape.single(rank))

    def refuse_if_replaced(self) -> None:
        """Raise if procs have been replaced since, as their successors never got the command."""
        if self.of(self.posts).generation > self.generation:
            raise RuntimeError("procs were replaced while this one waited for them")

    def send(self, ranks: Iterable[int], key: Hashable, value: object) -> None:
        """Leave a copy of `value` with each of these ranks that is alive."""
        for rank in ranks:
            self.post_of(rank).put.call_settled(key, value)

    def receive(self, shards: Shards, rank: int, key: Hashable) -> Any:
        """Wait for what `rank` sends under `key`. Raises if it has ended or been replaced."""
        return shards.board.take(key, Watch(self, [rank]))


class Watch:
    """Raises, when called again and again, once one of some ranks can no longer send."""

    def __init__(self, peers: EnginePeers, ranks: Iterable[int]) -> None:
        self._peers = peers
        self._pings: dict[int, Future[None] | None] = dict.fromkeys(ranks)

    def __call__(self) -> None:
        """Look at the last pings, and send the next."""
        self._peers.refuse_if_replaced()
        for rank, ping in self._pings.items():
            if ping is None or (ping.done() and ping.get() is None):
                self._pings[rank] = self._peers.post_of(rank).ping.call_one()
