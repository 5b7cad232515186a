"""The `Debugger` service: connects a console or an editor to the pdb sessions of paused actors."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import grpc

from debugger.sessions import HAS_EDITOR, Session, SessionNotFoundError
from mesh_api.v1 import debugger_pb2 as api
from mesh_api.v1 import debugger_pb2_grpc
from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.debugger_pb2 import DebugCommand, DebugEvent
from mesh_api.v1.debugger_pb2 import DebuggerAttachResponse as Update
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.services.editors import Editors
from mesh_server.coordinator.state.records import ProcRecord
from mesh_server.model.errors import NotFoundError
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import Tasks

T = TypeVar("T")

_TAKEN_OVER = grpc.StatusCode.ABORTED, "another console has taken over"
_STILL_RUNNING = "is still running"


class _ExclusiveSlot:
    """Held by one client at a time. Taking it calls the last holder's `on_loss`."""

    def __init__(self) -> None:
        self.evict: Callable[[], object] = lambda: None

    def take(self, on_loss: Callable[[], object]) -> None:
        self.evict()
        self.evict = on_loss


class _Attachment:
    """The state of one `Attach` call. It passes pdb one of the client's lines at each prompt."""

    def __init__(
        self, session: Session[ProcRecord], send: Callable[[str], None], timeout: float
    ) -> None:
        self._session = session
        self._send = send
        self._timeout = timeout
        self._lines: collections.deque[str | None] = collections.deque()
        self._updates: collections.deque[Update] = collections.deque()
        self._change = asyncio.Event()
        self._error: BaseException | None = None
        self.is_evicted = False

    def on_update(self, update: Update) -> None:
        self._updates.append(update)
        self._change.set()

    def evict(self) -> None:
        self.is_evicted = True
        self._change.set()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._change.set()

    async def read_requests(
        self, first: api.DebuggerAttachRequest, rest: AsyncIterator[Any]
    ) -> None:
        request: api.DebuggerAttachRequest | None = first
        while request is not None:
            if request.HasField("line"):
                self._lines.append(request.line)
                self._change.set()
            request = await anext(rest, None)
        self._lines.append(None)
        self._change.set()

    async def run(self, write: Callable[[Update], Any]) -> None:
        while not self.is_evicted:
            self._change.clear()
            if self._error:
                raise self._error
            if self._updates:
                await write(update := self._updates.popleft())
                if update.HasField("ending"):
                    return
            elif self._lines and self._session.is_waiting:
                if (line := self._lines.popleft()) is None:
                    return
                self._send(line)
            elif not await _within(self._timeout, self._change) and not self._session.is_paused:
                self.on_update(Update(ending=_STILL_RUNNING))


