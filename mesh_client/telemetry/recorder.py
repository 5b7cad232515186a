"""The telemetry of a process in which it is on."""

import functools
import weakref
from typing import Any

from mesh_client.actors import hooks
from mesh_client.calls.features import Hook
from mesh_client.calls.hooks import on_send
from mesh_client.calls.scope import ProcContext
from mesh_client.telemetry import log_records
from mesh_client.telemetry.calls import record_send
from mesh_client.telemetry.executions import record_execution
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import Labeller
from mesh_client.telemetry.providers import Providers
from mesh_client.telemetry.settings import Handover, Settings
from mesh_client.telemetry.timeline import Timeline
from mesh_client.telemetry.trace_sink import TraceSink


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
        self._hooks: list[tuple[Hook[Any], object]] = [
            (on_send, functools.partial(record_send, self._instruments)),
            (hooks.around_endpoint, functools.partial(record_execution, self._instruments)),
            (hooks.on_proc_start, self._on_proc_start),
            (hooks.proc_environment, self.trace_sink.environment),
            (hooks.before_exit, self.finish),
        ]
        for hook, function in self._hooks:
            hook.register(function)

    def disown(self) -> None:
        """In a forked child, record nothing more."""
        for hook, function in self._hooks:
            hook.remove(function)
        self.providers.disown()

    def _on_proc_start(self, ctx: ProcContext) -> None:
        contexts = self._instruments.contexts
        contexts.append(weakref.ref(ctx, contexts.remove))
        if ctx.owns_process:
            self.trace_sink.connect(ctx)

    def finish(self) -> None:
        """Send off what is left, within a bounded time."""
        if self._timeline:
            self._timeline.finish()
        self.providers.finish()
        self.trace_sink.close()
