"""Passes the messages of editors to and from their procs, unopened, for the `Debugger` service."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable

from debugger.sessions import Session
from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.debugger_pb2 import (
    DebugCommand,
    EditorCommand,
    EditorUpdate,
    EditRequest,
    EditResponse,
)
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ProcRecord
from mesh_server.transport.tasks import Tasks


class Editors:
    """The editors that are attached to a job's actors."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._numbers = itertools.count(1)
        self._attached: dict[int, tuple[ProcRecord, asyncio.Queue[EditResponse]]] = {}

    async def relay(
        self,
        session: Session[ProcRecord],
        first: EditRequest,
        rest: AsyncIterator[EditRequest],
        write: Callable[[EditResponse], Awaitable[None]],
    ) -> None:
        """Attach an editor to a session's thread, until either side ends."""
        number, responses = next(self._numbers), asyncio.Queue[EditResponse]()

        def tell(command: EditorCommand) -> None:
            command.editor = number
            wrapped = DebugCommand(session=session.number, editor=command)
            self._job.tell([session.proc], ProcCommand(debug=wrapped))

        async def read() -> None:
            async for request in rest:
                tell(EditorCommand(message=request.message))
            responses.put_nowait(EditResponse())

        self._attached[number] = session.proc, responses
        tell(EditorCommand(open=True))
        tell(EditorCommand(message=first.message))
        reading = Tasks(lambda error: responses.put_nowait(EditResponse())).start(read())
        try:
            while (response := await responses.get()).message:
                await write(response)
            await write(response)
        finally:
            reading.cancel()
            del self._attached[number]
            tell(EditorCommand(close=True))

    def on_update(self, update: EditorUpdate) -> None:
        """Pass on what a proc has for an editor."""
        if attached := self._attached.get(update.editor):
            attached[1].put_nowait(EditResponse(message=update.message, ending=update.ending))

    def on_gone(self, proc: ProcRecord) -> None:
        """End the sessions with a proc that has ended."""
        for attached_to, responses in self._attached.values():
            if attached_to is proc:
                responses.put_nowait(EditResponse(ending="is gone: its proc has ended"))