class DebuggerService(debugger_pb2_grpc.DebuggerServicer):
    """See `debugger.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sessions = job.debug_sessions
        self._source_waiters: dict[str, list[ProcRecord]] = {}
        self._paused = Condition()
        self._console, self._attached = _ExclusiveSlot(), _ExclusiveSlot()
        self._has_ended = False
        self._editors = Editors(job)
        job.observers["debug"].append(self._on_event)
        job.observers["gone"].append(lambda proc, _: self._sessions.on_gone(proc))
        job.observers["gone"].append(lambda proc, _: self._editors.on_gone(proc))
        job.on_end.append(self._on_end)

    async def List(
        self, request: api.DebuggerListRequest, context: rpc.Context
    ) -> api.DebuggerListResponse:
        await self._paused.wait_for(
            lambda: len(self._sessions.paused()) >= request.at_least or self._has_ended,
            request.timeout_seconds or None,
        )
        return api.DebuggerListResponse(sessions=self._sessions.listing())

    @rpc.handler
    async def Attach(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        requests = aiter(requests)
        if (first := await anext(requests, None)) is None:
            raise ValueError("the first request must name an actor and a rank")
        session = _looked_up(lambda: self._sessions.find(first.actor, first.rank))
        attachment = _Attachment(
            session, lambda line: self._send_line(session, line), first.timeout_seconds
        )
        self._attached.take(attachment.evict)
        attachment.on_update(Update(output=session.prompt.banner))
        if session.prompt.has_editor:
            attachment.on_update(Update(ending=HAS_EDITOR))
        elif session.is_waiting:
            attachment.on_update(Update(prompt=session.prompt.text))
        reading = Tasks(attachment.fail).start(attachment.read_requests(first, requests))
        try:
            with _listening(session, attachment.on_update):
                await rpc.until_cancelled(attachment.run(context.write))
        finally:
            reading.cancel()
        if attachment.is_evicted:
            await context.abort(*_TAKEN_OVER)

    @rpc.handler
    async def Cast(self, request: api.CastRequest, context: rpc.Context) -> None:  # type: ignore[override]
        chosen = _looked_up(lambda: self._sessions.select(request.actor, request.criteria))
        commands = [self._run_command(session, request) for session in chosen]
        for response in await asyncio.gather(*commands):
            await context.write(response)

    async def Resume(self, request: api.ResumeRequest, context: rpc.Context) -> api.ResumeResponse:
        count = len(self._sessions.paused())
        self._tell(self._sessions.resume(), DebugCommand(resume=True))
        return api.ResumeResponse(resumed=count)

    async def Claim(self, request: api.ClaimRequest, context: rpc.Context) -> None:  # type: ignore[override]
        lost = asyncio.Event()
        self._console.take(lost.set)
        self._attached.evict()
        await context.write(api.ClaimResponse())
        if not self._has_ended:
            await lost.wait()
        if not self._has_ended:
            await context.abort(*_TAKEN_OVER)

    @rpc.handler
    async def Edit(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        requests = aiter(requests)
        if (first := await anext(requests, None)) is None:
            raise ValueError("the first request must name an actor and a rank")
        session = _looked_up(lambda: self._sessions.find(first.actor, first.rank))
        await rpc.until_cancelled(self._editors.relay(session, first, requests, context.write))

    async def WaitEnd(self, request: api.WaitEndRequest, context: rpc.Context) -> None:  # type: ignore[override]
        await self._paused.wait_for(lambda: self._has_ended, None)

    async def _run_command(
        self, session: Session[ProcRecord], request: api.CastRequest
    ) -> api.CastResponse:
        response, done = api.CastResponse(rank=session.pause.rank), asyncio.Event()
        if not session.is_waiting:
            has_editor = session.prompt.has_editor
            response.ending = HAS_EDITOR if has_editor else "is busy with an earlier command"
            return response

        def on_update(update: Update) -> None:
            if not done.is_set():
                response.output += update.output
                response.ending = update.ending
            if not update.HasField("output"):
                done.set()

        with _listening(session, on_update):
            self._send_line(session, request.line)
            if not await _within(request.timeout_seconds, done):
                response.ending = _STILL_RUNNING
        return response

    def _send_line(self, session: Session[ProcRecord], line: str) -> None:
        session.is_waiting = False
        self._tell([session.proc], DebugCommand(session=session.number, line=line))

    def _tell(self, procs: list[ProcRecord], command: DebugCommand) -> None:
        self._job.tell(procs, ProcCommand(debug=command))

    def _tell_controller(self, command: DebugCommand) -> None:
        if controller := self._job.hosts[LOCAL_HOST].procs.get(CONTROLLER):
            self._tell([controller], command)

    def _on_event(self, proc: ProcRecord, event: DebugEvent) -> None:
        if event.HasField("want_source"):
            waiters = self._source_waiters.setdefault(event.want_source, [])
            waiters.append(proc)
            if len(waiters) == 1:
                self._tell_controller(DebugCommand(find_source=event.want_source))
        elif event.HasField("editor"):
            self._editors.on_update(event.editor)
        elif event.HasField("source"):
            waiters = self._source_waiters.pop(event.source.file, [])
            self._tell(waiters, DebugCommand(source=event.source))
        else:
            if pause := self._sessions.on_event(proc, event):
                self._tell_controller(DebugCommand(announce=pause))
            if event.HasField("prompt"):
                self._paused.notify_all()

    def _on_end(self) -> None:
        self._has_ended = True
        self._console.evict()
        self._paused.notify_all()


@contextlib.contextmanager
def _listening(session: Session[ProcRecord], listener: Callable[[Update], None]) -> Iterator[None]:
    session.listeners.append(listener)
    try:
        yield
    finally:
        session.listeners.remove(listener)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    """Wait for `event`, and return whether it came. Zero seconds is no limit."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds or None):
            await event.wait()
    return event.is_set()


def _looked_up(look_up: Callable[[], T]) -> T:
    try:
        return look_up()
    except SessionNotFoundError as error:
        raise NotFoundError(str(error)) from None
