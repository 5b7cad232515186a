"""The telemetry of a process in which it is on."""

import weakref
from typing import TYPE_CHECKING, Any

from mesh_client.cell import Cell
from mesh_client.scope import Home
from mesh_client.telemetry import log_records
from mesh_client.telemetry.calls import Sending
from mesh_client.telemetry.executions import RecordedAsyncCell, RecordedSyncCell
from mesh_client.telemetry.home_line import HomeLine
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import Labeller
from mesh_client.telemetry.providers import Providers
from mesh_client.telemetry.settings import Handover, Settings
from mesh_client.telemetry.timeline import Timeline
from mesh_server.agent.router import Router

if TYPE_CHECKING:
    from mesh_client.adverbs import Address


class Recorder:
    """Made after any fork, and kept until the process ends."""

    def __init__(self, settings: Settings, handover: Handover | None) -> None:
        self.home_line = HomeLine(settings, handover)
        self.providers = Providers(settings, self.home_line.complain)
        self._instruments = Instruments(self.providers)
        self.providers.traces.add_span_processor(Labeller())
        self._timeline = Timeline(self.home_line) if settings.timeline else None
        if self._timeline:
            self.providers.traces.add_span_processor(self._timeline)
        log_records.capture(self.providers)

    def install(self, home: Home, *, is_outermost: bool) -> None:
        """Learn of a proc in this process. On the I/O loop."""
        homes = self._instruments.homes
        homes.append(weakref.ref(home, homes.remove))
        if is_outermost:
            self.home_line.connect(home)

    def sending(self, router: Router, address: "Address", endpoint: str) -> Sending:
        """Return what sends and records one message, in place of `router`."""
        return Sending(self._instruments, router, address, endpoint)

    def cell(self, is_async: bool, *args: Any) -> Cell:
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
        self.home_line.close()
