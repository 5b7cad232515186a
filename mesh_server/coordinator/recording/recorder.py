"""Turns what happens in a job into records, and passes them to the writer in batches."""

import asyncio
import collections
import os
import socket
import time
from typing import Any

from mesh_api.v1 import history_pb2 as records
from mesh_api.v1 import inspection_pb2 as states
from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.common_pb2 import Failure, Owner
from mesh_api.v1.debugger_pb2 import DebugEvent, Pause
from mesh_api.v1.history_pb2 import RecordedHost, RecordedMesh, RecordedProc, ScriptReport
from mesh_api.v1.logs_pb2 import Output, Writing
from mesh_api.v1.supervision_pb2 import Event
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.logs.journal import Source
from mesh_server.coordinator.recording.sampler import Sampler, why_failed
from mesh_server.coordinator.state.records import ActorRecord, AnyMesh, ProcMeshRecord, ProcRecord
from mesh_server.history import files
from mesh_server.history.background import BackgroundWriter, log_bug
from mesh_server.history.batch import Batch
from mesh_server.host.logs.backlog import Backlog
from mesh_server.model.ids import CONTROLLER, GATEWAY, ProcId
from mesh_server.model.limits import MIB
from mesh_server.model.recent import Recent
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport.tasks import Tasks

_WRITE_SECONDS = 0.25
_HEARTBEAT_SECONDS = 5.0
_OUTPUT_A_WRITE = MIB // 2
# While the disk is slow or hung, only the latest records wait for it.
_HELD_OUTPUT = 8 * MIB
_HELD_RECORDS = 32_768
_HELD_FAILURES = 1024
_HELD_SAMPLES = 8
_DETAILS_KEPT = 16  # The tracebacks in one failure.


