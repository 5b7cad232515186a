"""The tracer and the metrics that calls and executions are recorded with."""

import weakref
from collections.abc import Iterator

from opentelemetry.metrics import CallbackOptions, Observation

from mesh_client.calls.scope import ProcContext
from mesh_client.telemetry.labels import MESH, RANK
from mesh_client.telemetry.providers import Providers

_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]


class Instruments:
    """One set for the process. The gauges look at the procs in `contexts`."""

    def __init__(self, providers: Providers) -> None:
        self.tracer, meter = providers.tracer, providers.meter
        self.contexts: list[weakref.ref[ProcContext]] = []
        self.calls = meter.create_counter("actormesh.calls", "{call}", "Calls that have ended")
        self.call_duration = meter.create_histogram(
            "actormesh.call.duration",
            "s",
            "From the send to the last answer",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self.execution_duration = meter.create_histogram(
            "actormesh.execution.duration",
            "s",
            "How long an actor worked on a message",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        meter.create_observable_gauge(
            "actormesh.queue.depth", [self._depths], "{message}", "Messages that wait for an actor"
        )
        meter.create_observable_gauge(
            "actormesh.restarts", [self._restarts], "{restart}", "Times that a proc was replaced"
        )

    def _depths(self, options: CallbackOptions) -> Iterator[Observation]:
        for reference in list(self.contexts):
            for actor in ctx.actors() if (ctx := reference()) else ():
                if not actor.has_ended:
                    yield Observation(actor.mailbox.depth, {MESH: actor.name, RANK: actor.rank})

    def _restarts(self, options: CallbackOptions) -> Iterator[Observation]:
        """A gauge, since a life that is killed before it exports would take a count with it."""
        for reference in list(self.contexts):
            if (ctx := reference()) and not ctx.proc.closed:
                place = ctx.proc.place
                yield Observation(place.restarts, {MESH: place.mesh_name, RANK: ctx.proc.id.rank})
