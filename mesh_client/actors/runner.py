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
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.agent_pb2 import Breakdown, Construct, ProcEvent, Supervise, Work
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.actors import hooks, interrupts
from mesh_client.actors.actor import CLASS_KEY, options_of
from mesh_client.actors.constructor_order import ConstructorTurn
from mesh_client.calls import scatter, scope
from mesh_client.calls.port import ResponsePort, encode_json
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.calls.stream import close_streams_of
from mesh_client.errors import StoppedError
from mesh_server.agent.executor import Executor, SerialExecutor
from mesh_server.agent.flush import flush
from mesh_server.agent.mailbox import Mailbox, Message, SenderState, Standing
from mesh_server.agent.proc import Pickles
from mesh_server.devices.current import enter_device
from mesh_server.model import failures
from mesh_server.model.limits import CLEANUP_SECONDS, MAX_DETAIL, STOP_SECONDS
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport import codec, waiting

_log = logging.getLogger("actormesh")

ABANDON_SECONDS = 1.25
"""How long a message that was cut off may keep its actor's thread, before the actor is given up."""

ABORT_SECONDS = 1.0
"""How long an actor that has aborted waits for its running endpoint, before it fails anyway."""

FailureHandler = Callable[[Any], Any]


class ActorRunner(ABC):
    """Constructs an actor, runs its messages and its failure handlers, and cleans it up.

    It is the `MailboxConsumer` of the proc, and the `RunningActor` of the SDK. The private methods
    run on the actor's own thread.
    """

    _threads: Executor
    """Set by `start`."""

    supervisor: asyncio.Task[None] | None = None
    """The task in which an async actor is handling a failure."""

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
        self.is_constructed = False
        self.turn = ConstructorTurn(self._earlier_turns)
        self.blocked_on: object = None
        self.owned = scope.OwnedMeshes()
        self._pickles = pickles
        result = Frame(kind=frames.FRAME_KIND_RESULT, rank=mailbox.rank)
        self._result_head = result.SerializeToString()
        self._error: BaseException | None = None
        """What has failed the actor, if anything."""
        self._failures: collections.deque[Supervise] = collections.deque()
        """Failures of its meshes that it has yet to handle."""
        self._between_messages: collections.deque[Callable[[], object]] = collections.deque()
        self._supervising = False
        self._cleaning = False
        self._cleans_once = threading.Lock()
        self._has_reported_end = False
        self._cut_off_at = 0.0
        """When a running message was last cut off."""
        self._sent_before_cleanup: dict[int, int] | None = None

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
    def blocker(self) -> Message | None:
        """Return the running message that the next one must wait for."""

    @abstractmethod
    def interrupt_running_code(self) -> None:
        """Raise `asyncio.CancelledError` in the endpoint that holds its thread, for its caller."""

    @abstractmethod
    def _interrupt(self, message: Message) -> None:
        """Raise `asyncio.CancelledError` in a running message. Called on the I/O loop."""

    @abstractmethod
    def _interrupt_thread(self) -> bool:
        """Do that in whichever message holds the thread, and return whether one does."""

    @abstractmethod
    def _start_cleanup(self) -> None:
        """Have the actor's thread run `__cleanup__` and report the end. Called on the I/O loop."""

    @abstractmethod
    def is_held_up(self, *, blocking: bool) -> bool:
        """Whether the actor could take no message while the running code blocks, or awaits."""

    @property
    def is_supervising(self) -> bool:
        """Whether it is handling the failure of a mesh that it owns, or has yet to."""
        return self._supervising or bool(self._failures)

    def cut_off(self, messages: Iterable[Message]) -> None:
        """Give messages up: name them, fail their calls, and interrupt them. On the I/O loop."""
        dropped: collections.Counter[str] = collections.Counter()
        accepted, seen = set(), set()
        for message in [each for each in messages if each.standing != Standing.CUT_OFF]:
            if message.is_plain and not message.is_excused:
                accepted.add(message.frame.endpoint)
            message.standing = Standing.CUT_OFF
            key = message.sender, message.frame.sequence  # An interrupted read may repeat one.
            if self.mailbox.refusal and not self._error:  # Otherwise its failure tells everyone.
                self.mailbox.fail(message)
                is_endless = message.frame.daemon or not message.is_plain
                dropped[message.frame.endpoint] += not (is_endless or key in seen)
                seen.add(key)
            if message in self.mailbox.running:
                self._cut_off_at = time.monotonic()
                self._interrupt(message)
        for method, count in (+dropped).items():
            self._report_dropped(method, count, was_accepted=method in accepted)

    def clean_up(self) -> None:
        """Give up the remaining work, run `__cleanup__` and report the end. On the I/O loop."""
        if not self.ctx.proc.closed:
            self.cut_off(self.mailbox.unfinished())
            is_busy = self.mailbox.running or self._supervising or not self.is_constructed
            since = (self._cut_off_at if self.mailbox.running else 0.0) or time.monotonic()
            left = max(since + ABANDON_SECONDS - time.monotonic(), 0.25)
            if is_busy:
                self.ctx.proc.loop.call_later(left, self._abandon)
        else:  # The proc was killed, and its process lives on: it is simulated, or a local one.
            for message in self.mailbox.running.copy():
                message.standing = Standing.CUT_OFF
                self._interrupt(message)
        self.mailbox.seal()
        self._start_cleanup()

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

    def abort(self, reason: str) -> None:
        """Fail the actor once its running endpoint has replied, or soon if that goes on."""
        casualty = Casualty(summary=failures.printable(f"aborted: {reason}")[:MAX_DETAIL])

        def fail() -> None:
            if not self.has_ended:
                self._report_failed(RuntimeError(casualty.summary), casualty, None)

        loop = self.ctx.proc.loop
        loop.call_soon_threadsafe(loop.call_later, ABORT_SECONDS, fail)
        self.between_messages(fail)

    def _enter(self, message: Message | None = None) -> None:
        """Make this actor the one that the running code belongs to."""
        scope.current.set(scope.Scope(self.ctx, self.owned, self, message))
        waiting.current_actor.set(self)

    def _construct(self) -> None:
        self.thread = threading.get_ident()
        interrupts.prepare_this_thread()
        self._enter()
        pickles, self._pickles = self._pickles, Pickles([], [])
        try:
            enter_device()
            with self.turn.loading():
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
        self.is_constructed = True
        self.turn.constructed.set()

    def _earlier_turns(self) -> list[ConstructorTurn]:
        actors = cast(list[ActorRunner], self.ctx.actors())
        return [each.turn for each in actors if each.mesh < self.mesh and not each.has_ended]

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
        if frame.daemon:
            self.ctx.on_actor_wait()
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
            is_concurrent = bool((options := options_of(method)) and options.concurrent)
            port: ResponsePort[Any] = ResponsePort(self.ctx, message, self.mailbox, is_concurrent)
            return method(port, *args, **kwargs), False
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
        if self._error or message.standing == Standing.CUT_OFF:
            return
        if isinstance(error, StoppedError) and self.mailbox.refusal and message.is_excused:
            self.mailbox.fail(message)  # The same stop has cut off its callee a moment earlier.
            return
        hooks.on_endpoint_error.notify(self, message, error)
        if _is_fatal(error):
            self.fail(error, f"in {message.frame.endpoint}()")
            return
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
        return list(filter(None, [self.owned.on_failure(report.proc_mesh), supervise]))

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

    def _report_dropped(self, method: str, count: int = 1, *, was_accepted: bool = False) -> None:
        work = Work(actor_mesh=self.mesh, method=method, count=count, was_accepted=was_accepted)
        self.ctx.proc.emit(ProcEvent(dropped=work))

    def _abandon(self) -> None:
        """End an actor whose thread is stuck. On the I/O loop.

        If an endpoint holds the thread in native code, the cleanup runs on a new one.
        """
        if self._cleaning or self._has_reported_end:
            return
        self.ctx.has_stuck_thread = True
        has_cleanup = hasattr(type(self.instance), "__cleanup__")
        if has_cleanup and self._interrupt_thread():
            executor = self._threads.serial_executor(f"{self.name} cleanup")
            executor.submit(lambda: self._clean_up(executor))
            self.ctx.proc.loop.call_later(CLEANUP_SECONDS, self._abandon_cleanup)
            return
        if has_cleanup or not self.is_constructed:
            self._report_dropped("__cleanup__" if self.is_constructed else "__init__")
        self._has_reported_end = True
        self.ctx.proc.emit(ProcEvent(ended=self.mesh))

    def _abandon_cleanup(self) -> None:
        """End a cleanup that may be waiting for the same thing as the thread that is held."""
        if not self._has_reported_end:
            self._report_dropped("__cleanup__")
            self._report_ended()

    def _clean_up(self, executor: SerialExecutor) -> None:
        """Run the cleanup on the thread of `executor`, unless another thread has begun it."""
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

    def _begin_cleanup(self) -> Any:
        """Call `__cleanup__`, if there is one, and return what it returned."""
        self._enter()
        self._cleaning, proc = True, self.ctx.proc
        proc.emit(ProcEvent(progress=self.mesh))
        cleanup = getattr(self.instance, "__cleanup__", None)
        if not cleanup or proc.closed or self._has_reported_end:
            return None
        self._sent_before_cleanup = {route.mesh: route.sent for route in proc.router.routes.all()}
        proc.emit(ProcEvent(waiting_for=Work(actor_mesh=self.mesh, method="__cleanup__")))
        return cleanup(self._error)

    def _report_cleanup_error(self, error: BaseException) -> None:
        traceback = RemoteException.of(error).traceback.rstrip()
        _log.error("the cleanup of %s failed:\n%s", self.title, traceback)
        work = Work(actor_mesh=self.mesh, method="__cleanup__", was_accepted=True, has_raised=True)
        self.ctx.proc.emit(ProcEvent(dropped=work))

    def _report_ended(self) -> None:
        """Report the end, once the messages that the cleanup has sent have arrived."""
        self.instance, self._has_reported_end = None, True
        close_streams_of(self)
        proc, before = self.ctx.proc, self._sent_before_cleanup
        routes = [] if before is None else proc.router.routes.all()
        meshes = [route.mesh for route in routes if route.sent != (before or {}).get(route.mesh, 0)]

        async def report() -> None:
            await flush(proc.router, dict.fromkeys(meshes), STOP_SECONDS)
            proc.emit(ProcEvent(ended=self.mesh))

        if meshes:
            proc.loop.call_soon_threadsafe(lambda: proc.tasks.start(report()))
        else:
            proc.emit(ProcEvent(ended=self.mesh))


def _is_fatal(error: BaseException) -> bool:
    """Whether an endpoint's exception fails the actor, and is not just the caller's to handle."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_fatal, error.exceptions))
    return not isinstance(error, Exception | asyncio.CancelledError | GeneratorExit | SystemExit)


def resolve(result: Any) -> Any:
    """Run a coroutine to its end on a loop of its own. Return anything else as it is."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result
