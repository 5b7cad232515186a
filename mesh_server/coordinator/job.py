"""One job: connects the state machine in `state/` to the hosts and to the clients that wait."""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from debugger.sessions import Sessions
from mesh_api.v1.agent_pb2 import ProcCommand, ProcEvent, View
from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_api.v1.host_pb2 import HostEvent
from mesh_api.v1.supervision_pb2 import EVENT_KIND_FAILED, EVENT_KIND_SPARES, Event, EventKind
from mesh_server.coordinator.clock import LoopClock
from mesh_server.coordinator.event_feed import EventFeed
from mesh_server.coordinator.evictions import Evictions
from mesh_server.coordinator.hosts import Host, Hosts
from mesh_server.coordinator.spares.faulty_hosts import FaultyHosts
from mesh_server.coordinator.spares.pools import SparePools
from mesh_server.coordinator.staging import Staging
from mesh_server.coordinator.state import worlds
from mesh_server.coordinator.state.ownership import Ownership, check_placement
from mesh_server.coordinator.state.records import AnyMesh, Phase, ProcMeshRecord, ProcRecord, Stop
from mesh_server.coordinator.state.teardown import PATIENT, ending_of, when_ended
from mesh_server.coordinator.views import ViewPublisher
from mesh_server.model.errors import UnreachableError
from mesh_server.model.host_table import HostTable
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST, ProcId
from mesh_server.model.limits import EVENT_BYTES
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc.host_lease import PROBE_SECONDS, link_lease, redial_seconds
from mesh_server.transport.tasks import ErrorHandler, Tasks

_SHUT_DOWN = "was shut down"

_log = logging.getLogger("actormesh")

Observer = Callable[[Any, Any], object]


