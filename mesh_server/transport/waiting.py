"""The one way to wait. Every future, channel and blocked send waits here.

What is waited for is a predicate and a list of listeners. Whoever makes the predicate true calls
`notify` on the list. No lock is involved, so a signal handler or a finalizer may wait in the middle
of any other wait or send.

This module alone knows how each kind of caller sleeps: the main thread reads the Unix links
itself, other threads sleep on a queue, and a task waits for a future of its own loop.
"""

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, Self

from mesh_server.transport import loop as io
from mesh_server.transport.unix import main_thread_reader
from mesh_server.transport.unix.reading_loop import ReadingLoop, submit

Listeners = list[Callable[[], object]]
"""Callbacks for a change. Any thread may call one, more than once, and it must not block."""


class Waiter(Protocol):
    """Where one thread sleeps."""

    def wake(self) -> None:
        """End the current or the next `wait_once`. Any thread may call."""

    def wait_once(self, seconds: float | None, /) -> None:
        """Sleep for at most `seconds`. It may return early for no reason."""


class BlockedActor(Protocol):
    """An actor, which must still handle its meshes' failures while its thread is blocked."""

    listeners: Listeners
    """Notified when `while_blocked` has something to do."""
    blocked_on: object
    """What the actor's thread is blocked for, or None. The search for deadlocks reads it."""

    def is_on_its_thread(self) -> bool:
        """Whether the running code is on the actor's own thread."""

    def while_blocked(self) -> None:
        """Handle the failures that have come in. Raises to end the wait."""


current_actor: contextvars.ContextVar[BlockedActor | None] = contextvars.ContextVar(
    "actormesh.waiting", default=None
)


class ThreadWaiter:
    """A `Waiter` for a thread that leaves all reading to the I/O loop."""

    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        """End the current or the next `wait_once`."""
        self._wakes.put(None)

    def wait_once(self, seconds: float | None) -> None:
        """Sleep until woken, or for `seconds`."""
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=seconds and min(seconds, threading.TIMEOUT_MAX))


class Flag:
    """Like `threading.Event`, but without a lock that an interrupted waiter could be holding."""

    def __init__(self) -> None:
        self.is_set = False
        self._listeners: Listeners = []

    def set(self) -> None:
        """Set the flag, and wake those who wait for it."""
        self.is_set = True
        notify(self._listeners)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the flag is set. Returns False if `timeout` seconds pass first."""
        return self.is_set or block_until(lambda: self.is_set, self._listeners, timeout)


def notify(listeners: Listeners) -> None:
    """Call each listener. Any thread may."""
    for listener in listeners[:]:
        listener()


def unlisten(listeners: Listeners, listener: Callable[[], object]) -> None:
    """Remove a listener, if it is there."""
    try:  # noqa: SIM105 (every wait runs this, and `suppress` is slow)
        listeners.remove(listener)
    except ValueError:
        pass


def can_block() -> bool:
    """Whether messages can still arrive while the running code blocks.

    That is false only for a finalizer that Python has run inside the runtime's own I/O.
    """
    reader = main_thread_reader.current
    return threading.get_ident() != io.thread_id and not (reader and reader.is_in_system_call())


def block_until(
    is_done: Callable[[], object],
    listeners: Listeners,
    timeout: float | None = None,
    read_links: bool = False,
    supervise: bool = False,
    subject: object = None,
) -> bool:
    """Block the calling thread until `is_done()`. Returns False if `timeout` seconds pass first.

    Args:
        read_links: The wait will probably be ended by a call or a small reply. The main thread
            then reads the Unix links itself, which saves a hand-off from the I/O loop.
        supervise: If this is an actor's thread, the actor handles failures in the meantime.
        subject: What is waited for, to be that actor's `blocked_on`.

    Raises:
        RuntimeError: In a forked child, or if not `can_block()`.
    """
    if io.forked:
        io.refuse_forked()
    actor = current_actor.get() if supervise else None
    if actor and not actor.is_on_its_thread():
        actor = None
    reader = main_thread_reader.current
    if read_links and reader and not reader.in_use and reader.thread == threading.get_ident():
        try:
            reader.in_use = reader.may_sleep = True
            return _wait(reader, is_done, listeners, timeout, actor, subject)
        finally:
            reader.in_use = reader.may_sleep = False
    if not can_block():
        raise RuntimeError(
            "this finalizer cannot wait: Python ran it inside the runtime's own I/O, so no reply "
            "can arrive until it returns. What it has sent is still delivered"
        )
    if reader:
        reader.leave_links_to_loop()
    return _wait(ThreadWaiter(), is_done, listeners, timeout, actor, subject)


class Change(asyncio.Future[Any]):
    """A future of the running loop, which the next `notify` of some listeners finishes."""

    __slots__ = ("_listeners", "_on_cancel")

    def follow(
        self,
        is_done: Callable[[], object],
        listeners: Listeners,
        on_cancel: Callable[[], object] | None = None,
    ) -> Self:
        """Start listening, and finish at once if `is_done()`. Call it once."""
        if io.forked:
            io.refuse_forked()
        if type(self.get_loop()) is not ReadingLoop and (reader := main_thread_reader.current):
            reader.leave_links_to_loop()
        self._listeners, self._on_cancel = listeners, on_cancel
        listeners.append(self)
        if is_done():
            self()
        return self

    def __call__(self) -> None:
        """Hear of the change, on any thread."""
        submit(self.get_loop(), self._finish)
        unlisten(self._listeners, self)

    def cancel(self, msg: object = None) -> bool:
        """Stop listening, and cancel this wait."""
        if was_waiting := super().cancel(msg):
            unlisten(self._listeners, self)
            if self._on_cancel:
                self._on_cancel()
        return was_waiting

    def _finish(self) -> None:
        if not self.done():
            self.set_result(None)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that runs on this thread, if any."""
    return asyncio._get_running_loop()  # noqa: SLF001 (asyncio exports it, despite its name)


def _wait(
    waiter: Waiter,
    is_done: Callable[[], object],
    listeners: Listeners,
    timeout: float | None,
    actor: BlockedActor | None,
    subject: object,
) -> bool:
    deadline = None if timeout is None else time.monotonic() + timeout
    wake, outer = waiter.wake, actor and actor.blocked_on
    try:
        listeners.append(wake)
        if actor:
            actor.blocked_on = subject
            actor.listeners.append(wake)
        while True:
            done = is_done()
            if actor:  # After the check, so that a failure which came before the result is seen.
                actor.while_blocked()
            if done:
                return True
            if deadline is None:
                waiter.wait_once(None)
            elif (seconds := deadline - time.monotonic()) > 0:
                waiter.wait_once(seconds)
            else:
                return bool(is_done())
    finally:
        unlisten(listeners, wake)
        if actor:
            actor.blocked_on = outer
            unlisten(actor.listeners, wake)
