"""An actor whose endpoints are coroutines."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from mesh_api.v1.agent_pb2 import Supervise
from mesh_client.actors.actor import options_of
from mesh_client.actors.runner import ActorRunner
from mesh_server.agent.executor import Executor
from mesh_server.agent.mailbox import Message, SenderState


async def _resolved(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


class AsyncActorRunner(ActorRunner):
    """Runs each message as a task. Only after a concurrent one does the next start at once."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._started = False
        self._loop_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running: dict[asyncio.Task[None], Message] = {}
        self._serial: asyncio.Task[None] | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._cancelled: set[asyncio.Task[None]] = set()
        self._must_clean_up = False
        self._finish = asyncio.Event()
        self._woken = False

    def start(self, executor: Executor) -> None:
        """Find the actor a loop, and construct it there."""
        executor.run_async(self.name, self._live, self._on_loop_closed)
        self._started = True

    def wake(self) -> None:
        """Have the loop look at the mailbox."""
        if self._loop and not self._woken:
            self._woken = True
            self._post(self._pump)

    def cancel(self, customer: SenderState, call_id: int) -> None:
        """Cancel the task of a call, if it is running."""

        def cancel_now() -> None:
            for task, message in self._running.items():
                if message.customer is customer and message.call_id == call_id:
                    self._cancel(task)

        self._post(cancel_now)

    def running(self) -> list[Message]:
        """Return the messages whose tasks have not ended."""
        return list(self._running.values())

    def clean_up(self) -> None:
        """Cancel what is running, and run the cleanup."""
        self._mailbox.seal()
        self._must_clean_up = True
        self._post(self._finish.set)
        if self._loop_closed or not self._started:
            self._report_ended()

    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the wait stops the loop, or is that of a message which must end first."""
        if not self.is_on_its_thread():
            return False
        return blocking or asyncio.current_task() in (self._serial, self._supervisor)

    def _post(self, callback: Callable[[], object]) -> None:
        if self._loop:
            with contextlib.suppress(RuntimeError):  # The actor has ended, and its loop with it.
                self._loop.call_soon_threadsafe(callback)

    def _on_loop_closed(self, error: BaseException | None) -> None:
        self._loop_closed = True
        if error:
            self.fail(error, "in its event loop")
        if self._must_clean_up:
            self._report_ended()

    async def _live(self) -> None:
        self._construct()
        self._loop = asyncio.get_running_loop()
        if not self._must_clean_up:
            self._pump()
            await self._finish.wait()
        unfinished = [*self._running, *filter(None, [self._supervisor])]
        for task in unfinished:
            self._cancel(task)
        await asyncio.gather(*unfinished, return_exceptions=True)
        try:
            await _resolved(self._begin_cleanup())
        except BaseException as error:
            self._report_cleanup_error(error)

    def _pump(self) -> None:
        self._woken = False
        if self._has_reports():
            self._supervising = True
            self._supervisor = asyncio.create_task(self._supervise(self._reports.popleft()))
        while self._serial is None and not self._supervising:
            while self._interludes:
                self._interludes.popleft()()
            stopping = self._mailbox.refusal  # Read first: once it is set, nothing more comes in.
            message = self._mailbox.take()
            if message is None:
                if stopping and not self._running and not self._mailbox.sealed:
                    self._report_drained()
                return
            task = asyncio.create_task(self._run(message))
            self._running[task] = message
            task.add_done_callback(self._on_done)
            mark = options_of(getattr(type(self._instance), message.frame.endpoint, None))
            if not (mark and mark.concurrent):
                self._serial = task
                self._mailbox.repay(message)

    async def _run(self, message: Message) -> None:
        self._enter(message)
        try:
            value, is_answer = self._invoke(message)
            value = await _resolved(value)
            if is_answer:
                self._reply(message, value)
        except BaseException as error:
            if asyncio.current_task() not in self._cancelled:
                self._reply_error(message, error)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        message = self._running.pop(task)
        self._cancelled.discard(task)
        if task is self._serial:
            self._serial = None
        else:  # Or a sender could start any number of concurrent calls.
            self._mailbox.repay(message)
        if self._mailbox.refusal:
            self._report_progress()
        self._pump()

    def _cancel(self, task: asyncio.Task[None]) -> None:
        self._cancelled.add(task)
        task.cancel()

    async def _supervise(self, report: Supervise) -> None:
        self._enter()
        failure = self.ctx.failures.get(report.failure)
        try:
            for handler in self._handlers(report):
                if await _resolved(handler(failure)):
                    break
            else:
                self._leave_unhandled(report)
        except BaseException as error:
            if asyncio.current_task() not in self._cancelled:
                self.fail(error, "while handling that failure", report.failure)
        self._supervising, self._supervisor = False, None
        self._pump()

    def _supervise_while_blocked(self) -> None:
        """An async handler must wait, since the blocked `get` has stopped the loop."""
        while self._has_reports() and not self._needs_loop(self._reports[0]):
            self._supervise_in_turn(lambda result: result)