class Job(Hosts):
    """Feeds the hosts' events to the state machine, and carries out its `Effects`.

    Not thread-safe: create and use it on one loop. An exception in one of its timers or background
    tasks is a bug in the runtime, and goes to `on_error`.
    """

    def __init__(self, job_id: str, script_pid: int, on_error: ErrorHandler) -> None:
        super().__init__()
        self.id = job_id
        self.script_pid = script_pid
        self.clock = LoopClock(on_error)
        self._tasks = Tasks(on_error)
        self.ownership = Ownership(self.clock, self)
        self.views = ViewPublisher(self)
        self.spares = SparePools(self, self.ownership, self._tasks)
        self._faulty_hosts = FaultyHosts(
            self, self.spares, self.ownership.deaths, self.clock, self._tasks
        )
        self._evictions = Evictions(
            self.clock,
            self._joined_remote_hosts,
            lambda host, other: self.hosts[host].probe(self.hosts[other]),
            lambda host, other, why: self._on_unreachable(self.hosts[other], self.hosts[host], why),
        )
        self.events: EventFeed[Event] = EventFeed(EVENT_BYTES)
        self.debug_sessions: Sessions[ProcRecord] = Sessions()
        self.observers: dict[str, list[Observer]] = collections.defaultdict(list)
        """Callbacks by kind of event. Each is called with what it concerns, and the content.

        For a proc, the kinds are the field names of `ProcEvent`, "output", "signalled" and "gone".
        For a host, they are "host_finding", "host_report", "output_flushed", "host_draining" and
        "host_lost". For a mesh, the kind is "event".
        """
        self.on_end: list[Callable[[], object]] = [self.events.close, self.inquiries.dismiss]
        """Called when the controller has ended the job."""
        self.exit_requested = asyncio.Event()
        """Set when the coordinator should exit, even if the script is still running."""
        self.check_room: Callable[[int], None] = lambda count: None
        """Raises `RefusedError` if that many more processes do not fit on the local host."""
        self.history_problem: Callable[[], str] = lambda: "MESH_HISTORY is off"
        """Returns why the job's history is not being written, or an empty string."""
        self._ready_waiters: dict[int, asyncio.Event] = {}
        self._busy_at_exit: set[ProcRecord] | None = None
        """From the end of the script on, the procs that may not have finished its messages."""
        self._failure_count = 0
        """Lets `ready` scan the ranks for a failure only after there has been a new one."""
        self.staging = Staging()
        self._has_warned_of_bulk = self._has_warned_of_rdma = False

    def begin(self, local: Host) -> None:
        """Add the local host, and the two built-in procs on it: the controller and the gateway."""
        self.add_host(local)
        controller = self.ownership.add_builtin("controller")
        controller.on_ended.append(lambda: [callback() for callback in self.on_end])
        self.ownership.add_builtin("gateway")

    async def admit(self, shape: Shape, placement: Placement) -> None:
        """Check a placement and replace its lost hosts. Raise if it is invalid or does not fit."""
        check_placement(shape, placement)
        await self.spares.fill(placement.hosts)
        placement.hosts[:] = [self.usable(host).id for host in placement.hosts]
        here = HostTable(placement.hosts, len(shape)).count_on(LOCAL_HOST)
        if here and not any(program.HasField("inside") for program in placement.programs):
            self.check_room(here)

    def place(
        self, mesh: ProcMeshRecord, placement: Placement, devices: Sequence[Sequence[int]]
    ) -> None:
        """Start a mesh on a placement that was admitted, and warm its hosts' spares for it."""
        placement.hosts[:] = [self.successor_of(host) for host in placement.hosts]
        self.ownership.place(mesh, placement, devices)
        self.spares.on_placed(mesh)

    def on_host_event(self, host: Host, event: HostEvent) -> None:
        """Act on what a host agent reports."""
        if event.HasField("proc"):
            if proc := host.procs.get(ProcId.from_proto(event.proc)):
                self._faulty_hosts.on_proc_event(host, proc, event, self._on_proc_event)
        elif event.HasField("finding"):
            self._notify("host_finding", host, event.finding)
        elif event.HasField("report"):
            self._notify("host_report", host, event.report)
        elif event.HasField("held_port"):
            if isinstance(mesh := self.ownership.meshes.get(event.held_port.mesh), ProcMeshRecord):
                worlds.on_port_held(self, mesh, event.held_port)
            self.spares.on_port_held(host, event.held_port)
        elif event.HasField("output_flushed"):
            self._notify("output_flushed", host, None)
        elif event.HasField("draining"):
            self._notify("host_draining", host, None)
        elif event.HasField("find_host") and event.find_host in self.hosts:
            host.introduce(self.hosts[event.find_host])
        elif event.HasField("unreachable") and event.unreachable.host in self.hosts:
            self._on_unreachable(host, self.hosts[event.unreachable.host], event.unreachable.reason)
        elif event.HasField("silent") and event.silent.host in self.hosts:
            self._on_silent(host, self.hosts[event.silent.host], event.silent.reason)
        elif event.HasField("broadcast_to") and event.broadcast_to in self.hosts:
            self.hosts[event.broadcast_to].had_broadcasts = True
        elif event.HasField("heard"):
            self._evictions.on_heard((host.id, event.heard))
        elif event.HasField("probe_failed"):
            self._evictions.on_probe_failed((host.id, event.probe_failed))
        elif event.HasField("bulk_blocked") and not self._has_warned_of_bulk:
            self._has_warned_of_bulk = True
            _log.warning(
                "%s cannot reach the bulk port at %s. Large transfers use gRPC, which is slower. "
                "Open that port, or choose one with `mesh host --bulk-port` or a job's bulk_port",
                *(host.name, event.bulk_blocked.reason),
            )
        elif event.HasField("unused_rdma_devices") and not self._has_warned_of_rdma:
            self._has_warned_of_rdma = True
            _log.warning(
                "%s has RDMA devices (%s), but buffers cross hosts over TCP. Set MESH_RDMA=nixl to "
                "use them, without TLS or the token, or MESH_RDMA=off to hide this",
                *(host.name, event.unused_rdma_devices),
            )

    def lose_host(self, host: Host, reason: str) -> None:
        """Take a host out of the job and fail its procs. Calling it again is harmless.

        `reason` is worded to follow the host's name, as in "was lost: ...". If a scheduler may
        know the cause, the procs fail only once it has been asked, or a spare has taken over.
        """
        if host.lost is None:
            host.lost = reason
            host.disconnect()
            self._evictions.on_lost(host.id)
            self._faulty_hosts.on_lost(host)
            self.spares.on_change()
            if not host.released and (host.pool or self.inquiries.can_ask(host.id)):
                host.inquiry = self._tasks.start(self._inquire(host, reason))
                return
            host.lost, host.is_gone = self.inquiries.with_cause(host.id, reason), True
        if host.released or host.inquiry is None or host.inquiry.done():
            self._fail_procs_of(host)

    async def _inquire(self, host: Host, reason: str) -> None:
        asking = self._tasks.start(self.inquiries.ask(host.id))
        if self._busy_at_exit is None:
            await self.spares.replace(host)
        if host.spare:
            await host.fenced()
        else:  # Nothing can be restarted, so the report may as well be complete.
            await asking
        host.lost = self.explain(host, reason)
        self._fail_procs_of(host)
        self._tasks.start(self._conclude(host, reason, asking))

    async def _conclude(self, host: Host, reason: str, asking: asyncio.Task[None]) -> None:
        """Tell the user what no failure has: a spare's loss, or a cause that came too late."""
        await asking
        reported, host.lost, host.is_gone = host.lost, self.explain(host, reason), True
        if not host.released and self._busy_at_exit is None:
            text = f"{'spare' if host.is_spare else 'host'} {host.name} {host.lost}"
            if host.is_spare:
                self.note(text)
            if host.is_spare or host.lost != reported:
                self.ownership.alerts.say(text)
        self.spares.on_change()

    def explain(self, host: Host, reason: str) -> str:
        """Return the `reason` for a host's end, with its scheduler's word and with its spare."""
        return self.spares.explain(host, self.inquiries.with_cause(host.id, reason))

    def note(self, text: str) -> None:
        if controller := self.ownership.meshes.get(CONTROLLER.mesh):
            self.announce(controller, EVENT_KIND_SPARES, detail=text)

    def _fail_procs_of(self, host: Host) -> None:
        procs = list(host.procs.values())
        is_harmless = not host.had_broadcasts and all(map(self._is_idle_at_exit, procs))
        for proc in procs:
            self._drop(host, proc)
            if host.released:  # It was about to be stopped, so its end is no failure.
                proc.phase = max(proc.phase, Phase.RELEASING)
        cause = Casualty(summary=f"ended because its host {host.lost}")
        self.ownership.deaths.on_procs_lost(
            procs, cause, is_harmless=is_harmless, has_spare=host.spare is not None
        )
        self._notify("host_lost", host, None)

    async def wait_for_hosts(self, ids: Iterable[int]) -> None:
        """Wait until hosts have joined, or raise `UnreachableError` naming those that will not.

        A host whose connection has just broken is waited for until it is known whether it died.
        """
        hosts = [await self.settled(host) for host in ids]
        if lost := [host for host in hosts if host.lost is not None]:
            names = ", ".join(host.name for host in lost)
            reasons = "; ".join(f"{host.name} {host.lost}" for host in lost[:4])
            raise UnreachableError(
                reasons if len(lost) <= 4 else f"no answer from {names}; {reasons}"
            )

    async def settled(self, host_id: int) -> Host:
        """Return the host that has this one's place, once it has joined or is lost for good."""
        while True:
            host = self.latest(host_id)
            await host.joined()
            await host.settled()
            if host.inquiry:
                await asyncio.wait([host.inquiry])
            if host.successor is None:
                return host

    async def release_hosts(
        self, ids: Iterable[int], *, shutdown: bool, sender: ProcId | None = None
    ) -> None:
        """Stop the meshes that have procs on these hosts, and take remote hosts out of the job.

        The release runs to its end even if the caller is cancelled. With `shutdown` the host agents
        exit too, and `UnreachableError` names those that did not respond. The stops wait for the
        messages of `sender` that are still on their way.
        """
        hosts = [self.latest(host) for host in ids]
        stop = Stop("its hosts were released", PATIENT, sender)
        release = self._tasks.start(self._release(hosts, stop, shutdown=shutdown))
        silent = await asyncio.shield(release)
        if shutdown and silent:
            raise UnreachableError(f"no answer to the shutdown came from {', '.join(silent)}")

    async def _release(self, hosts: Sequence[Host], stop: Stop, *, shutdown: bool) -> list[str]:
        """Release hosts, and return the names of those that did not respond."""
        remote = [host for host in hosts if host.id != LOCAL_HOST and host.lost != _SHUT_DOWN]
        for host in remote:
            host.released = True
        for host in (left_over := self.spares.left_over(remote)):
            host.released = True
        remote += left_over
        self.spares.on_change()
        self.give_up_joining(remote)
        meshes = {proc.mesh: None for host in [*hosts, *left_over] for proc in host.procs.values()}
        await asyncio.gather(*(self.stop(mesh, stop) for mesh in meshes if mesh.owner))
        for host in remote:
            self.lose_host(host, _SHUT_DOWN if shutdown else "was released")
        self.inquiries.dismiss([host.id for host in remote])
        responded = await asyncio.gather(*(host.leave(shutdown=shutdown) for host in remote))
        return [host.name for host, ok in zip(remote, responded, strict=True) if not ok]

    def begin_exit(self, busy_hosts: Iterable[int]) -> None:
        """Note that the script has ended. From now on, the loss of an idle host fails nobody."""
        self.give_up_joining(self.hosts.values())
        self._busy_at_exit = {p for host in busy_hosts for p in self.latest(host).procs.values()}

    def _is_idle_at_exit(self, proc: ProcRecord) -> bool:
        if self._busy_at_exit is None or proc in self._busy_at_exit:
            return False
        return not (proc.owned or any(a.owned or a.waiting_for for a in proc.actors.values()))

    def give_up_joining(self, hosts: Iterable[Host]) -> None:
        """Release those of `hosts` that are still joining. Their procs stop without a failure."""
        for host in [each for each in hosts if each.is_joining]:
            host.released = True
            self.lose_host(host, "had not answered when it was released")

    async def respawn(
        self, mesh: ProcMeshRecord, ranks: Shape, *, everything: bool
    ) -> Failure | None:
        """Replace the failed procs among `ranks`, or all with `everything`, and wait for them.

        Lost hosts get spares first, or else are dialled again. Returns the failure of a
        replacement, if any.
        """
        if mesh.owner is None:
            raise ValueError(f"the proc of the {mesh.name} cannot be respawned")
        needed = (
            {proc.host for proc in self.ownership.select(mesh, ranks)} if mesh.placement else ()
        )
        await self.spares.fill(needed)
        await self.wait_for_hosts([self.usable(host).id for host in needed])
        async with self._faulty_hosts.leaving(mesh, needed):
            procs = self.ownership.select(mesh, ranks)
            self.ownership.deaths.respawn(mesh, procs, everything=everything)
        return await self._ready_again(mesh, ranks.ranks())

    def expect(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        """Tell hosts of new procs. A proc that a restart has put on a lost host fails next."""
        super().expect(mesh, procs)
        for host in {self.hosts[proc.host] for proc in procs}:
            if host.lost is not None:
                self.clock.call_later(0, functools.partial(self.lose_host, host, host.lost))

    def _joined_remote_hosts(self) -> list[int]:
        present = (host for host in self.hosts.values() if host.lost is None)
        return [host.id for host in present if host.id != LOCAL_HOST and not host.is_joining]

    def _on_silent(self, reporter: Host, host: Host, reason: str) -> None:
        if host.lost is not None:
            reporter.introduce(host)  # It has not been told.
        elif reporter.lost is None:
            lease = max(each.lease for each in (reporter, host) if each.id != LOCAL_HOST)
            # A network that heals in time to pass the probes must also have time to mend the link.
            wait = PROBE_SECONDS + redial_seconds(link_lease(lease))
            self._evictions.on_silent((reporter.id, host.id), reason, wait)

    def _on_unreachable(self, reporter: Host, host: Host, reason: str) -> None:
        """Evict a host that `reporter` cannot reach. If that is the local one, evict `reporter`."""
        if reporter.lost is None and host.lost is None:
            lost, other = (reporter, host) if host.id == LOCAL_HOST else (host, reporter)
            where = "" if other is lost else f" to {other.name}"
            self.lose_host(lost, f"was lost{where}: {reason}")

    def _on_proc_event(self, host: Host, proc: ProcRecord, event: HostEvent) -> None:
        if event.HasField("said"):
            self._on_event_from_proc(proc, event.said)
        elif event.HasField("output"):
            self._notify("output", proc, event.output)
        elif event.HasField("exited"):
            self._drop(host, proc)
            self.ownership.deaths.on_proc_exited(proc, event.exited)

    async def stop(self, mesh: AnyMesh, stop: Stop) -> None:
        """Stop a mesh, and wait until it has ended."""
        ended = asyncio.Event()
        self.ownership.teardown.stop_mesh(mesh, stop)
        when_ended([mesh], ended.set)
        await ended.wait()

    async def ready(
        self, mesh: AnyMesh, ranks: Iterable[int], pending: set[int] | None = None
    ) -> Failure | None:
        """Wait until these ranks run, or else have left `pending`, or return why one never will."""
        wanted, failures_seen = set(ranks) & mesh.members.keys(), -1
        while True:
            if failures_seen != self._failure_count:
                failures_seen = self._failure_count
                if failure := next(filter(None, (mesh.members[r].failure for r in wanted)), None):
                    return failure
            if (mesh.starting if pending is None else pending).isdisjoint(wanted):
                return None
            if mesh.ended:
                return ending_of(mesh)
            await self._ready_waiters.setdefault(mesh.id, asyncio.Event()).wait()

    async def _ready_again(self, mesh: ProcMeshRecord, ranks: Sequence[int]) -> Failure | None:
        """Wait until replaced procs and their actors run, and every sender can reach them."""
        failure = await self.ready(mesh, ranks)
        for actors in list(mesh.actor_meshes.values()):
            starting = actors.starting.intersection(ranks)
            renewed = [rank for rank in starting if actors.members[rank].generation]
            failure = failure or await self.ready(actors, () if actors.stop else renewed)
        await self.views.wait_confirmed(mesh)
        return failure

    def publish(self, mesh: ProcMeshRecord, ranks: Sequence[int] = ()) -> None:
        """Send a mesh's view to the procs that watch it, and tell its hosts if it has ended."""
        self.views.publish(mesh, ranks)
        if mesh.ended:
            self.forget(mesh)

    def announce(
        self,
        mesh: AnyMesh,
        kind: "EventKind.ValueType",
        ranks: Sequence[int] = (),
        failure: Failure | None = None,
        detail: str = "",
    ) -> None:
        event = Event(kind=kind, time=time.time(), ranks=ranks, failure=failure, detail=detail)
        event.mesh, event.mesh_name, event.proc_mesh = mesh.id, mesh.name, mesh.procs.id
        self.events.append(event)
        self._notify("event", mesh, event)
        self._failure_count += kind == EVENT_KIND_FAILED

    def changed(self, mesh: AnyMesh) -> None:
        if change := self._ready_waiters.pop(mesh.id, None):
            change.set()

    def _on_event_from_proc(self, proc: ProcRecord, event: ProcEvent) -> None:
        # In the first round of a stop, messages may still be on their way.
        if self._busy_at_exit and event.finished.is_quiet and event.finished.round > 1:
            self._busy_at_exit.discard(proc)
        if event.HasField("seen"):
            self.views.on_seen(proc, event.seen)
        elif not event.HasField("watch"):
            self.ownership.on_event(proc, event)
            if kind := event.WhichOneof("kind"):
                self._notify(kind, proc, getattr(event, kind))
        elif isinstance(mesh := self.ownership.meshes.get(event.watch), ProcMeshRecord):
            self.views.watch(proc, mesh)
        else:
            view = View(mesh=event.watch, ended=self.ownership.ending(event.watch))
            self.tell([proc], ProcCommand(view=view))

    def _drop(self, host: Host, proc: ProcRecord) -> None:
        del host.procs[proc.id]
        self.staging.forget(proc.id)
        self.views.on_exited(proc)
        self._notify("gone", proc, None)

    def _notify(self, kind: str, subject: ProcRecord | Host | AnyMesh, content: object) -> None:
        for observe in self.observers[kind]:
            observe(subject, content)
