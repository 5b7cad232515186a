"""Runs the actors of thousands of procs on a bounded number of threads."""

import asyncio
import collections
import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from mesh_client.calls import scope
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.executor import Done, Main, SerialExecutor, ThreadExecutor, Work
from mesh_server.model import descriptors

OWN_THREADS_PER_NAME = 128
OWN_THREADS = 512
_CORE_THREADS = 2
_STUCK_SECONDS = 0.002
_STUCK_CHECKS = 3  # After one check, the threads may only have been waiting for the GIL.
_SPARE_SECONDS = 1.0


class _ThreadPool:
    """Adds a spare thread when jobs wait and no thread comes back for one. Idle spares end."""

    def __init__(self) -> None:
        self._jobs: collections.deque[Work] = collections.deque()
        self._tickets: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """A True for each job, and then a False once the pool is closed."""
        self._to_watch: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._taken = 0
        self._idle = 0
        threading.Thread(target=self._watch, name="mesh-sim-watch", daemon=True).start()
        for _ in range(_CORE_THREADS):
            self._add_thread(is_spare=False)

    def submit(self, job: Work) -> None:
        self._jobs.append(job)
        self._tickets.put(True)
        if self._to_watch.empty():
            self._to_watch.put(True)

    def close(self) -> None:
        """Let the threads end once no job is left."""
        self._tickets.put(False)
        self._to_watch.put(False)

    def _add_thread(self, *, is_spare: bool) -> None:
        threading.Thread(target=self._serve, args=[is_spare], name="mesh-sim", daemon=True).start()

    def _serve(self, is_spare: bool) -> None:
        # A spare takes the newest job, which is most likely what the blocked threads wait for.
        take = self._jobs.pop if is_spare else self._jobs.popleft
        while self._wait_for_job(_SPARE_SECONDS if is_spare else None):
            self._taken += 1
            take()()

    def _wait_for_job(self, seconds: float | None) -> bool:
        self._idle += 1
        try:
            if not (has_job := self._tickets.get(timeout=seconds)):
                self._tickets.put(False)  # For the next thread.
            return has_job
        except queue.Empty:
            return False
        finally:
            self._idle -= 1

    def _watch(self) -> None:
        while self._to_watch.get():
            while self._jobs:
                if all(self._is_stuck() for _ in range(_STUCK_CHECKS)):
                    with contextlib.suppress(RuntimeError):  # None can start now; check again.
                        self._add_thread(is_spare=True)

    def _is_stuck(self) -> bool:
        taken = self._taken
        time.sleep(_STUCK_SECONDS)
        return bool(self._jobs) and taken == self._taken and not self._idle


class _PooledExecutor:
    """A `SerialExecutor` that holds a thread only while it has jobs. It has its own context."""

    def __init__(self, pool: _ThreadPool) -> None:
        self._pool = pool
        self._jobs: collections.deque[Work] = collections.deque()
        self._is_scheduled = threading.Lock()  # A flag that is set atomically. Nobody waits for it.
        self._context = contextvars.Context()
        self._open = True

    def submit(self, job: Work, /) -> None:
        if self._open:
            self._jobs.append(job)
            self._schedule()

    def close(self) -> None:
        self._open = False
        self._jobs.clear()

    def _schedule(self) -> None:
        if self._jobs and self._is_scheduled.acquire(blocking=False):
            self._pool.submit(self._run)

    def _run(self) -> None:
        while self._open and self._jobs:
            self._context.run(self._jobs.popleft())
        if self._open:
            self._is_scheduled.release()
            self._schedule()  # For a job that came just before the release.


class _SharedLoop:
    """An event loop with a thread. The tasks that an actor starts on it end with that actor."""

    def __init__(self, name: str) -> None:
        self.actors = 0
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._make_task)
        self._mains: set[asyncio.Task[None]] = set()
        self._started: dict[RunningActor, set[asyncio.Task[Any]]] = {}
        self._closed = asyncio.Event()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, main: Main, done: Done) -> None:
        def begin() -> None:
            task = self._loop.create_task(self._run_actor(main, done))
            self._mains.add(task)
            task.add_done_callback(self._mains.discard)

        self._loop.call_soon_threadsafe(begin, context=contextvars.Context())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            while not self._closed.is_set():
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From one actor's task.
                    runner.run(self._closed.wait())

    def _make_task(self, loop: Any, work: Any, /, **options: Any) -> asyncio.Task[Any]:
        task, here = asyncio.Task(work, loop=loop, **options), scope.current.get()
        if here and here.actor and asyncio.current_task(loop):  # A callback's scope is anyone's.
            started = self._started.setdefault(here.actor, set())
            started.add(task)
            task.add_done_callback(started.discard)
        return task

    async def _run_actor(self, main: Main, done: Done) -> None:
        failure = None
        try:
            await main()
        except BaseException as error:
            failure = error
        here = scope.current.get()
        left = list(self._started.pop(here.actor, ())) if here and here.actor else []
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)
        done(failure)


class _OwnThread:
    """A `SerialExecutor` with a thread to itself, which says when it has closed."""

    def __init__(self, name: str, on_close: Callable[["_OwnThread"], object]) -> None:
        self._executor = ThreadExecutor().serial_executor(name)
        self._on_close = on_close

    def submit(self, job: Work, /) -> None:
        self._executor.submit(job)

    def close(self) -> None:
        self._executor.close()
        self._on_close(self)


class SharedExecutor:
    """The `Executor` of all simulated procs.

    An actor gets a thread to itself, as in a real job, until its name or the whole simulation has
    used up its share of those. The rest share threads.
    """

    def __init__(self) -> None:
        descriptors.raise_limit()  # Each event loop takes three.
        self._pool = _ThreadPool()
        self._loops: dict[str, _SharedLoop] = {}
        self._own: dict[_OwnThread | _SharedLoop, str] = {}
        """The threads that serve one actor each, with its name."""
        self._lock = threading.Lock()

    def serial_executor(self, name: str) -> SerialExecutor:
        with self._lock:
            if not self._has_room(name):
                return _PooledExecutor(self._pool)
            self._own[thread := _OwnThread(name, self._release)] = name
            return thread

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on a loop of its own, or else on one that only its name shares."""
        with self._lock:
            if self._has_room(name):
                self._own[loop := _SharedLoop(name)] = name
            else:
                loop = self._loops[name] = self._loops.get(name) or _SharedLoop(name)
            loop.actors += 1

        def leave(error: BaseException | None) -> None:
            with self._lock:
                loop.actors -= 1
                if not loop.actors:
                    loop.close()
                    if self._own.pop(loop, None) is None:
                        del self._loops[name]
            done(error)

        loop.start(main, leave)

    def close(self) -> None:
        """Let the threads end once they have no job left. A loop ends with its last actor."""
        self._pool.close()
        with self._lock:
            for thread in self._own:
                if isinstance(thread, _OwnThread):
                    thread.submit(thread.close)

    def _has_room(self, name: str) -> bool:
        names = list(self._own.values())
        return len(names) < OWN_THREADS and names.count(name) < OWN_THREADS_PER_NAME

    def _release(self, thread: _OwnThread) -> None:
        with self._lock:
            self._own.pop(thread, None)
