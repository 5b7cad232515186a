"""Carries timeline events and warnings from any proc to the controller, which writes them."""

import logging
import os
import threading
from typing import Literal

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_PING, FRAME_KIND_RESULT, Frame
from mesh_client.calls.collectors import OneReply
from mesh_client.calls.future import start_on, value_of
from mesh_client.calls.port import Port, PortAddress
from mesh_client.calls.replies import payload_of
from mesh_client.calls.scope import ProcContext
from mesh_client.telemetry.backlog import Backlog
from mesh_client.telemetry.settings import TRACE_VARIABLE, Inherited, Settings
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.shape import Shape
from mesh_server.transport import loop as io
from mesh_server.transport.bulk.segments import Segment

_log = logging.getLogger("actormesh")

_PING = Frame(kind=FRAME_KIND_PING).SerializeToString()
_HEAD = b'[{"ph":"M","name":"trace_format","pid":0,"tid":0,"args":{}}'
_TAIL = b"\n]\n"

Stage = Literal["setup", "running"]


class _TraceFile:
    """A JSON array that is complete after every append, so it outlives a killed script."""

    def __init__(self, path: str) -> None:
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError as error:
            error.add_note(f"{TRACE_VARIABLE} names this file")
            raise
        self._end = 0
        self.append(_HEAD)

    def append(self, events: bytes) -> None:
        """Add events, each with a comma before it. Only the I/O loop appends, so no lock."""
        with open(self._descriptor, "wb", closefd=False) as file:
            file.seek(self._end)
            file.write(events + _TAIL)
        self._end += len(events)


class TraceSink:
    """A worker sends events, as bytes, and warnings to a port of the controller."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._port = settings.controller_port
        self._worker: ProcContext | None = None
        self._file: _TraceFile | None = None
        self._first_warning = {"setup": threading.Lock(), "running": threading.Lock()}
        self.backlog = Backlog(lambda: self.warn("it is made faster than it can be recorded"))

    @property
    def is_ready(self) -> bool:
        """Whether events have somewhere to go."""
        return bool(self._worker or self._file)

    def open_file(self) -> None:
        """Begin the timeline, if this process writes it. Later jobs add to the same file."""
        if self._settings.trace_path and not self._file:
            self._file = _TraceFile(self._settings.trace_path)

    def on_proc_start(self, ctx: ProcContext) -> None:
        """Learn which proc this process is."""
        if ctx.owns_process and ctx.proc.id == CONTROLLER:
            self._port = ctx.router.open_port(self._on_frame)
        elif ctx.owns_process and self._port:
            self._worker = ctx

    def environment(self) -> dict[str, str]:
        """Return the variables for the procs that this process spawns."""
        inherited = Inherited(self._port, self._settings.timeline, self._settings.variables)
        return inherited.to_environ() if self._port else {}

    def deliver(self, events: bytes) -> None:
        """Block until the events are in the file or lost, so that none pile up on the way."""

        async def write() -> None:
            self._write(events)

        if ctx := self._worker:
            Port[bytes](PortAddress(ctx.job, CONTROLLER, self._port)).send(events)
            target = ctx.router.target(CONTROLLER.mesh, 0, Shape.single(CONTROLLER.rank))
            ping = OneReply(ctx, target, "the timeline")
            ctx.router.send(target, _PING, (b"", None), ping)
            ping.future.exception()
        else:
            start_on(io.io_loop(), write).get()

    def warn(self, text: str, stage: Stage = "running") -> None:
        """Have the controller log one line, if it is the job's first of `stage`. Never blocks."""
        if io.forked or not self._first_warning[stage].acquire(blocking=False):
            return
        if ctx := self._worker:
            Port[tuple[str, Stage]](PortAddress(ctx.job, CONTROLLER, self._port)).send(
                (text, stage)
            )
        else:
            line = " ".join(text.split())
            self.backlog.add(_log.warning, "actormesh: telemetry may be lost: %s", line)

    def _write(self, events: bytes) -> None:
        try:
            if self._file:
                self._file.append(events)
        except OSError as error:
            self.warn(f"cannot write {self._settings.trace_path}: {error}")

    def _on_frame(self, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_RESULT:
            value = value_of(payload_of(frame, segment))
            if isinstance(value, tuple):
                self.warn(*value)
            else:
                self._write(value)
