"""An asyncio loop for the main thread, which reads the Unix links whenever it would sleep.

It is to an async actor what `block_until` is to sync code: calls and replies reach the actor with
no hand-off from the I/O loop. In all else it is asyncio's own loop.
"""

import asyncio
import collections
import contextlib
import contextvars
import functools
import select
import selectors
import threading
import time
from collections.abc import Callable, Coroutine, Sized
from typing import Any

from mesh_server.transport import loop as io
from mesh_server.transport.unix import main_thread_reader
from mesh_server.transport.unix.main_thread_reader import PAUSE_SECONDS, MainThreadReader

Callback = Callable[[], object]
Work = Coroutine[Any, Any, None]

_BUSY_READ_SECONDS = PAUSE_SECONDS / 4
"""How often a loop that never sleeps reads, so that the I/O loop need not compete for the GIL."""


class _Selector(selectors.EpollSelector):
    """Sleeps in the reader's poll, which also watches this selector's own descriptors."""

    ready: Sized
    """The callbacks that the loop itself will run next."""

    def __init__(self, reader: MainThreadReader) -> None:
        super().__init__()
        self._reader = reader
        self.callbacks: collections.deque[Callback] = collections.deque()
        self._next_read = 0.0
        # Edge-triggered, or a `get()` that blocks the loop would spin on the loop's events.
        reader.poll.register(self.fileno(), select.EPOLLIN | select.EPOLLET)

    def submit(self, callback: Callback) -> None:
        self.callbacks.append(callback)
        self._reader.wake()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if io.forked:
            return super().select(timeout)
        callbacks = self.callbacks
        if (timeout != 0 and not callbacks) or time.perf_counter() > self._next_read:
            self._reader.read(self._has_work, timeout)
            self._next_read = time.perf_counter() + _BUSY_READ_SECONDS
        while callbacks:
            self.run_callbacks()
            # Those that they have submitted need no new turn, unless that keeps others waiting.
            if self.ready or time.perf_counter() > self._next_read:
                break
        return super().select(0)

    def run_callbacks(self) -> None:
        """Run the callbacks that have been submitted so far."""
        for _ in range(len(self.callbacks)):
            self.callbacks.popleft()()

    def _has_work(self) -> object:
        """Ask within the reader's wait, where a signal handler's `get()` cannot take the edge."""
        return self.callbacks or self.ready or super().select(0)


class ReadingLoop(asyncio.SelectorEventLoop):
    """The loop of an async actor that has the main thread."""

    _ready: Sized
    _selector: _Selector

    def __init__(self, reader: MainThreadReader) -> None:
        selector = _Selector(reader)
        super().__init__(selector)
        selector.ready = self._ready
        self.submit = selector.submit
        self._new_task_context: contextvars.Context | None = None

    def new_task(self, work: Work, context: contextvars.Context) -> asyncio.Task[None]:
        """Make a task. If nothing is ahead of it, its first step costs no turn of the loop."""
        if self._ready or self.get_debug():
            if self._selector.callbacks:  # An earlier task's first step may be among them.
                self.call_soon(self._selector.run_callbacks)
            return asyncio.Task(work, loop=self, context=context)
        self._new_task_context = context
        try:
            self.call_soon = self._submit_first_step  # type: ignore[assignment,method-assign]
            return asyncio.Task(work, loop=self, context=context)
        finally:
            del self.call_soon
            self._new_task_context = None

    def _submit_first_step(
        self, step: Callback, *args: Any, context: contextvars.Context | None = None
    ) -> object:
        """Stand in for `call_soon`, which a new task calls once, with its context."""
        # Any other caller is a signal handler or a finalizer.
        if context is None or context is not self._new_task_context:
            return super().call_soon(step, *args, context=context)
        self.submit(functools.partial(context.run, step))
        return None


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Make a loop, as this thread's current one. It reads the links if this thread may.

    A user who has chosen another kind of loop, such as uvloop's, gets that.
    """
    loop, reader = asyncio.new_event_loop(), main_thread_reader.current
    is_default = type(loop) is asyncio.SelectorEventLoop
    if is_default and reader and reader.thread == threading.get_ident():
        loop.close()
        loop = ReadingLoop(reader)
    asyncio.set_event_loop(loop)
    return loop


def new_task(loop: Any, work: Work, context: contextvars.Context) -> asyncio.Task[None]:
    """Make a task on the running `loop`, past its task factory. `work` must not raise."""
    if type(loop) is ReadingLoop:
        return loop.new_task(work, context)
    return asyncio.Task(work, loop=loop, context=context)


def submit(loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    """Have `loop` run `callback`, which must not raise, unless the loop has closed.

    Any thread may call. On a `ReadingLoop` it costs no system call unless the loop is asleep.
    """
    if type(loop) is ReadingLoop:
        loop.submit(callback)
    else:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)
