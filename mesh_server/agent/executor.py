"""The threads and event loops on which user code runs."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol

from mesh_server.transport import loop as io
from mesh_server.transport.unix import main_thread_reader, reading_loop
from mesh_server.transport.unix.main_thread_reader import ReadingQueue

Work = Callable[[], object]
Main = Callable[[], Coroutine[Any, Any, None]]
Done = Callable[[BaseException | None], None]


class SerialExecutor(Protocol):
    """Runs functions one at a time, in the order submitted. They must not raise."""

    def submit(self, work: Work, /) -> None:
        """Queue a function. Any thread may call, and it takes no lock."""

    def close(self) -> None:
        """Give up the thread after the current function. Only that function may call this."""


class Executor(Protocol):
    """Finds threads and loops for the actors of a proc."""

    def serial_executor(self, name: str) -> SerialExecutor:
        """Return a new serial executor. `name` names its thread."""

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on an event loop. Then call `done`, with the error if there was one."""


class _OnThread:
    """A serial executor for the thread that calls `run`."""

    def __init__(
        self, work: queue.SimpleQueue[Work] | ReadingQueue[Work], on_close: Work = lambda: None
    ) -> None:
        self._take = work.get
        self._on_close = on_close
        self._open = True
        self.submit: Callable[[Work], None] = work.put

    def close(self) -> None:
        self._open = False
        self._on_close()

    def run(self) -> None:
        take = self._take
        while self._open:
            if io.forked:
                io.refuse_forked()
            take()()


class _LikeMainThread(threading.Thread):
    """A daemon thread whose own threads, like those of the main thread, are no daemons by default.

    A new thread copies the `daemon` of the thread that makes it, so this one denies it to itself.
    """

    _is_running = False

    def run(self) -> None:
        self._is_running = True  # Python has by now decided not to wait for this thread at exit.
        super().run()

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not (self._is_running and threading.get_ident() == self.ident)


class ThreadExecutor:
    """Gives each actor a thread. With `use_main_thread`, that is the main thread if it is free.

    Without it the process is the script's, which joins its threads before any cleanup can end them.
    There, the threads that an actor starts are daemons by default.
    """

    def __init__(self, *, use_main_thread: bool = False) -> None:
        self._use_main_thread = use_main_thread
        self._for_main: queue.SimpleQueue[_OnThread] = queue.SimpleQueue()
        self._main_is_taken = threading.Lock()

    def serial_executor(self, name: str) -> SerialExecutor:
        """Return a serial executor with a thread to itself."""
        if self._use_main_thread and self._main_is_taken.acquire(blocking=False):
            reader = main_thread_reader.current
            work = ReadingQueue[Work](reader) if reader else queue.SimpleQueue[Work]()
            main = _OnThread(work, self._main_is_taken.release)
            self._for_main.put(main)
            return main
        executor = _OnThread(queue.SimpleQueue())
        kind = _LikeMainThread if self._use_main_thread else threading.Thread
        kind(target=executor.run, name=name, daemon=True).start()
        return executor

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on a thread and a loop of its own."""
        executor = self.serial_executor(name)

        def run() -> None:
            failure = None
            try:
                with asyncio.Runner(loop_factory=reading_loop.new_event_loop) as runner:
                    runner.run(main())
            except BaseException as error:
                failure = error
            asyncio.set_event_loop(None)
            executor.close()
            done(failure)

        executor.submit(run)

    def work_on_main_thread(self) -> NoReturn:
        """Run the serial executors that are given the main thread, one after another."""
        while True:
            contextvars.Context().run(self._for_main.get().run)
