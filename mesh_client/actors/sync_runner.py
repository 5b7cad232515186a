"""Runs an actor whose endpoints are plain functions."""

import asyncio
import ctypes
import signal
import threading
import types
from collections.abc import Mapping
from typing import Any

from mesh_client.actors import hooks
from mesh_client.actors.runner import ActorRunner, resolve
from mesh_client.calls import scope
from mesh_server.agent.executor import Executor, SerialExecutor
from mesh_server.agent.mailbox import Message, SenderState
from mesh_server.model.limits import CLEANUP_SECONDS
from mesh_server.transport import waiting
from mesh_server.transport.wakeup import Wakeup

_WAKE_SIGNAL = signal.SIGRTMIN + 6
_raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc


def _on_wake_signal(*_: object) -> None:
    """Do nothing: running any Python is enough to raise what `_raise_in_thread` has left."""


class SyncActorRunner(ActorRunner):
    """Runs the constructor, and then one message after another, on a `SerialExecutor`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._executor: SerialExecutor | None = None
        self._wakeup: Wakeup | None = None
        self._cleans_once = threading.Lock()
        self._scope = scope.Scope(self.ctx, self.owned, self)
        self._interruptible: Message | None = None
        """The current message, while an exception would be caught as its own."""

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
        """Return the current message, if there is one."""
        return dict.fromkeys(filter(None, [self._scope.message]))

    def blocker(self) -> Message | None:
        """Return the current message."""
        return self._scope.message

    def _interrupt(self, message: Message) -> None:
        """Raise in the thread as Ctrl-C would. Native code sees it only once it has returned."""
        thread, error = ctypes.c_ulong(self.thread), ctypes.py_object(asyncio.CancelledError)
        if self._interruptible is message:  # The GIL is kept from this test to the end of the call.
            _raise_in_thread(thread, error)
            waiting.notify(self.listeners)
            is_main = self.thread == threading.main_thread().ident
            if is_main and signal.getsignal(_WAKE_SIGNAL) is _on_wake_signal:
                signal.pthread_kill(self.thread, _WAKE_SIGNAL)  # It ends a sleep or a read.

    def _construct(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_WAKE_SIGNAL, _on_wake_signal)
        super()._construct()

    def _abandon(self) -> None:
        """Run the cleanup on a new thread, if the actor's own is held in native code.

        That thread raises `asyncio.CancelledError` as soon as it gets back to Python.
        """
        message, loop = self._interruptible, self.ctx.proc.loop
        if not (message and hasattr(type(self.instance), "__cleanup__")):
            super()._abandon()
            return
        self.ctx.has_stuck_thread = True
        self._interrupt(message)
        executor = self._threads.serial_executor(f"{self.name} cleanup")
        executor.submit(lambda: self._clean_up(executor))
        loop.call_later(CLEANUP_SECONDS, self._abandon_cleanup)

    def _abandon_cleanup(self) -> None:
        """End a cleanup that may be waiting for the same thing as the thread that is held."""
        if not self._has_reported_end:
            self._report_dropped("__cleanup__")
            self._report_ended()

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

    def _clean_up(self, executor: SerialExecutor) -> None:
        if not self._cleans_once.acquire(blocking=False):
            executor.close()
            return
        self.thread = threading.get_ident()
        try:
            resolve(self._begin_cleanup())
        except BaseException as error:
            self._report_cleanup_error(error)
        self.instance = None
        scope.current.set(None)
        executor.close()
        self._report_ended()
