"""The result of something that is under way."""

import asyncio
import concurrent.futures
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar

from mesh_client.calls import scope
from mesh_server.transport import tasks
from mesh_server.transport.codec import decode
from mesh_server.transport.unix.main_thread_reader import MainThreadReader

if TYPE_CHECKING:
    from mesh_client.actors.runner import ActorRunner

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Producer = Callable[[], T]
Outcome = bytes | Producer[Any]
"""An encoded value that needs no segment, or what gives any other value or raises."""


def value_of(outcome: Outcome) -> Any:
    """Return the value that `outcome` stands for, or raise its error."""
    return decode(outcome, None) if isinstance(outcome, bytes) else outcome()


class Source(Protocol):
    """What a future that is not done yet is waiting for."""

    def describe_wait(self) -> str:
        """Say what has not happened, to follow "no answer within 5 s"."""

    def before_wait(self, *, blocking: bool) -> None:
        """Raise if the running code could wait for ever."""

    def abandon(self) -> None:
        """Give the work up."""


class Sleeper(Protocol):
    """Where a thread waits for a future."""

    def rouse(self) -> None:
        """End the current or the next `sleep`. Any thread may call."""

    def sleep(self, seconds: float | None, /) -> None:
        """Block for at most `seconds`. It may end for no reason."""


