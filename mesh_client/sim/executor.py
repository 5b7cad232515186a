"""Runs the actors of thousands of procs on a few threads."""

import asyncio
import collections
import contextlib
import contextvars
import threading
import time
from typing import Any

from mesh_client.calls import scope
from mesh_client.calls.scope import RunningActor
from mesh_server.agent.executor import Done, Main, SerialExecutor, Work

_CORE_THREADS = 2
_STUCK_SECONDS = 0.002
_STUCK_LOOKS = 3  # After one look, the threads may only have been waiting for the GIL.
_SPARE_SECONDS = 1.0


class Pool:
    """Adds a spare thread when jobs wait and no thread comes back for one. Idle spares end."""

    def __init__(self) -> None:
        self._jobs: collections.deque[Work] = collections.deque()
        self._work = threading.Condition(threading.Lock())
        self._wanted = threading.Event()
        self._taken = 0
        self._idle = 0
        self._open = True
        threading.Thread(target=self._watch, name="mesh-sim-watch", daemon=True).start()
        for _ in range(_CORE_THREADS):
            self._add_thread(is_spare=False)

    def submit(self, job: Work) -> None:
        """Have a job run. Any thread may call."""
        with self._work:
            self._jobs.append(job)
            self._work.notify()
        if not self._wanted.is_set():
            self._wanted.set()

    def close(self) -> None:
        """Let the threads end once no job is left."""
        with self._work:
            self._open = False
            self._work.notify_all()
        self._wanted.set()

    def _add_thread(self, *, is_spare: bool) -> None:
        threading.Thread(target=self._serve, args=[is_spare], name="mesh-sim", daemon=True).start()

    def _serve(self, is_spare: bool) -> None:
        while job := self._take(is_spare):
            job()
            del job

    def _take(self, is_spare: bool) -> Work | None:
        """A spare takes the newest job, which is most likely what the blocked ones wait for."""
        with self._work:
            self._idle += 1
            self._work.wait_for(
                lambda: self._jobs or not self._open, _SPARE_SECONDS if is_spare else None
            )
            self._idle -= 1
            if not self._jobs:
                return None
            self._taken += 1
            return self._jobs.pop() if is_spare else self._jobs.popleft()

    def _watch(self) -> None:
        while self._open or self._jobs:
            self._wanted.wait()
            self._wanted.clear()
            while self._jobs:
                if all(self._is_stuck() for _ in range(_STUCK_LOOKS)):
                    with contextlib.suppress(RuntimeError):  # None can start now; look again.
                        self._add_thread(is_spare=True)

    def _is_stuck(self) -> bool:
        taken = self._taken
        time.sleep(_STUCK_SECONDS)
        return bool(self._jobs) and taken == self._taken and not self._idle


class _Strand:
    """Holds a thread only while it has jobs. Its context variables go with it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._jobs: collections.deque[Work] = collections.deque()
        self._lock = threading.Lock()
        self._context = contextvars.Context()
        self._open = True

    def submit(self, job: Work, /) -> None:
        with self._lock:
            if self._open:
                self._jobs.append(job)
                if len(self._jobs) == 1:
                    self._pool.submit(self._run)

    def close(self) -> None:
        self._open = False

    def _run(self) -> None:
        while True:
            self._context.run(self._jobs[0])
            with self._lock:
                self._jobs.popleft()
                if not (self._open and self._jobs):
                    self._jobs.clear()
                    return


class _SharedLoop:
    """An event loop with a thread. The tasks that an actor starts on it end with that actor."""

    def __init__(self, name: str) -> None:
        self.actors = 0
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._make_task)
        self._lives: set[asyncio.Task[None]] = set()
        self._started: dict[RunningActor, set[asyncio.Task[Any]]] = {}
        self._over = asyncio.Event()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def start(self, main: Main, done: Done) -> None:
        def begin() -> None:
            life = self._loop.create_task(self._live(main, done))
            self._lives.add(life)
            life.add_done_callback(self._lives.discard)

        self._loop.call_soon_threadsafe(begin, context=contextvars.Context())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._over.set)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            while not self._over.is_set():
                with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From one actor's task.
                    runner.run(self._over.wait())

    def _make_task(self, loop: Any, work: Any, /, **options: Any) -> asyncio.Task[Any]:
        task, here = asyncio.Task(work, loop=loop, **options), scope.current.get()
        if here and here.actor and asyncio.current_task(loop):  # A callback's scope is anyone's.
            started = self._started.setdefault(here.actor, set())
            started.add(task)
            task.add_done_callback(started.discard)
        return task

    async def _live(self, main: Main, done: Done) -> None:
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


class SharedExecutor:
    """The `Executor` of all simulated procs."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._loops: dict[str, _SharedLoop] = {}
        self._lock = threading.Lock()

    def serial_executor(self, name: str) -> SerialExecutor:
        """Return a strand on the pool."""
        return _Strand(self._pool)

    def run_async(self, name: str, main: Main, done: Done) -> None:
        """Run `main()` on the loop of its mesh's name, so that it may block on another mesh."""
        with self._lock:
            loop = self._loops[name] = self._loops.get(name) or _SharedLoop(name)
            loop.actors += 1

        def leave(error: BaseException | None) -> None:
            with self._lock:
                loop.actors -= 1
                if not loop.actors:
                    self._loops.pop(name).close()
            done(error)

        loop.start(main, leave)

    def close(self) -> None:
        """Let the pool's threads end. A loop ends with its last actor."""
        self._pool.close()
