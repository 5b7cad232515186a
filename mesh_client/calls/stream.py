"""`Stream`: the reader's end of an endpoint that yields. `actors/stream_writer.py` is the other."""

import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn, Self, TypeVar

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls.collectors import Collector
from mesh_client.calls.future import Future, Outcome, Promise, raising, value_of
from mesh_client.calls.replies import payload_of
from mesh_client.calls.scope import RunningActor, Scope
from mesh_client.calls.sender import EndpointSender
from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.routes import Target
from mesh_server.model.failures import name_ranks
from mesh_server.model.shape import Shape
from mesh_server.transport import loop as io
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

T_co = TypeVar("T_co", covariant=True)

_OPENS_STREAM = Frame(opens_stream=True).SerializeToString()
_END: Any = object()


class Stream(Generic[T_co]):
    """The items of an endpoint that yields, as they come. Get one from `Endpoint.iter`.

    Read it with `for` or `async for`. After the items it raises `ActorError` if the generator
    raised, `SupervisionError` if the actor has ended, or `TimeoutError` at the call's deadline.

    The generator is stopped, and its `finally` blocks run, when the stream is closed or dropped,
    or a wait for an item is interrupted. Leaving a loop drops a stream that has no name. Close one
    that has with `close`, `with` or `async with`.

    Example:
        for token in generator.tokens.iter("Once upon a time"):
            print(token, end="")
    """

    def __init__(self, replies: "StreamReplies") -> None:
        self._replies = replies
        self._is_over = self._was_interrupted = False

    @property
    def ended(self) -> Future[None]:
        """A future that is done once the generator has ended or been told to, with its error.

        There may still be items to read. Keeping the future does not keep the stream open.
        """
        return self._replies.ended

    def close(self) -> None:
        """Stop the generator, and drop its unread items. This does not wait."""
        self._is_over = True
        self._replies.close()

    async def aclose(self) -> None:
        """Do as `close`. It is there for `contextlib.aclosing`."""
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if not self._replies.is_ready:
            with self._closing_if_interrupted():
                _Ready(self._replies).get()
        return self._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if not self._replies.is_ready:
            with self._closing_if_interrupted():
                await _Ready(self._replies)
        return self._take(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be sent; send its items, or the endpoint")

    def __repr__(self) -> str:
        return f"Stream({self._replies.title})"

    @contextlib.contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        """Close now: the exception's traceback would keep the stream from being dropped."""
        try:
            yield
        except BaseException:
            self._was_interrupted = True
            self.close()
            raise

    def _take(self, end: type[Exception]) -> T_co:
        if self._was_interrupted:  # An ordinary end would pass for the generator's.
            raise RuntimeError(f"{self!r} was closed when a wait for an item was interrupted")
        try:
            item: T_co = _END if self._is_over else self._replies.take()
        except BaseException as error:
            self.close()
            if isinstance(error, end):
                raise RuntimeError(f"unpickling an item raised {error!r}") from error
            raise
        if item is _END:
            raise end
        return item


def open_stream(
    sender: "StreamSender",
    here: Scope,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    as_meshes: bool,
    post: Callable[[Frame], None] | None = None,
) -> Stream[Any]:
    """Start a generator on each actor. With `as_meshes`, each item is a `ValueMesh`.

    A feature that orders the messages of several senders gives `post`. That is to send the frames
    which step and close the generators, in the order given, and without blocking.
    """
    replies = StreamReplies(here, sender.actors.target(here.ctx), sender.title, as_meshes)
    replies.post = post or replies.post
    stream: Stream[Any] = Stream(replies)
    try:
        sender.send(here, replies.target, replies, args, kwargs)
        if len(replies.target.ranks) > 1:  # So that the ranks work while the reader does.
            replies.grant_batch()
    except BaseException:
        stream.close()
        raise
    return stream


def close_streams_of(actor: RunningActor) -> None:
    """End the streams that an actor has opened, because it has ended."""
    for call in list(actor.ctx.router.calls.pending.values()):
        if isinstance(call, StreamReplies) and call.reader is actor:
            call.close(RuntimeError(f"{actor.title}, which opened {call.title}, has ended"))


class StreamSender(EndpointSender):
    """Sends the calls that open streams."""

    opens_streams = True

    def __init__(self, plain: EndpointSender) -> None:
        super().__init__(plain.actors, plain.name, plain.takes_port, plain.timeout)
        self._head += _OPENS_STREAM


class StreamReplies(Collector):
    """Gathers the ranks' items into steps, and ends the stream after the last whole one."""

    def __init__(self, here: Scope, target: Target, title: str, as_meshes: bool) -> None:
        super().__init__(here.ctx, target, title)
        self.reader = here.actor
        self.post: Callable[[Frame], None] = functools.partial(here.ctx.router.post, target)
        self.ended: Promise[None] = Promise(self)
        self.listeners: waiting.Listeners = []
        self._as_meshes = as_meshes
        self._steps: collections.deque[tuple[Outcome, bool]] = collections.deque()
        """The whole steps that have not been read, each with whether it ends a batch."""
        self._whole = 0
        """How many steps have been whole."""
        self._counts = dict.fromkeys(target.ranks, 0)
        self._partial: dict[int, dict[int, Outcome]] = collections.defaultdict(dict)
        """For each step that is not whole, the items of the ranks that have made it."""
        self._returned: dict[int, list[int]] = collections.defaultdict(list)
        self._raised: dict[int, Outcome] = {}
        """These two say, for a step, which ranks ended in its place."""

    @property
    def is_ready(self) -> bool:
        """Whether `take` has something. Any thread may ask."""
        return bool(self._steps) or self.ended.done()

    def take(self) -> Any:
        """Return the next item or `_END`, or raise the stream's error. The reader calls it."""
        try:
            outcome, ends_batch = self._steps.popleft()
        except IndexError:
            if not self.ended.done():
                raise RuntimeError(f"two readers are waiting for {self.title}") from None
            self.ended.get()
            return _END
        if ends_batch:
            self.grant_batch()
        return value_of(outcome)

    def grant_batch(self) -> None:
        """Let the generators yield one more batch. Any thread may call."""
        if self.id and not self.ended.done():
            self.post(Frame(kind=frames.FRAME_KIND_RESUME, call_id=self.id))

    def close(self, error: Exception | None = None) -> None:
        """Stop the generators, ahead of this thread's later messages. Any thread may call."""
        if not (self.ended.done() or io.forked):
            self._end(raising(error) if error else lambda: None)
            self._post_cancel()
            self.ctx.proc.loop.call_soon_threadsafe(self._forget)
        self._steps.clear()

    def timeout_message(self, timeout: float | None) -> str:
        """Name the ranks whose generators have not ended. Any thread may call."""
        ranks = name_ranks(map(self._rank_in_mesh, list(self.waiting)))
        return f"{self.title} did not end within {timeout} s on {ranks}"

    def on_yield(self, frame: Frame, segment: Segment | None) -> None:
        """Keep a rank's next item."""
        if self.ended.done():
            return
        rank = frame.rank
        self._partial[self._counts[rank]][rank] = payload_of(frame, segment)
        self._counts[rank] += 1
        if len(items := self._partial[self._whole]) == len(self._counts):
            del self._partial[self._whole]
            self._whole += 1
            step = functools.partial(_mesh_of, self.target.shape, items)
            self._steps.append((step if self._as_meshes else items[rank], frame.ends_batch))
            waiting.notify(self.listeners)
        self._end_if_stuck()

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == frames.FRAME_KIND_RESULT:
            self._returned[self._counts[rank]].append(rank)
        else:  # After a death the others may never finish their step.
            step = self._whole if frame.kind == frames.FRAME_KIND_ENDED else self._counts[rank]
            self._raised.setdefault(step, self._outcome(rank, frame, segment))
        self._end_if_stuck()

    def _end_if_stuck(self) -> None:
        """End the stream if its next step can never be whole."""
        returned = self._returned.get(self._whole, [])
        if error := self._raised.get(self._whole):
            outcome = error
        elif len(returned) == len(self._counts):
            outcome = lambda: None  # noqa: E731 (an outcome is a function)
        elif returned and self._partial.get(self._whole):
            ranks = name_ranks(map(self._rank_in_mesh, returned))
            text = f"{self.title} ended after {self._whole} items on {ranks}, while others yield on"
            outcome = raising(RuntimeError(text))
        else:
            return
        self._cancel_the_rest()
        self._end(outcome)

    def _give_up(self, error: Exception) -> None:
        self._cancel_the_rest()
        self._end(raising(error))

    def _cancel(self) -> None:
        self._give_up(concurrent.futures.CancelledError())

    def _cancel_the_rest(self) -> None:
        if self.waiting:
            self._post_cancel()
        self._forget()

    def _post_cancel(self) -> None:
        if self.id:  # Otherwise it was never sent.
            self.post(Frame(kind=frames.FRAME_KIND_CANCEL, call_id=self.id, slot=self.slot))

    def _end(self, outcome: Outcome) -> None:
        self.ended.settle(outcome)
        waiting.notify(self.listeners)

    def _forget(self) -> None:
        self._end_early()
        self.ctx.router.calls.abandon(self)


def _mesh_of(shape: Shape, items: dict[int, Outcome]) -> ValueMesh[Any]:
    return ValueMesh(shape, [value_of(items[rank]) for rank in shape.ranks()])


class _Ready(Future[None]):
    """Is done once a stream has something to take. As a future, it shows in deadlock searches."""

    __slots__ = ("_replies",)

    def __init__(self, replies: StreamReplies) -> None:
        super().__init__(replies)
        self._listeners = replies.listeners
        self._replies = replies

    def done(self) -> bool:
        if self._outcome is None and self._replies.is_ready:
            self._outcome = lambda: None
        return super().done()
