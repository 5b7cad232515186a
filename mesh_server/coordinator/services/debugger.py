"""The `Debugger` service."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import grpc

from debugger.sessions import Session
from mesh_api.v1 import debugger_pb2 as api
from mesh_api.v1 import debugger_pb2_grpc
from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.debugger_pb2 import DebugCommand, DebugEvent
from mesh_api.v1.debugger_pb2 import DebuggerAttachResponse as Update
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ProcRecord
from mesh_server.model.errors import NotFoundError
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.transport.grpc import rpc

T = TypeVar("T")

_TAKEN_OVER = grpc.StatusCode.ABORTED, "another console has taken over"
_STILL_RUNNING = "is still running"


class _Seat:
    """A place for one client at a time."""

    def __init__(self) -> None:
        self.vacate: Callable[[], object] = lambda: None

    def take(self, on_loss: Callable[[], object]) -> None:
        self.vacate()
        self.vacate = on_loss


class _Conversation:
    """One `Attach`: it gives pdb the client's lines one prompt at a time."""

    def __init__(
        self, session: Session[ProcRecord], send: Callable[[str], None], limit: float
    ) -> None:
        self._session = session
        self._send = send
        self._limit = limit
        self._lines: collections.deque[str | None] = collections.deque()
        self._news: collections.deque[Update] = collections.deque()
        self._change = asyncio.Event()
        self.is_ousted = False

    def hear(self, news: Update) -> None:
        self._news.append(news)
        self._change.set()

    def oust(self) -> None:
        self.is_ousted = True
        self._change.set()

    async def take_lines(self, first: api.DebuggerAttachRequest, rest: AsyncIterator[Any]) -> None:
        request: api.DebuggerAttachRequest | None = first
        while request is not None:
            if request.HasField("line"):
                self._lines.append(request.line)
                self._change.set()
            request = await anext(rest, None)
        self._lines.append(None)
        self._change.set()

    async def run(self, write: Callable[[Update], Any]) -> None:
        while not self.is_ousted:
            self._change.clear()
            if self._news:
                await write(news := self._news.popleft())
                if news.HasField("ending"):
                    return
            elif self._lines and self._session.is_waiting:
                if (line := self._lines.popleft()) is None:
                    return
                self._send(line)
            elif not await _within(self._limit, self._change) and not self._session.is_paused:
                self.hear(Update(ending=_STILL_RUNNING))


class DebuggerService(debugger_pb2_grpc.DebuggerServicer):
    """See `debugger.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sessions = job.debug_sessions
        self._wanted: dict[str, list[ProcRecord]] = {}
        self._paused = Condition()
        self._console, self._attached = _Seat(), _Seat()
        self._has_ended = False
        job.observers["debug"].append(self._on_event)
        job.observers["gone"].append(lambda proc, _: self._sessions.on_gone(proc))
        job.on_end.append(self._on_end)

    async def List(
        self, request: api.DebuggerListRequest, context: rpc.Context
    ) -> api.DebuggerListResponse:
        await self._paused.until(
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
        talk = _Conversation(session, lambda line: self._type(session, line), first.timeout_seconds)
        self._attached.take(talk.oust)
        talk.hear(Update(output=session.prompt.banner))
        if session.is_waiting:
            talk.hear(Update(prompt=session.prompt.text))
        reading = asyncio.create_task(talk.take_lines(first, requests))
        try:
            with _listening(session, talk.hear):
                await rpc.until_cancelled(talk.run(context.write))
        finally:
            reading.cancel()
        if talk.is_ousted:
            await context.abort(*_TAKEN_OVER)

    @rpc.handler
    async def Cast(self, request: api.CastRequest, context: rpc.Context) -> None:  # type: ignore[override]
        chosen = _looked_up(lambda: self._sessions.select(request.actor, request.criteria))
        for answer in await asyncio.gather(*(self._ask(each, request) for each in chosen)):
            await context.write(answer)

    async def Resume(self, request: api.ResumeRequest, context: rpc.Context) -> api.ResumeResponse:
        count = len(self._sessions.paused())
        self._tell(self._sessions.resume(), DebugCommand(resume=True))
        return api.ResumeResponse(resumed=count)

    async def Claim(self, request: api.ClaimRequest, context: rpc.Context) -> None:  # type: ignore[override]
        lost = asyncio.Event()
        self._console.take(lost.set)
        self._attached.vacate()
        await context.write(api.ClaimResponse())
        if not self._has_ended:
            await lost.wait()
        if not self._has_ended:
            await context.abort(*_TAKEN_OVER)

    async def _ask(
        self, session: Session[ProcRecord], request: api.CastRequest
    ) -> api.CastResponse:
        answer, done = api.CastResponse(rank=session.pause.rank), asyncio.Event()
        if not session.is_waiting:
            answer.ending = "is busy with an earlier command"
            return answer

        def hear(news: Update) -> None:
            if not done.is_set():
                answer.output += news.output
                answer.ending = news.ending
            if not news.HasField("output"):
                done.set()

        with _listening(session, hear):
            self._type(session, request.line)
            if not await _within(request.timeout_seconds, done):
                answer.ending = _STILL_RUNNING
        return answer

    def _type(self, session: Session[ProcRecord], line: str) -> None:
        session.is_waiting = False
        self._tell([session.proc], DebugCommand(session=session.number, line=line))

    def _tell(self, procs: list[ProcRecord], command: DebugCommand) -> None:
        self._job.tell(procs, ProcCommand(debug=command))

    def _tell_controller(self, command: DebugCommand) -> None:
        if controller := self._job.by_id[LOCAL_HOST].procs.get(CONTROLLER):
            self._tell([controller], command)

    def _on_event(self, proc: ProcRecord, event: DebugEvent) -> None:
        if event.HasField("want_source"):
            askers = self._wanted.setdefault(event.want_source, [])
            askers.append(proc)
            if len(askers) == 1:
                self._tell_controller(DebugCommand(find_source=event.want_source))
        elif event.HasField("source"):
            self._tell(self._wanted.pop(event.source.file, []), DebugCommand(source=event.source))
        else:
            if pause := self._sessions.on_event(proc, event):
                self._tell_controller(DebugCommand(announce=pause))
            if event.HasField("prompt"):
                self._wake_listers()

    def _on_end(self) -> None:
        self._has_ended = True
        self._console.vacate()
        self._wake_listers()

    def _wake_listers(self) -> None:
        self._paused.spread()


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
    except LookupError as error:
        raise NotFoundError(str(error)) from None


def add_service(job: Job, server: grpc.aio.Server) -> None:
    """Serve `Debugger` for `job`."""
    debugger_pb2_grpc.add_DebuggerServicer_to_server(DebuggerService(job), server)
