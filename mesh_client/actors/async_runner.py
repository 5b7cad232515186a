"""Runs an actor whose endpoints are coroutines."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import types
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from mesh_api.v1.agent_pb2 import Supervise
from mesh_client.actors import background_tasks, hooks, interrupts
from mesh_client.actors.actor import options_of
from mesh_client.actors.runner import ActorRunner
from mesh_client.actors.stream_writer import StreamWriter
from mesh_client.actors.torch_modes import WithOwnModes
from mesh_server.agent.executor import Executor
from mesh_server.agent.mailbox import Message, SenderState, StreamCall, StreamStep
from mesh_server.model.limits import CLEANUP_SECONDS
from mesh_server.transport.unix import reading_loop
from mesh_server.transport.wakeup import Wakeup

_THREAD_SECONDS = 2.0
_AWAIT_SECONDS = 0.5  # How long an endpoint that is cut off gets to reach an `await`.
_LOCKSTEP_SECONDS = 2.0  # How long the ranks of a closed stream get to finish their step together.
_BATCH_SIZE = 256  # How many concurrent calls start before timers and sockets get a turn.
_NO_HOOKS = contextlib.nullcontext()


async def _resolved(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result


class _RunningStream:
    """A generator's task, which keeps it from start to end, as `async with` blocks need."""

    def __init__(self, writer: StreamWriter, task: asyncio.Task[None], is_serial: bool) -> None:
        self.writer = writer
        self.task = task
        self.is_serial = is_serial
        self.next_step: asyncio.Future[None] | None = None
        """What the task waits for while it is paused."""


