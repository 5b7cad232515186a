"""The way from any proc to the controller, which writes the timeline and prints complaints."""

import contextlib
import logging
import threading

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_PING, FRAME_KIND_RESULT, Frame
from mesh_client.calls.collectors import OneReply
from mesh_client.calls.future import value_of
from mesh_client.calls.port import Port, PortAddress
from mesh_client.calls.replies import payload_of
from mesh_client.calls.scope import ProcContext
from mesh_client.telemetry.settings import TRACE_VARIABLE, Handover, Settings
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.shape import Shape
from mesh_server.transport.bulk.segments import Segment

_log = logging.getLogger("actormesh")

_PING = Frame(kind=FRAME_KIND_PING).SerializeToString()
_HEAD = b'[{"ph":"M","name":"trace_format","pid":0,"tid":0,"args":{}}'
_TAIL = b"\n]\n"


class TraceFile:
    """A JSON array that is complete after every append, so it outlives a killed script."""

    def __init__(self, path: str) -> None:
        self._lock = threading.Lock()
        try:
            self._file = open(path, "wb")  # noqa: SIM115 (open for the life of the process)
        except OSError as error:
            error.add_note(f"{TRACE_VARIABLE} names this file")
            raise
        self.append(_HEAD)

    def append(self, events: bytes) -> None:
        """Add events, each with a comma before it. Any thread may call."""
        with self._lock:
            self._file.write(events + _TAIL)
            self._file.seek(-len(_TAIL), 1)

    def close(self) -> None:
        """Close the file."""
        with self._lock, contextlib.suppress(OSError):  # `append` has raised the same.
            self._file.close()


class TraceSink:
    """Carries timeline events, as bytes, and complaints, as text, through an ordinary port."""

    def __init__(self, settings: Settings, handover: Handover | None) -> None:
        self._settings = settings
        self._port = handover.port if handover else 0
        self._is_worker = handover is not None
        self._ctx: ProcContext | None = None
        self._file: TraceFile | None = None
        self._first_complaint = threading.Lock()

    @property
    def is_ready(self) -> bool:
        """Whether events have somewhere to go."""
        return bool(self._ctx if self._is_worker else self._file)

    def open_file(self) -> None:
        """Begin the timeline, if this process writes it. Later jobs add to the same file."""
        if self._settings.trace_path and not self._file:
            self._file = TraceFile(self._settings.trace_path)

    def connect(self, ctx: ProcContext) -> None:
        """Learn which proc this process is. On the I/O loop."""
        self._ctx = ctx
        if ctx.proc.id == CONTROLLER:
            self._port = ctx.router.open_port(self._on_frame)

    def environment(self) -> dict[str, str]:
        """Return the variables for the procs that this process spawns."""
        if not self._port:
            return {}
        return Handover(self._port, self._settings.timeline, self._settings.variables).to_environ()

    def deliver(self, events: bytes) -> None:
        """Return once the events are in the file or lost, so that none pile up on the way."""
        if self._is_worker and (ctx := self._ctx):
            Port[bytes](PortAddress(ctx.job, CONTROLLER, self._port)).send(events)
            target = ctx.router.target(CONTROLLER.mesh, 0, Shape.single(CONTROLLER.rank))
            ping = OneReply(ctx, target, "the timeline")
            ctx.router.send(target, _PING, (b"", None), ping)
            ping.future.exception()
        elif file := self._file:
            try:
                file.append(events)
            except OSError as error:
                self.complain(f"cannot write {self._settings.trace_path}: {error}")

    def complain(self, trouble: str) -> None:
        """Have the controller print one line, unless any proc has had it do so."""
        if not self._first_complaint.acquire(blocking=False):
            return
        if self._is_worker and (ctx := self._ctx):
            Port[str](PortAddress(ctx.job, CONTROLLER, self._port)).send(trouble)
        else:
            _log.warning("actormesh: telemetry may be lost: %s", " ".join(trouble.split()))

    def close(self) -> None:
        """Write no more."""
        file, self._file = self._file, None
        if file:
            file.close()

    def _on_frame(self, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_RESULT:
            value = value_of(payload_of(frame, segment))
            if isinstance(value, str):
                self.complain(value)
            else:
                self.deliver(value)
