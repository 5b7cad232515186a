"""One running actor: what sync and async actors have in common."""

import collections
import inspect
import json
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.agent_pb2 import Breakdown, Construct, ProcEvent, Supervise
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_api.v1.endpoints_pb2 import Frame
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
from mesh_server.transport import codec

if TYPE_CHECKING:
    from mesh_client.calls.future import Future, Sleeper

_log = logging.getLogger("actormesh")

_RESULT = frames.FRAME_KIND_RESULT
_PROGRESS_SECONDS = 0.05

Handler = Callable[[Any], Any]


class ActorRunner(ABC):
    """Holds an actor. `start` and the methods of `Resident` run on the I/O loop, and the rest on
    the actor's own thread."""

    def __init__(
        self, ctx: scope.ProcContext, mailbox: Mailbox, command: Construct, pickles: Pickles
    ) -> None:
        self.ctx = ctx
        self.mesh = command.mesh
        self.name = command.name
        self.shape = shape_from_proto(command.ranks)
        self.generation = command.generation
        self.owned = scope.OwnedMeshes()
        self._mailbox = mailbox
        self._pickles = pickles
        self._rank = ctx.proc.id.rank
        self._result_head = Frame(kind=_RESULT, rank=self._rank).SerializeToString()
        self._instance: Any = None
        self._error: BaseException | None = None
        self._thread = 0
        self._reports: collections.deque[Supervise] = collections.deque()
        self._interludes: collections.deque[Callable[[], object]] = collections.deque()
        self._supervising = False
        self._sleeper: Sleeper | None = None
        self._drained = False
        self._cleaning = False
        self._last_progress = 0.0

    @property
    def title(self) -> str:
        """Names the actor in messages."""
        return f"rank {self.shape.ndslice.index(self._rank)} of {self.name!r}"

    @property
    def has_ended(self) -> bool:
        """Whether the actor will take no more messages."""
        return self._mailbox.sealed

    @abstractmethod
    def start(self, executor: Executor) -> None:
        """Find the actor a thread, and construct it there."""

    @abstractmethod
    def wake(self) -> None:
        """Have the actor look at its mailbox and its reports."""

    @abstractmethod
    def cancel(self, customer: SenderState, call_id: int) -> None:
        """Cancel a call that is running, if that can be done."""

    @abstractmethod
    def running(self) -> list[Message]:
        """Return the messages that the actor is working on. Any thread may call."""

    @abstractmethod
    def clean_up(self) -> None:
        """Give up the remaining work, run the cleanup and report the end."""

    @abstractmethod
    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the actor could take no message while the running code waits."""

    @abstractmethod
    def _supervise_while_blocked(self) -> None:
        """Handle the reports that can be handled inside a blocked `get`."""

    def supervise(self, command: Supervise) -> None:
        """Queue the failure of something that the actor owns."""
        self._reports.append(command)
        if sleeper := self._sleeper:
            sleeper.rouse()
        self.wake()

    def between_messages(self, interlude: Callable[[], object]) -> None:
        """Run `interlude` on the actor's thread, ahead of its mailbox. Call it on the I/O loop."""
        self._interludes.append(interlude)
        self.wake()

    @property
    def thread(self) -> int:
        """The `threading.get_ident` of the thread that last ran the actor."""
        return self._thread

    def is_on_its_thread(self) -> bool:
        """Whether the running code is on the actor's thread."""
        return threading.get_ident() == self._thread

    def block(self, future: "Future[Any]", sleeper: "Sleeper", deadline: float | None) -> None:
        """Wait for `future` on the actor's thread, handling failures in the meantime."""
        outer, self._sleeper = self._sleeper, sleeper
        try:
            is_waiting = True
            while True:
                if self._reports:
                    self._supervise_while_blocked()
                if self._error and not self._cleaning:
                    raise self._error
                if not is_waiting:  # A report that came before the outcome has been seen.
                    return
                is_waiting = future._doze(sleeper, deadline)
        finally:
            self._sleeper = outer

    def fail(self, error: BaseException, when: str, cause: Failure | None = None) -> None:
        """End the actor because its code raised `error`."""
        self._break_down(error, RemoteException.of(error).as_casualty(when), cause)

    def _enter(self, message: Message | None = None) -> None:
        scope.current.set(scope.Scope(self.ctx, self.owned, self, message))

    def _construct(self) -> None:
        self._thread = threading.get_ident()
        self._enter()
        pickles, self._pickles = self._pickles, Pickles([], [])
        try:
            args, kwargs = codec.load_flat(pickles.shared)
            if pickles.own:
                args, kwargs = scatter.join((args, kwargs), codec.load_flat(pickles.own))
            del pickles
            cls = kwargs.pop(CLASS_KEY)
            # In two steps, so that `__supervise__` can run while `__init__` waits in a `get`.
            self._instance = cls.__new__(cls, *args, **kwargs)
            self._instance.__init__(*args, **kwargs)
        except BaseException as error:
            self._instance = None
            self.fail(error, "in its constructor")
        else:
            self.ctx.proc.emit(ProcEvent(started=self.mesh))

    def _invoke(self, message: Message) -> tuple[Any, bool]:
        """Call the method. Return what it gave, and whether that is the answer."""
        frame = message.frame
        method = getattr(self._instance, frame.endpoint, None)
        takes_port = frame.response_port
        if frame.json:
            if (mark := options_of(method)) is None:
                raise AttributeError(f"{self.name!r} has no endpoint {frame.endpoint!r}")
            takes_port, (args, kwargs) = mark.response_port, json.loads(frame.payload)
        else:
            args, kwargs = codec.decode(frame.payload, message.memory)
            if item := message.item:
                own = codec.decode(item.frame.payload, item.memory)
                args, kwargs = scatter.join((args, kwargs), own)
        if not callable(method):
            raise AttributeError(f"{self.name!r} has no method {frame.endpoint!r}")
        if takes_port:
            return method(ResponsePort(self.ctx, message, self._mailbox), *args, **kwargs), False
        return method(*args, **kwargs), True

    def _reply(self, message: Message, value: object) -> None:
        if message.call_id and not self._error:
            data, segment = (
                encode_json(value) if message.frame.json else codec.encode(value, "the result")
            )
            frame, peer = Frame(), message.customer.peer  # Setting fields is quicker than passing.
            frame.call_id, frame.payload = message.call_id, data
            if segment:
                frame.segment_size = segment.size
            peer.link.send(peer.address + self._result_head + frame.SerializeToString(), segment)

    def _reply_error(self, message: Message, error: BaseException) -> None:
        if self._error:
            return
        if self.ctx.post_mortem:
            self.ctx.post_mortem(self, message, error)
        if not message.call_id:
            self.fail(error, f"in {message.frame.endpoint}(), whose caller wanted no answer")
            return
        point, host = self.shape.point_of(self._rank), self.ctx.proc.place.host_name
        raised = RemoteException.of(
            error, failures.name_place(str(point) if len(point) else "", host, os.getpid())
        )
        if message.frame.json:
            data, segment = raised.traceback[-MAX_DETAIL:].encode(), None
        else:
            data, segment = codec.encode(tuple(raised))
        frame = Frame(
            kind=frames.FRAME_KIND_ERROR, call_id=message.call_id, rank=self._rank, payload=data
        )
        frame.segment_size = segment.size if segment else 0
        message.customer.peer.send(frame, segment)

    def _handlers(self, report: Supervise) -> list[Handler]:
        """Return those who may handle a failure, in the order that they are asked."""
        supervise = getattr(self._instance, "__supervise__", None)
        return list(filter(None, [self.owned.on_failure(report.proc_mesh), supervise]))

    def _has_reports(self) -> bool:
        return bool(self._reports) and not self._supervising and not self._mailbox.sealed

    def _needs_loop(self, report: Supervise) -> bool:
        return any(map(inspect.iscoroutinefunction, self._handlers(report)))

    def _supervise_in_turn(self, resolve: Callable[[Any], Any]) -> None:
        """Handle the next report on this thread. `resolve` makes a handler's result a value."""
        report, self._supervising = self._reports.popleft(), True
        failure, outer = self.ctx.failures.get(report.failure), scope.current.get()
        self._enter()
        try:
            if not any(resolve(handler(failure)) for handler in self._handlers(report)):
                self._leave_unhandled(report)
        except BaseException as error:
            self.fail(error, "while handling that failure", report.failure)
        finally:
            self._supervising = False
            scope.current.set(outer)

    def _leave_unhandled(self, report: Supervise) -> None:
        casualty = Casualty(summary="owned it, and did not handle the failure")
        self._break_down(self.ctx.failures.error(report.failure), casualty, report.failure)

    def _break_down(self, error: BaseException, casualty: Casualty, cause: Failure | None) -> None:
        if not self._error:
            self._error = error
            self._mailbox.seal()
            breakdown = Breakdown(actor_mesh=self.mesh, casualty=casualty, cause=cause)
            self.ctx.proc.emit(ProcEvent(failed=breakdown))

    def _report_progress(self) -> None:
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self.ctx.proc.emit(ProcEvent(progress=self.mesh))

    def _report_drained(self) -> None:
        """What the actor has sent to its own meshes must arrive before their stop does."""
        if self._drained:
            return
        self._drained, proc, meshes = True, self.ctx.proc, list(self.owned.proc_meshes)

        async def report() -> None:
            await flush(proc.router, dict.fromkeys(meshes), STOP_SECONDS)
            proc.emit(ProcEvent(drained=self.mesh))

        proc.coordinator.start(report)

    def _begin_cleanup(self) -> Any:
        """Call `__cleanup__`, if there is one, and return what it gave."""
        self._enter()
        self._cleaning = True
        self.ctx.proc.emit(ProcEvent(progress=self.mesh))
        cleanup = getattr(self._instance, "__cleanup__", None)
        return cleanup(self._error) if cleanup and not self.ctx.proc.closed else None

    def _report_cleanup_error(self, error: BaseException) -> None:
        _log.error(
            "the cleanup of %s failed:\n%s",
            self.title,
            RemoteException.of(error).traceback.rstrip(),
        )

    def _report_ended(self) -> None:
        self._instance = None
        self.ctx.proc.emit(ProcEvent(ended=self.mesh))
