"""`ActorRunner`: runs one actor. This part is shared by sync and async actors."""

import asyncio
import collections
import contextlib
import inspect
import json
import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.agent_pb2 import Breakdown, Construct, ProcEvent, Supervise
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.actors import hooks
from mesh_client.actors.actor import CLASS_KEY, options_of
from mesh_client.calls import scatter, scope
from mesh_client.calls.port import ResponsePort, encode_json
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_server.agent.executor import Executor
from mesh_server.agent.flush import flush
from mesh_server.agent.mailbox import Mailbox, Message, SenderState
from mesh_server.agent.proc import Pickles
from mesh_server.model import failures
from mesh_server.model.limits import MAX_DETAIL, STOP_SECONDS
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport import codec, waiting

_log = logging.getLogger("actormesh")

_PROGRESS_SECONDS = 0.05

FailureHandler = Callable[[Any], Any]


class ActorRunner(ABC):
    """Constructs an actor, runs its messages and its failure handlers, and cleans it up.

    It is the `MailboxConsumer` of the proc, and the `RunningActor` of the SDK. The private methods
    run on the actor's own thread.
    """

    def __init__(
        self, ctx: scope.ProcContext, mailbox: Mailbox, command: Construct, pickles: Pickles
    ) -> None:
        self.ctx = ctx
        self.mesh = command.mesh
        self.name = command.name
        self.shape = shape_from_proto(command.ranks)
        self.rank = self.shape.ndslice.index(mailbox.rank)
        self.generation = command.generation
        self.mailbox = mailbox
        self.thread = 0
        self.instance: Any = None
        self.listeners: waiting.Listeners = []
        self._owned = scope.OwnedMeshes()
        self._pickles = pickles
        result = Frame(kind=frames.FRAME_KIND_RESULT, rank=mailbox.rank)
        self._result_head = result.SerializeToString()
        self._error: BaseException | None = None
        """What has failed the actor, if anything."""
        self._failures: collections.deque[Supervise] = collections.deque()
        """Failures of its meshes that it has yet to handle."""
        self._between_messages: collections.deque[Callable[[], object]] = collections.deque()
        self._supervising = False
        self._drained = False
        self._cleaning = False
        self._last_progress = 0.0

    @property
    def title(self) -> str:
        """Names the actor in error messages."""
        return f"rank {self.rank} of {self.name!r}"

    @property
    def has_ended(self) -> bool:
        """Whether the actor will take no more messages."""
        return self.mailbox.sealed

    @abstractmethod
    def start(self, executor: Executor) -> None:
        """Find the actor a thread, and construct it there."""

    @abstractmethod
    def wake(self) -> None:
        """Have the actor look at its mailbox and its meshes' failures. Any thread may call."""

    @abstractmethod
    def cancel(self, sender: SenderState, call_id: int) -> None:
        """Cancel a call that is running, if that can be done."""

    @abstractmethod
    def running(self) -> Mapping[Message, asyncio.Task[None] | None]:
        """Return the messages that it is working on, each with its task if the actor is async."""

    @abstractmethod
    def clean_up(self) -> None:
        """Give up the remaining work, run `__cleanup__` and report the end."""

    @abstractmethod
    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the actor could take no message while the running code blocks, or awaits."""

    def supervise(self, command: Supervise) -> None:
        """Queue the failure of a mesh that the actor owns."""
        self._failures.append(command)
        waiting.notify(self.listeners)
        self.wake()

    def between_messages(self, work: Callable[[], object]) -> None:
        """Run `work` on the actor's thread, ahead of its mailbox."""
        self._between_messages.append(work)
        self.wake()

    def is_on_its_thread(self) -> bool:
        """Whether the running code is on the actor's thread."""
        return threading.get_ident() == self.thread

    def while_blocked(self) -> None:
        """Handle failures while the actor's thread waits in a `get`, and end that wait if it fails.

        An async handler has to wait if the blocked thread is that of an event loop.
        """
        while self._failures and self._can_supervise():
            handlers = self._failure_handlers(self._failures[0])
            if waiting.running_loop() and any(map(inspect.iscoroutinefunction, handlers)):
                break
            self._supervise_now()
        if self._error and not self._cleaning:
            raise self._error

    def fail(self, error: BaseException, when: str, cause: Failure | None = None) -> None:
        """Fail the actor because its code raised `error`. `when` is as "in its constructor"."""
        self._report_failed(error, RemoteException.of(error).as_casualty(when), cause)

    def _enter(self, message: Message | None = None) -> None:
        """Make this actor the one that the running code belongs to."""
        scope.current.set(scope.Scope(self.ctx, self._owned, self, message))
        waiting.current_actor.set(self)

    def _construct(self) -> None:
        self.thread = threading.get_ident()
        self._enter()
        pickles, self._pickles = self._pickles, Pickles([], [])
        try:
            args, kwargs = codec.load_flat(pickles.shared)
            if pickles.own:
                args, kwargs = scatter.join((args, kwargs), codec.load_flat(pickles.own))
            del pickles
            cls = kwargs.pop(CLASS_KEY)
            # In two steps, so that `__supervise__` can run while `__init__` waits in a `get`.
            self.instance = cls.__new__(cls, *args, **kwargs)
            self.instance.__init__(*args, **kwargs)
        except BaseException as error:
            self.instance = None
            self.fail(error, "in its constructor")
        else:
            self.ctx.proc.emit(ProcEvent(started=self.mesh))

    @contextlib.contextmanager
    def _within_hooks(self, message: Message) -> Iterator[None]:
        """Enter the hooks. On their way out, they cannot change what the caller gets."""
        with contextlib.ExitStack() as entering:
            for hook in hooks.around_endpoint:
                entering.enter_context(hook(self, message))
            stack = entering.pop_all()
        error: BaseException | None = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            try:
                stack.__exit__(*(sys.exc_info() if error is not None else (None, None, None)))
            except Exception as raised:
                if raised is not error:
                    _log.exception("an `around_endpoint` hook raised")
            error = None

    def _invoke(self, message: Message) -> tuple[Any, bool]:
        """Call the method. Returns what it returned, and whether that is the reply."""
        frame = message.frame
        method = getattr(self.instance, frame.endpoint, None)
        takes_port = frame.response_port
        if frame.json:
            if (options := options_of(method)) is None:
                raise AttributeError(f"{self.name!r} has no endpoint {frame.endpoint!r}")
            takes_port, (args, kwargs) = options.response_port, json.loads(frame.payload)
        else:
            args, kwargs = codec.decode(frame.payload, message.memory)
            if item := message.item:
                own = codec.decode(item.frame.payload, item.memory)
                args, kwargs = scatter.join((args, kwargs), own)
        if not callable(method):
            raise AttributeError(f"{self.name!r} has no method {frame.endpoint!r}")
        if takes_port:
            return method(ResponsePort(self.ctx, message, self.mailbox), *args, **kwargs), False
        return method(*args, **kwargs), True

    def _reply(self, message: Message, value: object) -> None:
        if message.call_id and not self._error:
            data, segment = (
                encode_json(value) if message.frame.json else codec.encode(value, "the result")
            )
            frame, peer = Frame(), message.sender.peer  # Setting fields is quicker than passing.
            frame.call_id, frame.payload = message.call_id, data
            if segment:
                frame.segment_size = segment.size
            peer.link.send(peer.header + self._result_head + frame.SerializeToString(), segment)

    def _reply_error(self, message: Message, error: BaseException) -> None:
        if self._error:
            return
        hooks.on_endpoint_error.notify(self, message, error)
        if not message.call_id:
            self.fail(error, f"in {message.frame.endpoint}(), whose caller wanted no answer")
            return
        proc_rank = self.mailbox.rank
        point, host = self.shape.point_of(proc_rank), self.ctx.proc.place.host_name
        place = failures.name_place(str(point) if len(point) else "", host, os.getpid())
        raised = RemoteException.of(error, place)
        if message.frame.json:
            data, segment = raised.traceback[-MAX_DETAIL:].encode(), None
        else:
            data, segment = codec.encode(tuple(raised))
        frame = Frame(
            kind=frames.FRAME_KIND_ERROR, call_id=message.call_id, rank=proc_rank, payload=data
        )
        frame.segment_size = segment.size if segment else 0
        message.sender.peer.send(frame, segment)

    def _failure_handlers(self, report: Supervise) -> list[FailureHandler]:
        """Return the mesh's `on_failure` and the actor's `__supervise__`, if they exist."""
        supervise = getattr(self.instance, "__supervise__", None)
        return list(filter(None, [self._owned.on_failure(report.proc_mesh), supervise]))

    def _can_supervise(self) -> bool:
        return bool(self._failures) and not self._supervising and not self.mailbox.sealed

    def _supervise_now(self) -> None:
        """Handle the next failure on this thread, and return once that is done."""
        report, self._supervising = self._failures.popleft(), True
        failure, outer = self.ctx.failures.get(report.failure), scope.current.get()
        self._enter()
        try:
            if not any(resolve(handler(failure)) for handler in self._failure_handlers(report)):
                self._leave_unhandled(report)
        except BaseException as error:
            self.fail(error, "while handling that failure", report.failure)
        finally:
            self._supervising = False
            scope.current.set(outer)

    def _leave_unhandled(self, report: Supervise) -> None:
        casualty = Casualty(summary="owned it, and did not handle the failure")
        self._report_failed(self.ctx.failures.error(report.failure), casualty, report.failure)

    def _report_failed(
        self, error: BaseException, casualty: Casualty, cause: Failure | None
    ) -> None:
        if not self._error:
            self._error = error
            self.mailbox.seal()
            failed = Breakdown(actor_mesh=self.mesh, casualty=casualty, cause=cause)
            self.ctx.proc.emit(ProcEvent(failed=failed))

    def _report_progress(self) -> None:
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self.ctx.proc.emit(ProcEvent(progress=self.mesh))

    def _report_drained(self) -> None:
        """Report an empty mailbox, once what the actor has sent to its own meshes has arrived."""
        if self._drained:
            return
        self._drained, proc, meshes = True, self.ctx.proc, list(self._owned.proc_meshes)

        async def report() -> None:
            await flush(proc.router, dict.fromkeys(meshes), STOP_SECONDS)
            proc.emit(ProcEvent(drained=self.mesh))

        proc.loop.call_soon_threadsafe(lambda: proc.tasks.start(report()))

    def _begin_cleanup(self) -> Any:
        """Call `__cleanup__`, if there is one, and return what it returned."""
        self._enter()
        self._cleaning = True
        self.ctx.proc.emit(ProcEvent(progress=self.mesh))
        cleanup = getattr(self.instance, "__cleanup__", None)
        return cleanup(self._error) if cleanup and not self.ctx.proc.closed else None

    def _report_cleanup_error(self, error: BaseException) -> None:
        traceback = RemoteException.of(error).traceback.rstrip()
        _log.error("the cleanup of %s failed:\n%s", self.title, traceback)

    def _report_ended(self) -> None:
        self.instance = None
        self.ctx.proc.emit(ProcEvent(ended=self.mesh))


def resolve(result: Any) -> Any:
    """Run a coroutine to its end on a loop of its own. Return anything else as it is."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result
