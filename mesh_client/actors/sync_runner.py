"""An actor whose endpoints are plain functions."""

import asyncio
import threading
import types
from typing import Any

from mesh_client.actors.runner import ActorRunner
from mesh_client.calls import scope
from mesh_server.agent.executor import Executor, SerialExecutor
from mesh_server.agent.mailbox import Message, SenderState


def resolve(result: Any) -> Any:
    """Run a coroutine to its end on a loop of its own. Return anything else as it is."""
    return asyncio.run(result) if type(result) is types.CoroutineType else result


class SyncActorRunner(ActorRunner):
    """Runs the constructor, then one message after another, on a strand."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._strand: SerialExecutor | None = None
        self._woken = False
        self._scope = scope.Scope(self.ctx, self.owned, self)

    def start(self, executor: Executor) -> None:
        """Find the actor a strand, and construct it there."""
        self._strand = executor.serial_executor(self.name)
        self._strand.submit(self._construct)
        self.wake()

    def wake(self) -> None:
        """Have the strand take a turn."""
        if self._strand and not self._woken:
            self._woken = True
            self._strand.submit(self._take_turn)

    def cancel(self, customer: SenderState, call_id: int) -> None:
        """Let the call run on, since nothing can safely interrupt a thread."""

    def running(self) -> list[Message]:
        """Return the current message, if any."""
        return list(filter(None, [self._scope.message]))

    def clean_up(self) -> None:
        """Run the cleanup as soon as the current message is done."""
        self._mailbox.seal()
        if serial_executor := self._strand:
            serial_executor.submit(lambda: self._clean_up(serial_executor))
        else:
            self._report_ended()

    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the running code is on the actor's thread."""
        return self.is_on_its_thread()

    def _take_turn(self) -> None:
        mailbox, self._thread = self._mailbox, threading.get_ident()
        self._woken = False
        scope.current.set(self._scope)
        while mailbox.queue or self._reports or mailbox.refusal or self._interludes:
            while self._interludes:
                self._interludes.popleft()()
            while self._reports and self._has_reports():
                self._supervise_in_turn(resolve)
            stopping = mailbox.refusal  # Read first: once it is set, nothing more comes in.
            message = mailbox.take()
            if message is None:
                if stopping and not mailbox.sealed:
                    self._report_drained()
                break
            mailbox.repay(message)
            self._run(message)
            del message  # Its shared memory is free for the next one, unless the actor kept it.
            if mailbox.refusal:
                self._report_progress()

    def _run(self, message: Message) -> None:
        self._scope.message = message
        try:
            value, is_answer = self._invoke(message)
            if type(value) is types.CoroutineType:
                value = resolve(value)
            if is_answer:
                self._reply(message, value)
        except BaseException as error:
            self._reply_error(message, error)
        self._scope.message = None

    def _supervise_while_blocked(self) -> None:
        in_loop = asyncio._get_running_loop() is not None
        while self._has_reports() and not (in_loop and self._needs_loop(self._reports[0])):
            self._supervise_in_turn(resolve)

    def _clean_up(self, serial_executor: SerialExecutor) -> None:
        self._thread = threading.get_ident()
        try:
            resolve(self._begin_cleanup())
        except BaseException as error:
            self._report_cleanup_error(error)
        self._instance = None
        scope.current.set(None)
        serial_executor.close()
        self._report_ended()