class Recorder:
    """Records a job from now until `close`. Make it before the job begins, and use it on its loop.

    It touches no file itself, so the disk cannot delay the coordinator.
    """

    def __init__(self, job: Job, *, is_simulated: bool = False) -> None:
        self._job = job
        self._record = records.RecordedJob(
            id=job.id,
            machine=socket.gethostname(),
            pid_space=files.pid_space(),
            pid=os.getpid(),
            pid_started=files.start_of(os.getpid()) or 0,
            script_pid=job.script_pid,
            started=time.time(),
            outcome=records.JOB_OUTCOME_RUNNING,
            is_simulated=is_simulated,
        )
        self._written_hosts: dict[int, RecordedHost] = {}
        self._live_meshes: dict[int, RecordedMesh] = {}
        self._live_procs: dict[ProcRecord, RecordedProc] = {}
        self._gone: list[ProcRecord] = []
        self._pauses: dict[ProcRecord, dict[int, Pause]] = {}
        self._meshes: Recent[int, RecordedMesh] = Recent(_HELD_RECORDS)
        self._procs: Recent[ProcId, RecordedProc] = Recent(_HELD_RECORDS)
        self._actors = collections.deque[records.ActorSample](maxlen=_HELD_RECORDS)
        self._events = collections.deque[tuple[int, Event]](maxlen=_HELD_RECORDS)
        self._failures = collections.deque[tuple[int, Event]](maxlen=_HELD_FAILURES)
        self._samples = collections.deque[records.Sample](maxlen=_HELD_SAMPLES)
        self._output: Backlog[Source] = Backlog(_HELD_OUTPUT)
        self._writer = BackgroundWriter(job.id)
        self._sampler = Sampler(job, self._actors.append, is_simulated=is_simulated)
        job.is_recorded = True
        job.history_problem = lambda: self._writer.problem
        job.observers["event"].append(self._on_event)
        job.observers["hello"].append(self._on_hello)
        job.observers["gone"].append(self._on_gone)
        job.observers["output"].append(self._on_output)
        job.observers["debug"].append(self._on_debug)
        job.observers["script"].append(self._on_script)
        self._tasks = Tasks(log_bug)
        self._tasks.start(self._sampler.run(self._samples.append))
        self._tasks.start(self._keep_writing())

    def end(self) -> None:
        """Record the job's end, and nothing after it. Calling it again is harmless."""
        record, script = self._record, self._record.script
        if record.outcome != records.JOB_OUTCOME_RUNNING:
            return
        if script.error or script.exit_status:
            record.outcome = records.JOB_OUTCOME_FAILED
        else:
            record.outcome = (
                records.JOB_OUTCOME_FINISHED if script.is_ending else records.JOB_OUTCOME_KILLED
            )
        # If the script was killed, the last sample stands for what each proc was doing.
        self._gone += self._live_procs if script.is_ending else ()
        self._writer.submit(self._take_batch(_HELD_OUTPUT))

    async def close(self) -> None:
        """Do as `end`, and wait until that is written, unless the disk hangs."""
        self.end()
        await self._tasks.close()
        await self._writer.close()

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            self._end_procs()
            is_due = abs(time.time() - self._record.updated) > _HEARTBEAT_SECONDS
            held = [self._meshes, self._procs, self._actors, self._events, self._failures]
            has_news = any(held) or self._samples or self._output.size
            is_running = self._record.outcome == records.JOB_OUTCOME_RUNNING
            if is_running and self._writer.is_idle and (has_news or is_due):
                self._writer.submit(self._take_batch(_OUTPUT_A_WRITE))

    def _take_batch(self, output_bytes: int) -> Batch:
        self._end_procs()
        # Output alone can make every batch, and is no reason to look at a thousand hosts.
        is_output_only = self._output.size and not (self._samples or self._events or self._failures)
        is_last = self._record.outcome != records.JOB_OUTCOME_RUNNING
        hosts = map(
            _describe_host, self._job.hosts.values() if is_last or not is_output_only else ()
        )
        self._record.updated = time.time()
        self._record.hosts = sum(host.successor is None for host in self._job.hosts.values())
        batch = Batch(
            job=_copy(self._record),
            hosts=[host for host in hosts if host != self._written_hosts.get(host.id)],
            meshes=list(map(_copy, self._meshes.values())),
            procs=list(map(_copy, self._procs.values())),
            actors=list(self._actors),
            events=[event for _, event in sorted([*self._events, *self._failures])],
            samples=list(self._samples),
        )
        self._written_hosts.update({host.id: host for host in batch.hosts})
        for entry in self._output.take(output_bytes):
            text = entry.data.decode(errors="replace")
            batch.output.append(
                Writing(**entry.source._asdict(), text=text, skipped=entry.skipped, time=entry.time)
            )
        for held in (self._meshes, self._procs, self._actors, self._events, self._failures):
            held.clear()
        self._samples.clear()
        return batch

    def _on_event(self, mesh: AnyMesh, event: Event) -> None:
        if mesh.id == GATEWAY.mesh:
            return
        is_failure = event.kind == events.EVENT_KIND_FAILED
        self._record.failures += is_failure
        event = _copy(event)
        _strip(event.failure)
        (self._failures if is_failure else self._events).append((self._job.events.end, event))
        if event.kind == events.EVENT_KIND_CREATED:
            self._meshes[mesh.id] = self._live_meshes[mesh.id] = _describe_mesh(mesh, event.time)
            if isinstance(mesh, ProcMeshRecord):
                self._record.procs += len(mesh.members) if mesh.owner else 0
            elif procs := self._live_meshes.get(mesh.procs.id):  # It may take the actors' name.
                procs.name, self._meshes[procs.id] = mesh.procs.name, procs
        elif event.kind == events.EVENT_KIND_STOPPED and mesh.id in self._live_meshes:
            record = self._meshes[mesh.id] = self._live_meshes.pop(mesh.id)
            record.ended, record.stop_reason = event.time, event.failure.stop_reason

    def _on_hello(self, proc: ProcRecord, _: object) -> None:
        if proc.id != GATEWAY:
            self._sampler.add(proc)
            record = self._procs[proc.id] = self._live_procs[proc] = _describe_proc(proc)
            record.started, record.last.state = time.time(), states.CONDITION_STARTING

    def _on_gone(self, proc: ProcRecord, _: None) -> None:
        """Keep a proc for the next batch, by when it is known whether its end was a failure."""
        if proc.id != GATEWAY:
            self._gone.append(proc)
            self._live_procs.setdefault(proc, _describe_proc(proc)).ended = time.time()
            self._job.clock.call_later(0, self._end_procs)

    def _end_procs(self) -> None:
        while self._gone:
            if record := self._live_procs.pop(proc := self._gone.pop(), None):
                record.ended, record.failure = record.ended or time.time(), why_failed(proc)
                record.last.CopyFrom(self._sampler.remove(proc))
                self._procs[proc.id] = record
                self._pauses.pop(proc, None)

    def _on_output(self, proc: ProcRecord, output: Output) -> None:
        source = Source(proc.mesh.id, proc.mesh.name, (proc.id.rank,), output.descriptor)
        self._output.add(source, output.data, output.skipped)

    def _on_debug(self, proc: ProcRecord, event: DebugEvent) -> None:
        pauses = self._pauses.setdefault(proc, {})
        if event.HasField("prompt"):
            pauses[event.session] = event.prompt.pause
        elif event.running or (event.finished and not self._record.script.is_ending):
            pauses.pop(event.session, None)
        else:
            return
        if record := self._live_procs.get(proc):
            del record.pauses[:]
            record.pauses.extend(pauses.values())
            self._procs[proc.id] = record

    def _on_script(self, proc: ProcRecord, report: ScriptReport) -> None:
        if proc.id == CONTROLLER:
            program = report.program or self._record.script.program
            self._record.script.CopyFrom(report)
            self._record.script.program = program
            self._record.updated = 0  # Which makes a write due.


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _strip(failure: Failure) -> None:
    """Remove the pickled errors, which may hold any value, and most of a large mesh's details."""
    for index, casualty in enumerate(failure.casualties):
        casualty.ClearField("error")
        if index >= _DETAILS_KEPT:
            casualty.ClearField("detail")
    if failure.HasField("cause"):
        _strip(failure.cause)


def _describe_host(host: Host) -> RecordedHost:
    if host.lost is not None:
        state = states.CONDITION_STOPPED if host.released else states.CONDITION_FAILED
    else:
        state = states.CONDITION_STARTING if host.is_joining else states.CONDITION_RUNNING
    return RecordedHost(
        id=host.id,
        name=host.name,
        cores=host.capacity.cores,
        memory_bytes=host.capacity.memory_bytes,
        gpus=len(host.capacity.gpus),
        state=state,
        detail=host.lost or "",
    )


def _describe_mesh(mesh: AnyMesh, now: float) -> RecordedMesh:
    record = RecordedMesh(id=mesh.id, name=mesh.name, proc_mesh=mesh.procs.id, created=now)
    record.shape.CopyFrom(shape_to_proto(mesh.shape))
    if owner := mesh.owner:
        actor_mesh = owner.mesh.id if isinstance(owner, ActorRecord) else 0
        record.owner.CopyFrom(Owner(proc=owner.proc.id.to_proto(), actor_mesh=actor_mesh))
    return record


def _describe_proc(proc: ProcRecord) -> RecordedProc:
    return RecordedProc(id=proc.id.to_proto(), host=proc.host, pid=proc.pid, restarts=proc.restarts)
