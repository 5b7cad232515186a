"""The telemetry of a process in which it is on."""

import weakref
from typing import TYPE_CHECKING, Any

from mesh_client.actors.runner import ActorRunner
from mesh_client.calls.scope import ProcContext
from mesh_client.telemetry import log_records
from mesh_client.telemetry.calls import Sending
from mesh_client.telemetry.executions import RecordedAsyncCell, RecordedSyncCell
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import Labeller
from mesh_client.telemetry.providers import Providers
from mesh_client.telemetry.settings import Handover, Settings
from mesh_client.telemetry.timeline import Timeline
from mesh_client.telemetry.trace_sink import TraceSink
from mesh_server.agent.router import Router

if TYPE_CHECKING:
    from mesh_client.calls.endpoint import ActorMeshInfo


class Recorder:
    """Made after any fork, and kept until the process ends."""

    def __init__(self, settings: Settings, handover: Handover | None) -> None:
        self.trace_sink = TraceSink(settings, handover)
        self.providers = Providers(settings, self.trace_sink.complain)
        self._instruments = Instruments(self.providers)
        self.providers.traces.add_span_processor(Labeller())
        self._timeline = Timeline(self.trace_sink) if settings.timeline else None
        if self._timeline:
            self.providers.traces.add_span_processor(self._timeline)
        log_records.capture(self.providers)

    def install(self, ctx: ProcContext, *, is_outermost: bool) -> None:
        """Learn of a proc in this process. On the I/O loop."""
        contexts = self._instruments.contexts
        contexts.append(weakref.ref(ctx, contexts.remove))
        if is_outermost:
            self.trace_sink.connect(ctx)

    def sending(self, router: Router, address: "ActorMeshInfo", endpoint: str) -> Sending:
        """Return what sends and records one message, in place of `router`."""
        return Sending(self._instruments, router, address, endpoint)

    def cell(self, is_async: bool, *args: Any) -> ActorRunner:
        """Make a cell that records its executions."""
        cell = (RecordedAsyncCell if is_async else RecordedSyncCell)(self._instruments, *args)
        cells = self._instruments.cells
        cells.append(weakref.ref(cell, cells.remove))
        return cell

    def finish(self) -> None:
        """Send off what is left, within a bounded time."""
        if self._timeline:
            self._timeline.finish()
        self.providers.finish()
        self.trace_sink.close()
