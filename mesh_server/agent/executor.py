"""Where user code runs."""

import asyncio
import collections
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol

from mesh_server.transport.unix.main_thread_reader import MainThreadReader

Work = Callable[[], object]
Main = Callable[[], Coroutine[Any, Any, None]]
Done = Callable[[BaseException | None], None]


class SerialExecutor(Protocol):
    """Runs jobs one at a time, in order. Any thread may submit; a job must not raise."""

    def submit(self, job: Work, /) -> None:
        """Add a job."""

    def close(self) -> None:
        """Give up the strand's thread after the current job. Only that job may call this."""


class Executor(Protocol):
    """Finds threads and loops for the actors of a proc."""

    def serial_executor(self, name: str) -> SerialExecutor:
        """Return a new strand."""

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on an event loop. Then call `done`, with the error if there was one."""


class _ThreadStrand:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._open = True
        self.submit: Callable[[Work], None] = self._jobs.put

    def close(self) -> None:
        self._open = False

    def work(self) -> None:
        take = self._jobs.get
        while self._open:
            take()()


class _MainStrand:
    """Between jobs, it reads the lanes."""

    def __init__(self, lookout: MainThreadReader, on_close: Callable[[], None]) -> None:
        self._lookout = lookout
        self._on_close = on_close
        self._jobs: collections.deque[Work] = collections.deque()
        self._open = True
        self._asleep = False

    def submit(self, job: Work, /) -> None:
        self._jobs.append(job)
        if self._asleep and threading.get_ident() != self._lookout.thread:
            self._lookout.rouse()

    def close(self) -> None:
        self._open = False
        self._on_close()

    def work(self) -> None:
        jobs, lookout = self._jobs, self._lookout
        while self._open:
            self._asleep = True  # First, so that no submission is missed.
            lookout.idle_until(jobs)
            self._asleep = False
            jobs.popleft()()


class ThreadExecutor:
    """Gives each strand a thread: the main thread, if it is free and was lent with a `lookout`."""

    def __init__(self, lookout: MainThreadReader | None = None) -> None:
        self._lookout = lookout
        self._for_main: queue.SimpleQueue[_MainStrand] = queue.SimpleQueue()
        self._main_is_taken = threading.Lock()

    def serial_executor(self, name: str) -> SerialExecutor:
        """Return a strand with a thread to itself."""
        if self._lookout and self._main_is_taken.acquire(blocking=False):
            main = _MainStrand(self._lookout, self._main_is_taken.release)
            self._for_main.put(main)
            return main
        serial_executor = _ThreadStrand()
        threading.Thread(target=serial_executor.work, name=name, daemon=True).start()
        return serial_executor

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on a thread and a loop of its own."""
        serial_executor = self.serial_executor(name)

        def run() -> None:
            failure = None
            try:
                with asyncio.Runner() as runner:
                    runner.run(main())
            except BaseException as error:
                failure = error
            serial_executor.close()
            done(failure)

        serial_executor.submit(run)

    def work_on_main_thread(self) -> NoReturn:
        """Run the strands that are given the main thread, one after another."""
        while True:
            contextvars.Context().run(self._for_main.get().work)
