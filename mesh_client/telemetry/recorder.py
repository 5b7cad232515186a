"""`Recorder`: puts the parts of telemetry together, in a process where it is on."""

from typing import Any

from mesh_client.actors import hooks
from mesh_client.calls.features import Hook
from mesh_client.calls.hooks import on_send
from mesh_client.telemetry import log_records
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.providers import Providers
from mesh_client.telemetry.settings import Settings
from mesh_client.telemetry.timeline import Timeline
from mesh_client.telemetry.trace_sink import TraceSink


class Recorder:
    """Registers telemetry's hooks. It is made after any fork, and kept until the process ends."""

    def __init__(self, settings: Settings) -> None:
        self.trace_sink = sink = TraceSink(settings)
        self.providers = Providers(settings, sink.backlog, sink.warn)
        self._timeline = Timeline(sink) if settings.timeline else None
        if self._timeline:
            self.providers.traces.add_span_processor(self._timeline)
        self._hooks: list[tuple[Hook[Any], object]] = [
            (hooks.on_proc_start, sink.on_proc_start),
            (hooks.on_proc_start, self._warn_of_unusable_exporters),
            (hooks.proc_environment, sink.environment),
            (hooks.before_exit, self._finish),
        ]
        if self._timeline or self.providers.is_exporting:
            log_records.capture(self.providers)
            instruments = Instruments(self.providers)
            self._hooks += [
                (on_send, instruments.on_send),
                (hooks.around_endpoint, instruments.around_endpoint),
                (hooks.on_proc_start, instruments.on_proc_start),
            ]
        for hook, function in self._hooks:
            hook.register(function)

    def disown(self) -> None:
        """In a forked child, record nothing more."""
        for hook, function in self._hooks:
            hook.remove(function)
        self.providers.disown()

    def _warn_of_unusable_exporters(self, _: object) -> None:
        if unusable := ", ".join(self.providers.unusable):
            text = f"the OTEL_* variables ask for exports that cannot be made: {unusable}"
            self.trace_sink.warn(text, "setup")

    def _finish(self) -> None:
        self.providers.backlog.flush()
        if self._timeline:
            self._timeline.finish()
        self.providers.finish()
        self.providers.backlog.flush()  # For a warning from the two above.
