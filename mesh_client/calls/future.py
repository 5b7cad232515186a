"""`Future`: the pending result of a call, spawn or stop."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from mesh_client.calls.mesh_waits import MeshWait
from mesh_server.transport import waiting
from mesh_server.transport.codec import decode

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Outcome = bytes | Callable[[], Any]
"""A result that has not been opened: a small encoded value, or a function that returns or raises.

The thread that asks for a result opens it, so the I/O loop never unpickles anything.
"""


def value_of(outcome: Outcome) -> Any:
    """Return the value that `outcome` stands for, or raise its error."""
    return decode(outcome, None) if isinstance(outcome, bytes) else outcome()


def raising(error: BaseException) -> Outcome:
    """Return an outcome that raises `error`."""

    def open_it() -> NoReturn:
        raise error

    return open_it


class Source(Protocol):
    """The work that an unfinished future waits for."""

    takes_results_early: bool
    """Whether a waiting main thread can take its replies straight from the links."""

    def timeout_message(self, timeout: float | None) -> str:
        """Say what has not happened within `timeout` seconds."""

    def before_wait(self, *, blocking: bool) -> None:
        """Raise if the running code would wait for ever."""

    def on_wait_given_up(self) -> None:
        """Learn that a wait has ended without the result: it timed out, or was interrupted."""

    def cancel(self) -> None:
        """Give the work up. Any thread may call."""


class Future(Coroutine[Any, Any, T_co], Generic[T_co]):
    """The pending result of a call, spawn or stop.

    Any thread can wait for it with `get`, and any event loop with `await`. The work goes on whether
    or not anyone waits, and a wait that times out or is cancelled leaves it running. Only `cancel`
    gives it up.

    Example:
        future = trainers.step.call(lr=0.1)
        losses = future.get(timeout=60)  # In async code: losses = await future
    """

    __slots__ = ("_listeners", "_outcome", "_result", "_source")

    def __init__(self, source: Source | None = None) -> None:
        # Threads race to set these two, and the first wins. There is no lock, since Python
        # switches to no other thread or signal handler within a line that calls nothing.
        self._outcome: Outcome | None = None
        self._result: tuple[Any, BaseException | None] | None = None
        self._listeners: waiting.Listeners = []
        self._source = source

    def get(self, timeout: float | None = None) -> T_co:
        """Block until the work is done, and return its result.

        Args:
            timeout: The most seconds to wait. None waits for as long as it takes.

        Raises:
            ActorError: The endpoint raised.
            SupervisionError: The actor or its proc has ended, so no reply will come.
            TimeoutError: `timeout` has passed. The work goes on, and `get` can be called again.
        """
        if self._outcome is None:
            self._wait(timeout)
        value, error = self._result or self._open()
        if error is not None:
            raise error.with_traceback(None)
        result: T_co = value
        return result

    result = get

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Wait as `get` does, and return what it would raise, a `TimeoutError` too, or None."""
        try:
            self.get(timeout)
        except Exception as error:
            return error
        return None

    def done(self) -> bool:
        """Whether `get` would return or raise without waiting."""
        return self._outcome is not None

    def cancel(self) -> bool:
        """Drop a call where it is queued, and cancel it where it is running and async.

        `get` then raises `concurrent.futures.CancelledError`.

        Returns:
            False if the future is done, or its work cannot be taken back, as with a stop.
        """
        source, cancelled = self._source, concurrent.futures.CancelledError()
        if source is None or isinstance(source, MeshWait):
            return False
        self._settle(raising(cancelled))
        source.cancel()
        return self._open()[1] is cancelled

    def as_asyncio(self) -> asyncio.Future[T_co]:
        """Return an `asyncio.Future` of the running loop with the same result."""
        return asyncio.ensure_future(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        while not self.done():
            yield from self._next_change()
        return self._get_in_coroutine()

    def send(self, value: None) -> Any:
        """Take a step as a coroutine, so that `asyncio.run` and `create_task` accept a future."""
        if self.done():
            raise StopIteration(self._get_in_coroutine())
        return next(iter(self._next_change()))

    def throw(self, error: Any, *_: Any) -> NoReturn:
        """End a wait as a coroutine would. The work goes on."""
        raise error

    def close(self) -> None:
        """Do nothing. It is part of the coroutine protocol."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future cannot be sent; send its result, from get() or await")

    def _settle(self, outcome: Outcome) -> None:
        """Finish the future, unless it is done. Any thread may call, any number of times."""
        self._outcome = outcome if self._outcome is None else self._outcome
        self._source = None
        if self._listeners:
            waiting.notify(self._listeners)

    def _open(self) -> tuple[Any, BaseException | None]:
        outcome = self._outcome  # Read first: it is dropped once there is a result.
        try:
            result = self._result or (value_of(outcome or b""), None)
        except Exception as error:
            result = None, error
        self._result = result = self._result or result
        self._outcome = b""
        return result

    def _get_in_coroutine(self) -> T_co:
        """Do as `get`. A `StopIteration` would pass for the return of the coroutine."""
        try:
            return self.get()
        except StopIteration as error:
            raise RuntimeError(f"the awaited result raised {error!r}") from error

    def _wait(self, timeout: float | None) -> None:
        source = self._source
        if source:
            source.before_wait(blocking=True)
        read_links = source is not None and source.takes_results_early
        try:
            is_done = waiting.block_until(
                self.done, self._listeners, timeout, read_links, True, source
            )
        finally:
            if source and self._outcome is None:
                source.on_wait_given_up()
        if not is_done:
            said = source.timeout_message(timeout) if source else f"no answer within {timeout} s"
            raise TimeoutError(said)

    def _next_change(self) -> asyncio.Future[None]:
        return self._watch(waiting.Change())

    def _watch(self, change: waiting.Change) -> waiting.Change:
        """Begin a wait by a coroutine. `change` is told when the future is done."""
        if (source := self._source) is None:
            return change.follow(self.done, self._listeners)
        source.before_wait(blocking=False)
        return change.follow(self.done, self._listeners, source.on_wait_given_up)


class Promise(Future[T]):
    """A `Future` as its maker sees it. Users are given it as a plain `Future`."""

    __slots__ = ()

    settle = Future._settle  # noqa: SLF001 (its own base class)
    watch = Future._watch  # noqa: SLF001
    get_in_coroutine = Future._get_in_coroutine  # noqa: SLF001

    def get_without_supervising(self) -> T:
        """Do as `get`, but run no `__supervise__` meanwhile: the runtime is the one who waits."""
        waiting.block_until(self.done, self._listeners)
        return self.get()


def finished(value: T) -> Future[T]:
    """Return a future that is already done."""
    promise: Promise[T] = Promise()
    promise.settle(lambda: value)
    return promise


def source_of(future: Future[Any]) -> Source | None:
    """Return the work that an unfinished future waits for, if that is known."""
    return future._source  # noqa: SLF001 (this module's class)


def when_done(future: Future[Any], callback: Callable[[], object]) -> None:
    """Call `callback` on the thread that finishes `future`. A race can call it a second time."""
    listeners = future._listeners  # noqa: SLF001 (this module's class)

    def listener() -> None:
        callback()
        waiting.unlisten(listeners, listener)

    listeners.append(listener)
    if future.done():
        listener()


def with_source(future: Future[T], source: Source) -> Promise[T]:
    """Return a future with the result of `future`, which says that it waits for `source`."""
    promise: Promise[T] = Promise(source)
    when_done(future, lambda: promise.settle(future.get))
    return promise


def mapped(first: Future[Any], finish: Callable[[Any], T]) -> Future[T]:
    """Return a future for `finish(first.get())`. Cancelling it gives up the work of `first`."""
    promise: Promise[T] = Promise(source_of(first))
    when_done(first, lambda: promise.settle(lambda: finish(first.get())))
    return promise


_running: set[asyncio.Task[None]] = set()


def start_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> Promise[T]:
    """Run `await work()` on a loop of another thread, and return its result as a future."""
    promise: Promise[T] = Promise()

    async def run() -> None:
        try:
            value = await work()
        except asyncio.CancelledError:
            promise.settle(raising(concurrent.futures.CancelledError()))
        except Exception as error:
            promise.settle(raising(error))
        else:
            promise.settle(lambda: value)

    def start() -> None:
        task = loop.create_task(run())
        _running.add(task)
        task.add_done_callback(_running.discard)

    loop.call_soon_threadsafe(start)
    return promise
