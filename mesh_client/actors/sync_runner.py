"""Runs an actor whose endpoints are plain functions."""

import threading
import types
from collections.abc import Mapping
from typing import Any

from mesh_client.actors import hooks
from mesh_client.actors.runner import ActorRunner, resolve
from mesh_client.calls import scope
from mesh_server.agent.executor import Executor, SerialExecutor
from mesh_server.agent.mailbox import Message, SenderState
from mesh_server.transport.wakeup import Wakeup


class SyncActorRunner(ActorRunner):
    """Runs the constructor, and then one message after another, on a `SerialExecutor`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._executor: SerialExecutor | None = None
        self._wakeup: Wakeup | None = None
        self._scope = scope.Scope(self.ctx, self._owned, self)

    def start(self, executor: Executor) -> None:
        """Find the actor a thread, and construct it there."""
        self._executor = executor.serial_executor(self.name)
        self._executor.submit(self._construct)
        self._wakeup = Wakeup(self._executor.submit, self._run_messages)
        self.wake()

    def wake(self) -> None:
        """Have the actor's thread look at its mailbox."""
        if self._wakeup:
            self._wakeup.request()

    def cancel(self, sender: SenderState, call_id: int) -> None:
        """Let the call run on, since nothing can safely interrupt a thread."""

    def running(self) -> Mapping[Message, None]:
        """Return the current message, if there is one."""
        return dict.fromkeys(filter(None, [self._scope.message]))

    def clean_up(self) -> None:
        """Run the cleanup as soon as the current message is done."""
        self.mailbox.seal()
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
            while mailbox.queue or self._failures or mailbox.refusal or self._between_messages:
                while self._between_messages:
                    self._between_messages.popleft()()
                while self._failures and self._can_supervise():
                    self._supervise_now()
                stopping = mailbox.refusal  # Read first: once it is set, nothing more comes in.
                message = mailbox.take()
                if message is None:
                    if stopping and not mailbox.sealed:
                        self._report_drained()
                    break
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
                # Its shared memory is now free, unless the actor has kept it.
                self._scope.message = message = None
                if mailbox.refusal:
                    self._report_progress()
        except BaseException as error:  # From a signal handler, or a bug of ours.
            self.fail(error, "between two messages")

    def _run(self, message: Message) -> None:
        value, is_reply = self._invoke(message)
        if type(value) is types.CoroutineType:
            value = resolve(value)
        if is_reply:
            self._reply(message, value)

    def _clean_up(self, executor: SerialExecutor) -> None:
        self.thread = threading.get_ident()
        try:
            resolve(self._begin_cleanup())
        except BaseException as error:
            self._report_cleanup_error(error)
        self.instance = None
        scope.current.set(None)
        executor.close()
        self._report_ended()