class AsyncActorRunner(ActorRunner):
    """Runs each message as a task. The next one starts when it ends, or at once if concurrent."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._started = False
        self._loop_closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: dict[asyncio.Task[None], Message] = {}
        self._serial_task: asyncio.Task[None] | None = None
        """The task of the message that the next one must wait for."""
        self._streams: dict[Message, _RunningStream] = {}
        self._batch_left = _BATCH_SIZE
        self._cancelled: set[asyncio.Task[None]] = set()
        self._context = contextvars.Context()
        """As the constructor has left it. Each message runs in a copy."""
        self._must_clean_up = False
        self._is_cleaned_elsewhere = False
        self._finish = asyncio.Event()
        self._wakeup = Wakeup(self._call_soon, self._advance)

    def start(self, executor: Executor) -> None:
        """Find the actor a loop, and construct it there."""
        self._threads = executor
        executor.run_async(self.name, self._main, self._on_loop_closed)
        self._started = True

    def wake(self) -> None:
        """Have the actor's loop look at its mailbox."""
        if self._loop:
            self._wakeup.request()

    def cancel(self, sender: SenderState, call_id: int) -> None:
        """Cancel the task of a call, if it is running."""

        def cancel_now() -> None:
            for task, message in self._tasks.items():
                if message.sender is not sender or message.call_id != call_id:
                    continue
                if not isinstance(message, StreamCall):
                    self._cancel(task)
                elif message.is_lockstep:
                    task.get_loop().call_later(_LOCKSTEP_SECONDS, self._cancel_step, message)
                else:
                    self._cancel_step(message)

        self._call_soon(cancel_now)

    def running(self) -> Mapping[Message, asyncio.Task[None]]:
        """Return the messages whose tasks have not ended, each with its task."""
        return {message: task for task, message in self._tasks.copy().items()}

    def blocker(self) -> Message | None:
        """Return the running message that is not concurrent."""
        task = self._serial_task
        return self._tasks.get(task) if task else None

    def interrupt_running_code(self) -> None:
        """Raise `asyncio.CancelledError` in the message that holds the loop, if one does."""
        for task in self._tasks.copy():
            self._raise_in(task)

    def _interrupt(self, message: Message) -> None:
        def cancel_now() -> None:
            if turn.acquire(blocking=False) and (task := self.running().get(message)):
                self._cancel(task)

        def force() -> None:
            """Interrupt an endpoint that never awaits, and so keeps its loop from cancelling it."""
            task = self.running().get(message)
            if task and turn.acquire(blocking=False) and not self._interrupt_task(task):
                self._call_soon(lambda: self._cancel(task))

        turn = threading.Lock()  # Only one of the two acts: twice would cut a `finally` short.
        self._call_soon(cancel_now)
        self.ctx.proc.loop.call_later(_AWAIT_SECONDS, force)

    def _interrupt_thread(self) -> bool:
        return any(map(self._interrupt_task, self._tasks.copy()))

    def _interrupt_task(self, task: asyncio.Task[None]) -> bool:
        if was_running := self._raise_in(task):
            self._cancelled.add(task)
        return was_running

    def _raise_in(self, task: asyncio.Task[None]) -> bool:
        step: Any = task.get_coro()
        return interrupts.interrupt(self.thread, self.listeners, lambda: step.cr_running)

    def _abandon(self) -> None:
        if self._finish.is_set():  # Its loop runs, so its tasks are unwinding.
            self.ctx.proc.loop.call_later(CLEANUP_SECONDS, super()._abandon)
        else:
            super()._abandon()

    def _leave_threads(self) -> None:
        """End an actor whose loop cannot close, as a cut-off `to_thread` is still running."""
        if not self._has_reported_end:
            self.ctx.has_stuck_thread = True
            self._report_dropped("")
            self._report_ended()

    def _start_cleanup(self) -> None:
        self._must_clean_up = True
        self._call_soon(self._finish.set)
        if self._loop_closed or not self._started:
            self._report_ended()

    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the wait blocks the actor's loop, or a task that later messages wait for."""
        if not self.is_on_its_thread():
            return False
        return blocking or asyncio.current_task() in (self._serial_task, self.supervisor)

    def _call_soon(self, callback: Callable[[], object]) -> None:
        if self._loop:
            reading_loop.submit(self._loop, callback)

    def _on_loop_closed(self, error: BaseException | None) -> None:
        self._loop_closed = True
        if error:
            self.fail(error, "in its event loop")
        if self._must_clean_up and not self._is_cleaned_elsewhere:
            self._report_ended()

    async def _main(self) -> None:
        errors = background_tasks.watch(asyncio.get_running_loop())
        self._construct()
        self._context = contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        if not self._must_clean_up:
            self._start_messages()
            await self._finish.wait()
        unfinished = [*self._tasks, *filter(None, [self.supervisor])]
        for task in set(unfinished) - self._cancelled:  # Twice would cut a `finally` short.
            self._cancel(task)
        await asyncio.gather(*unfinished, return_exceptions=True)
        self._is_cleaned_elsewhere = not self._cleans_once.acquire(blocking=False)
        if self._is_cleaned_elsewhere:
            return
        for variable, value in self._context.items():  # For the cleanup to see.
            variable.set(value)
        try:
            await _resolved(self._begin_cleanup())
        except BaseException as error:
            self._report_cleanup_error(error)
        errors.show_all()
        if self.ctx.owns_process:  # So the loop is the actor's own, and closing it cancels these.
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                if not task.cancelling() and (name := getattr(task.get_coro(), "__name__", "")):
                    self._report_dropped(name)
        if self._cut_off_at:
            io_loop = self.ctx.proc.loop
            io_loop.call_soon_threadsafe(io_loop.call_later, _THREAD_SECONDS, self._leave_threads)

    def _start_messages(self) -> None:
        if self._failures and self._can_supervise():
            self._supervising, work = True, self._supervise(self._failures.popleft())
            self.supervisor = asyncio.create_task(work, context=self._context.copy())
        while self._serial_task is None and not self._supervising and self._batch_left:
            while self._between_messages:
                self._between_messages.popleft()()
            if (message := self.mailbox.take()) is None:
                return
            if not message.is_plain:
                self._take_stream_message(message)
                continue
            options = options_of(getattr(type(self.instance), message.frame.endpoint, None))
            is_concurrent = options and options.concurrent
            context = self._context.copy() if is_concurrent else self._context
            # Not `create_task`, whose factory would take it for a background task.
            task = reading_loop.new_task(self._loop, self._run(message), context)
            self._tasks[task] = message
            task.add_done_callback(self._advance, context=self._context)
            if not is_concurrent:
                self._serial_task = task
                self.mailbox.return_credit(message)
                return
            self._batch_left -= 1
            if not self._batch_left:
                task.get_loop().call_soon(self._start_next_batch, context=self._context)

    def _start_next_batch(self) -> None:
        self._batch_left = _BATCH_SIZE
        self._advance()

    async def _run(self, message: Message) -> None:
        self._enter(message)
        try:
            with self._within_hooks(message) if hooks.around_endpoint else _NO_HOOKS:
                value, is_reply = self._invoke(message)
                if type(value) is types.CoroutineType:
                    value = await value
                if not message.is_plain:
                    await WithOwnModes(self._send_items(self._streams[message], value))
                    value = None
                if is_reply:
                    self._reply(message, value)
        except BaseException as error:
            if asyncio.current_task() not in self._cancelled:
                self._reply_error(message, error)
        # The callback is for a task that never gets here. It would cost a turn of the loop.
        if (task := asyncio.current_task(self._loop)) and task.remove_done_callback(self._advance):
            self._advance(task)
        if self._serial_task is None:
            self._enter()  # Or the actor's context would keep the message and its memory.

    def _advance(self, task: asyncio.Task[None] | None = None) -> None:
        """Start the next messages, after a task has ended or the mailbox has changed."""
        try:
            if task:
                self._end_task(task)
            self._start_messages()
        except BaseException as error:  # From a signal handler, or a bug of ours.
            self.fail(error, "between two messages")

    def _end_task(self, task: asyncio.Task[None]) -> None:
        message = self._tasks.pop(task)
        self._cancelled.discard(task)
        if not message.is_plain:
            del self._streams[message]
        if task.done() and not task.cancelled():
            task.result()
        if task is self._serial_task:
            self._serial_task = None
        else:  # Only now, or a sender could start any number of concurrent calls.
            self.mailbox.return_credit(message)
        self.mailbox.finish(message)

    def _cancel(self, task: asyncio.Task[None]) -> None:
        self._cancelled.add(task)
        task.cancel()

    def _take_stream_message(self, message: Message) -> None:
        if isinstance(message, StreamStep):
            self.mailbox.finish(message)
            self._take_step(message)
        elif isinstance(message, StreamCall):
            options = options_of(getattr(type(self.instance), message.frame.endpoint, None))
            task = reading_loop.new_task(self._loop, self._run(message), self._context.copy())
            stream = _RunningStream(
                StreamWriter(self, message), task, not (options and options.concurrent)
            )
            self._tasks[task], self._streams[message] = message, stream
            task.add_done_callback(self._advance, context=self._context)
            if stream.is_serial:
                self._serial_task = task
                self.mailbox.return_credit(message)
                message.cost = 0  # It may end out of turn, like a concurrent call.
            else:  # Its steps bypass the mailbox, where a serial call may be waiting for them.
                message.deliver = lambda step: self._call_soon(lambda: self._take_step(step))

    def _take_step(self, step: StreamStep) -> None:
        stream = self._streams.get(step.call)
        wake = stream and stream.writer.admit(step.cause) and stream.next_step
        if stream and wake and not wake.done():
            stream.next_step, step.call.awaits_turn = None, False
            wake.set_result(None)
            if stream.is_serial:
                self._serial_task = stream.task

    async def _send_items(self, stream: _RunningStream, items: object) -> None:
        writer, loop = stream.writer, stream.task.get_loop()
        if not isinstance(items, AsyncGenerator):
            raise writer.wrong_kind(items, "an async generator")
        try:
            while not writer.must_stop:
                writer.call.is_in_step = True
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
                writer.send(item)
                del item
                if not writer.must_stop:
                    stream.next_step = loop.create_future()
                    if stream.is_serial:
                        self._serial_task, writer.call.awaits_turn = None, True
                        loop.call_soon(self._advance, context=self._context)
                    await stream.next_step
            self._cancelled.add(stream.task)
            raise asyncio.CancelledError
        finally:
            with writer.closing():
                await items.aclose()

    def _cancel_step(self, call: StreamCall) -> None:
        """Cancel a closed stream that is between two yields. A paused one stops in its turn."""
        stream = self._streams.get(call)
        if stream is None or stream.task in self._cancelled:
            return
        if call.is_in_step:
            self._cancel(stream.task)
        elif call.is_lockstep:  # It may have steps left to make.
            stream.task.get_loop().call_later(_LOCKSTEP_SECONDS, self._cancel_step, call)

    async def _supervise(self, report: Supervise) -> None:
        self._enter()
        failure = self.ctx.failures.get(report.failure)
        try:
            for handler in self._failure_handlers(report):
                if await _resolved(handler(failure)):
                    break
            else:
                self._leave_unhandled(report)
        except BaseException as error:
            if asyncio.current_task() not in self._cancelled:
                self.fail(error, "while handling that failure", report.failure)
        self._supervising, self.supervisor = False, None
        self._start_messages()
