"""Opens a stream through a pool, and opens it again if its replica dies before the first item."""

import functools
from typing import Any

from mesh_client.calls.future import Future, when_done
from mesh_client.calls.scope import scope_in
from mesh_client.calls.stream import Stream, StreamSender, open_stream
from mesh_client.errors import SupervisionError
from mesh_client.pool.membership import Membership
from mesh_client.pool.replica import Replica
from mesh_client.pool.requests import Options, SavedArguments, reserve


def route_stream(
    pool: Membership, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Stream[Any]:
    """Start a generator on a replica. It counts as that replica's work until it ends."""
    if options.retries:
        return _RetriedStream(pool, options, args, kwargs)
    return _open(pool, options, options.deadline(), None, args, kwargs)[1]


def _open(
    pool: Membership,
    options: Options,
    deadline: float,
    avoid: Replica | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Replica, Stream[Any]]:
    reservation = reserve(pool, options, deadline, avoid)
    try:
        replica = reservation.replica
        sender, here = StreamSender(options.sender(replica, deadline)), scope_in(pool.ctx.job)
        post = functools.partial(pool.balancer.post_in_turn, replica) if replica.turn else None
        stream = open_stream(sender, here, args, kwargs, as_meshes=bool(post), post=post)
    except BaseException:
        reservation.release()
        raise
    finally:
        reservation.end_turn()
    when_done(stream.ended, reservation.release)
    return replica, stream


class _RetriedStream(Stream[Any]):
    """Reads one attempt after another. None follows an item, which it might repeat or belie."""

    _attempt: Stream[Any] | None = None

    def __init__(
        self, pool: Membership, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._pool = pool
        pool.users.add(self)
        self._options = options
        self._deadline = options.deadline()
        self._left = options.retries
        self._arguments: SavedArguments | None = SavedArguments(args, kwargs)
        self._replica, self._attempt = _open(pool, options, self._deadline, None, args, kwargs)

    @property
    def ended(self) -> Future[None]:
        return self._current().ended

    def close(self) -> None:
        if self._attempt:
            self._attempt.close()

    def __next__(self) -> Any:
        while True:
            try:
                return self._give(next(self._current()))
            except SupervisionError:
                if not self._retry():
                    raise

    async def __anext__(self) -> Any:
        while True:
            try:
                return self._give(await anext(self._current()))
            except SupervisionError:
                if not self._retry():
                    raise

    def __repr__(self) -> str:
        return repr(self._attempt)

    def _current(self) -> Stream[Any]:
        assert self._attempt
        return self._attempt

    def _give(self, item: Any) -> Any:
        self._arguments = None
        return item

    def _retry(self) -> bool:
        if not (self._left and self._arguments):
            return False
        self._left -= 1
        request = self._pool, self._options, self._deadline, self._replica
        self._replica, self._attempt = _open(*request, *self._arguments.load())
        return True
