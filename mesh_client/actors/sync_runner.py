"""Runs an actor whose endpoints are plain functions."""

import asyncio
import contextvars
import threading
import types
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from mesh_client.actors import hooks, interrupts
from mesh_client.actors.runner import ActorRunner, resolve
from mesh_client.actors.stream_writer import StreamWriter
from mesh_client.actors.torch_modes import OwnModes
from mesh_client.calls import scope
from mesh_server.agent.executor import Executor, SerialExecutor
from mesh_server.agent.mailbox import Message, SenderState, StreamCall, StreamStep
from mesh_server.transport.wakeup import Wakeup


class _RunningStream(NamedTuple):
    writer: StreamWriter
    steps: Iterator[bool]
    context: contextvars.Context
    """Its own, so that a span or a variable that it sets is not seen by the messages between."""
    modes: OwnModes


class SyncActorRunner(ActorRunner):
    """Runs the constructor, and then one message after another, on a `SerialExecutor`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._executor: SerialExecutor | None = None
        self._wakeup: Wakeup | None = None
        self._scope = scope.Scope(self.ctx, self.owned, self)
        self._interruptible: Message | None = None
        """The current message, while an exception would be caught as its own."""
        self._streams: dict[Message, _RunningStream] = {}

    def start(self, executor: Executor) -> None:
        """Find the actor a thread, and construct it there."""
        self._threads = executor
        self._executor = executor.serial_executor(self.name)
        self._executor.submit(self._construct)
        self._wakeup = Wakeup(self._executor.submit, self._run_messages)
        self.wake()

    def wake(self) -> None:
        """Have the actor's thread look at its mailbox."""
        if self._wakeup:
            self._wakeup.request()

    def cancel(self, sender: SenderState, call_id: int) -> None:
        """Let the call run on. Only a stop interrupts a sync endpoint."""

    def running(self) -> Mapping[Message, None]:
        """Return the paused streams, and then the current message if there is one."""
        current = self._scope.message
        paused = [each for each in self._streams.copy() if each is not current]
        return dict.fromkeys(filter(None, [*paused, current]))

    def blocker(self) -> Message | None:
        """Return the current message."""
        return self._scope.message

    def interrupt_running_code(self) -> None:
        """Raise `asyncio.CancelledError` in the current message."""
        self._interrupt_thread()

    def _interrupt(self, message: Message) -> None:
        interrupts.interrupt(self.thread, self.listeners, lambda: self._interruptible is message)
        if not message.is_plain:  # It may be paused.
            self.between_messages(lambda: self._step(message))

    def _interrupt_thread(self) -> bool:
        return interrupts.interrupt(
            self.thread, self.listeners, lambda: self._interruptible is not None
        )

    def _start_cleanup(self) -> None:
        if executor := self._executor:
            executor.submit(lambda: self._clean_up(executor))
        else:
            self._report_ended()

    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the running code is on the actor's thread."""
        return self.is_on_its_thread()

    def _run_messages(self) -> None:
        mailbox, self.thread = self.mailbox, threading.get_ident()
        scope.current.set(self._scope)
        try:
            while mailbox.queue or self._failures or self._between_messages:
                while self._between_messages:
                    self._between_messages.popleft()()
                while self._failures and self._can_supervise():
                    self._supervise_now()
                if (message := mailbox.take()) is None:
                    break
                if not message.is_plain:
                    self._take_stream_message(message)
                    message = None
                    continue
                mailbox.return_credit(message)
                self._scope.message = message
                try:
                    if hooks.around_endpoint:
                        with self._within_hooks(message):
                            self._run(message)
                    else:
                        self._run(message)
                except BaseException as error:
                    self._reply_error(message, error)
                mailbox.finish(message)
                # Its shared memory is now free, unless the actor has kept it.
                self._scope.message = message = None
        except BaseException as error:  # From a signal handler, or a bug of ours.
            self.fail(error, "between two messages")

    def _run(self, message: Message) -> None:
        try:
            self._interruptible = message
            value, is_reply = self._invoke(message)
            if type(value) is types.CoroutineType:
                value = resolve(value)
        finally:
            self._interruptible = None
        if is_reply:
            self._reply(message, value)

    def _take_stream_message(self, message: Message) -> None:
        if isinstance(message, StreamCall):
            self.mailbox.return_credit(message)
            writer, context = StreamWriter(self, message), contextvars.copy_context()
            self._streams[message] = _RunningStream(
                writer, self._steps(writer), context, OwnModes()
            )
            self._step(message)
        elif isinstance(message, StreamStep):
            self.mailbox.finish(message)
            if (stream := self._streams.get(message.call)) and stream.writer.admit(message.cause):
                self._step(message.call)

    def _step(self, call: Message) -> None:
        """Run a generator to its next `yield` or its end, unless it has ended."""
        if stream := self._streams.get(call):
            self._scope.message = call
            with stream.modes:
                is_paused = stream.context.run(next, stream.steps, False)
            if not is_paused:
                del self._streams[call]
                self.mailbox.finish(call)
            self._scope.message = None

    def _steps(self, writer: StreamWriter) -> Iterator[bool]:
        """Run a stream from its start to its reply, and yield True wherever it pauses."""
        try:
            with self._within_hooks(writer.call):
                try:
                    yield from self._send_items(writer)
                finally:
                    self._interruptible = None
                self._reply(writer.call, None)
        except BaseException as error:
            if not (isinstance(error, asyncio.CancelledError) and writer.must_stop):
                self._reply_error(writer.call, error)

    def _send_items(self, writer: StreamWriter) -> Iterator[bool]:
        self._interruptible = writer.call
        items = resolve(self._invoke(writer.call)[0])
        if not isinstance(items, Generator):
            raise writer.wrong_kind(items, "a sync generator")
        try:
            while not writer.must_stop:
                writer.call.is_in_step = True
                try:
                    item = next(items)
                except StopIteration:
                    return
                self._interruptible = None
                writer.send(item)
                del item
                if not writer.must_stop:
                    yield True
                self._interruptible = writer.call
            raise asyncio.CancelledError
        finally:
            with writer.closing():
                items.close()