class _Bed:
    def __init__(self) -> None:
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        _need_loop()

    def rouse(self) -> None:
        self._nudges.put(None)

    def sleep(self, seconds: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._nudges.get(timeout=seconds and min(seconds, threading.TIMEOUT_MAX))


class Future(Coroutine[Any, Any, T_co], Generic[T_co]):
    """A result that any thread can wait for with `get`, and any event loop with `await`.

    The work goes on whether or not anyone waits, and a wait that times out or is cancelled leaves
    it running. Only `cancel` gives it up.
    """

    __slots__ = ("_callbacks", "_lookout", "_outcome", "_result", "_source")

    def __init__(
        self, source: Source | None = None, lookout: MainThreadReader | None = None
    ) -> None:
        # Threads race to set these two, and the first counts. There is no lock, since Python
        # switches to no other thread or signal handler within a line that calls nothing.
        self._outcome: Outcome | None = None
        self._result: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._source = source
        self._lookout = lookout  # Given if the main thread can find the outcome there by itself.

    def get(self, timeout: float | None = None) -> T_co:
        """Return the result or raise the error. `TimeoutError` after `timeout` seconds."""
        if self._outcome is None:
            self._wait(timeout)
        value, error = self._result or self._produce()
        if error is not None:
            raise error.with_traceback(None)
        result: T_co = value
        return result

    result = get

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Return what `get` would raise, a `TimeoutError` included, or None."""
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

        `get` then raises `concurrent.futures.CancelledError`. Returns False if the future is
        done, or stands for something that cannot be taken back, such as a stop.
        """
        source, cancelled = self._source, concurrent.futures.CancelledError()
        if source is None:
            return False
        self._settle(raising(cancelled))
        source.abandon()
        return self._produce()[1] is cancelled

    def as_asyncio(self) -> asyncio.Future[T_co]:
        """Return a future of the running loop with the same outcome."""
        return asyncio.ensure_future(self)

    def __await__(self) -> Generator[Any, None, T_co]:
        while not self.done():
            yield from self._signal()
        return self.get()

    def send(self, value: None) -> Any:
        """Take a step as a coroutine, so that `asyncio.run` and `create_task` accept a future."""
        if self.done():
            raise StopIteration(self.get())
        return next(iter(self._signal()))

    def throw(self, error: Any, *_: Any) -> NoReturn:
        """End a wait as a coroutine would. The work goes on."""
        raise error

    def close(self) -> None:
        """Do nothing. It is part of the coroutine protocol."""

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Future cannot be sent; send its result, from get() or await")

    def _settle(self, outcome: Outcome) -> None:
        """Finish the future, unless it is done. `outcome` is opened by a thread that waits."""
        self._settle_quietly(outcome)
        if self._callbacks:
            self._run_callbacks()

    def _settle_quietly(self, outcome: Outcome) -> bool:
        """Finish the future and tell nobody. Return whether no other thread or task waits."""
        self._outcome = outcome if self._outcome is None else self._outcome
        self._source = None
        if not self._callbacks:
            return True
        lookout = self._lookout
        if lookout is None or lookout.thread != threading.get_ident():
            return False
        return self._callbacks == [lookout.rouse]

    def _on_done(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, from any thread, when the future is done."""
        self._callbacks.append(callback)
        if self._outcome is not None:
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # Another thread took the last one.
                return
            callback()

    def _forget(self, callback: Callable[[], object]) -> None:
        try:  # noqa: SIM105 (this is in every wait, and `suppress` is slow)
            self._callbacks.remove(callback)
        except ValueError:
            pass

    def _produce(self) -> tuple[Any, BaseException | None]:
        outcome = self._outcome  # First: it is dropped only once there is a result.
        try:
            result = self._result or (value_of(outcome or b""), None)
        except Exception as error:
            result = None, error
        self._result = result = self._result or result
        self._outcome = b""
        return result

    def _wait(self, timeout: float | None) -> None:
        if scope.forked:
            scope.refuse_forked()
        if (outermost := scope.outermost) and outermost.ctx.router.is_cut_into():
            with outermost.ctx.router.making_way():
                return self._wait(timeout)
        source, here, lookout = self._source, scope.current.get(), self._lookout
        cell = here.cell if here and here.cell and here.cell.is_on_its_thread() else None
        if cell and source:
            source.before_wait(blocking=True)
        deadline = None if timeout is None else time.monotonic() + timeout
        if not (lookout and lookout.lend(self._wait_on, cell, deadline)):
            self._wait_on(_Bed(), cell, deadline)
        if self._outcome is None:
            detail = source.describe_wait() if source else ""
            raise TimeoutError(f"no answer within {timeout} s{detail}")

    def _wait_on(
        self, sleeper: Sleeper, cell: "ActorRunner | None", deadline: float | None
    ) -> None:
        self._callbacks.append(rouse := sleeper.rouse)
        try:
            if cell:
                cell.block(self, sleeper, deadline)
            else:
                while self._doze(sleeper, deadline):
                    pass
        finally:
            self._forget(rouse)

    def _doze(self, sleeper: Sleeper, deadline: float | None) -> bool:
        """Sleep once. Return False instead if the future is done or the deadline has passed."""
        seconds = None if deadline is None else deadline - time.monotonic()
        if self._outcome is not None or not (seconds is None or seconds > 0):
            return False
        sleeper.sleep(seconds)
        return True

    def _signal(self) -> asyncio.Future[None]:
        """Return a future of the running loop that finishes when this one does."""
        scope.refuse_forked()
        if source := self._source:
            source.before_wait(blocking=False)
        _need_loop()
        loop = asyncio.get_running_loop()
        signal = loop.create_future()
        wake = functools.partial(_wake, loop, signal)
        signal.add_done_callback(lambda _: self._forget(wake) if signal.cancelled() else None)
        self._on_done(wake)
        return signal


def _need_loop() -> None:
    outermost = scope.outermost
    if outermost and (lookout := outermost.ctx.proc.lookout):
        if lookout.is_delivering():
            raise RuntimeError(
                "this signal handler cannot wait, since it has cut into the arrival of a message "
                "and no answer can come until it returns; wait on another thread instead"
            )
        lookout.need_loop()


def _wake(loop: asyncio.AbstractEventLoop, signal: asyncio.Future[None]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop that waited has been closed.
        loop.call_soon_threadsafe(tasks.finish, signal)


def raising(error: BaseException) -> Producer[Any]:
    """Return a producer that raises `error`."""

    def produce() -> NoReturn:
        raise error

    return produce


def finished(value: T) -> Future[T]:
    """Return a future that is already done."""
    future: Future[T] = Future()
    future._settle(lambda: value)
    return future


def following(work: concurrent.futures.Future[Any], finish: Callable[[Any], T]) -> Future[T]:
    """Return a future for `finish(work.result())`."""
    future: Future[T] = Future()
    work.add_done_callback(lambda _: future._settle(lambda: finish(work.result())))
    return future


def mapped(first: Future[Any], finish: Callable[[Any], T]) -> Future[T]:
    """Return a future for `finish(first.get())`. Cancelling it gives up the work of `first`."""
    future: Future[T] = Future(first._source)
    first._on_done(lambda: future._settle(lambda: finish(first.get())))
    return future
