"""A clock, hosts and procs for the ownership state machine, which act only when a test says so."""

import collections
from dataclasses import dataclass, field

from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.agent_pb2 import Finished, ProcEvent
from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Casualty, Owner
from mesh_server.coordinator.state.ownership import Ownership
from mesh_server.coordinator.state.records import ActorRecord, Phase
from mesh_server.model.shape import Shape

EXIT = "exit"


class FakeTimer:
    def __init__(self, clock, when, callback):
        self.clock, self.when, self.callback = clock, when, callback

    def cancel(self):
        self.clock.timers.pop(self, None)


class FakeClock:
    def __init__(self):
        self.now = 0.0
        self.timers = {}

    def time(self):
        return self.now

    def call_later(self, delay, callback):
        timer = FakeTimer(self, self.now + delay, callback)
        self.timers[timer] = timer.when
        return timer

    def run_next(self):
        timer = min(self.timers, key=self.timers.get)
        self.now = self.timers.pop(timer)
        timer.callback()

    def advance(self, seconds):
        until = self.now + seconds
        while self.timers and min(self.timers.values()) <= until:
            self.run_next()
        self.now = until


@dataclass
class Process:
    """One generation of a proc, as its host knows it."""

    launched: bool = False
    killed: bool = False
    frozen: bool = False
    newest_actor_mesh: int = 0
    actors: dict = field(default_factory=dict)
    pending: collections.deque = field(default_factory=collections.deque)


class World:
    """The `Effects` of one job. It checks each effect at the moment that it is asked for."""

    def __init__(self, procs_join=True):
        self.procs_join = procs_join  # If so, no death is that of a proc that never got to run.
        self.clock = FakeClock()
        self.processes = {}
        self.generations = {}  # For each mesh that there has been, every member that it has had.
        self.owned = collections.defaultdict(list)
        self.policies = {}
        self.cleaned = set()
        self.alerts = []
        self.reports = []  # The (owner, failure) pairs that await a verdict.
        self.heard = set()  # (owner, name of the failed mesh, summary of the casualty)
        self.replacements = collections.Counter()
        self.successors = {}  # The spare that has taken each host's place.
        self.moves = []
        self.ownership = Ownership(self.clock, self)
        self.controller = self.ownership.add_builtin("controller")
        self.root = self.controller.members[0]

    def host_name(self, host):
        return f"host{host}"

    def successor_of(self, host):
        return self.successors.get(host, host)

    def expect(self, mesh, procs):
        for proc in procs:
            self.processes[proc] = Process()
            proc.rank_has_run |= self.procs_join
            for member in [proc, *proc.actors.values()]:
                self.generations[member.mesh][member] = None

    def launch(self, mesh, procs):
        for proc in procs:
            process = self.processes[proc]
            assert not process.launched, "a proc was launched twice"
            for old in self.generations[mesh]:
                if old.id.rank == proc.id.rank and old is not proc:
                    assert old not in self.processes, "two generations of a rank overlap"
                    assert not self.unended_under(old), "launched before the old one's meshes ended"
            process.launched = True
            process.pending.append(ProcEvent(started=0))

    def tell(self, procs, command):
        kind = command.WhichOneof("kind")
        for proc in procs:
            if (process := self.processes.get(proc)) and (
                handle := getattr(self, f"_{kind}", None)
            ):
                assert process.launched, f"{kind} was sent to a proc that was not launched"
                handle(proc, process, getattr(command, kind))

    def kill(self, proc):
        if process := self.processes.get(proc):
            process.killed = True

    def announce(self, mesh, kind, ranks=(), failure=None, detail=""):
        if kind == events.EVENT_KIND_CREATED:
            self.generations[mesh] = dict.fromkeys(mesh.members.values())
            self.owned[mesh.owner].append(mesh)
        elif kind == events.EVENT_KIND_RESTARTING:
            self.replacements[mesh] += 1
        elif kind == events.EVENT_KIND_MOVED:
            self.moves.append((mesh, ranks, detail))

    def publish(self, mesh, ranks=()):
        """No proc here watches a mesh."""

    def send_pickle(self, mesh, procs):
        """No mesh here has a pickle."""

    def changed(self, mesh):
        """No client here waits for a mesh."""

    def _alert(self, proc, process, alert):
        self.alerts.append(alert.text)

    def _construct(self, proc, process, command):
        assert command.mesh > process.newest_actor_mesh, "constructed out of order"
        process.newest_actor_mesh = command.mesh
        process.actors[command.mesh] = proc.actors[command.mesh]
        process.pending.append(ProcEvent(started=command.mesh))

    def _constructed_through(self, proc, process, mesh):
        process.newest_actor_mesh = max(process.newest_actor_mesh, mesh)

    def _finish(self, proc, process, command):
        finished = Finished(stop=command.stop, round=command.round, is_quiet=True)
        process.pending.append(ProcEvent(finished=finished))

    def _drain(self, proc, process, notice):
        process.pending += [ProcEvent(progress=notice.mesh), ProcEvent(drained=notice.mesh)]

    def _clean_up(self, proc, process, mesh):
        self._begin_cleanup(process.actors[mesh])
        process.pending += [ProcEvent(progress=mesh), ProcEvent(ended=mesh)]

    def _exit(self, proc, process, _):
        self._begin_cleanup(proc)
        process.pending.append(EXIT)

    def _begin_cleanup(self, member):
        assert member not in self.cleaned, "cleaned up twice"
        assert not self.unended_under(member), "cleaned up before what it owns"
        self.cleaned.add(member)

    def _supervise(self, proc, process, command):
        owner, failure = process.actors[command.owner] if command.owner else proc, command.failure
        notices = {(owner, failure.mesh_name, casualty.summary) for casualty in failure.casualties}
        assert self.heard.isdisjoint(notices), "an owner heard of one death twice"
        self.heard |= notices
        self.reports.append((owner, failure))

    def unended_under(self, member):
        """Return what has not ended below a member, at any depth and in any generation."""
        residents = [] if isinstance(member, ActorRecord) else list(member.actors.values())
        meshes = self.owned[member]
        below = residents + [each for mesh in meshes for each in self.generations[mesh]]
        return (
            [mesh for mesh in meshes if not mesh.ended]
            + [each for each in below if each.phase is not Phase.ENDED]
            + [thing for each in below for thing in self.unended_under(each)]
        )

    def allocate(self, owner, size=1, hosts=(0,), restart=None):
        shape, name = Shape.from_sizes({"gpus": size}), f"procs{len(self.generations)}"
        mesh = self.ownership.add_procs(as_owner(owner), name, shape, restart=restart)
        self.policies[mesh] = restart
        if hosts:
            self.ownership.place(mesh, Placement(hosts=hosts))
        return mesh

    def spawn(self, owner, procs, shape=None, shared=False):
        name, shape = f"actors{len(self.generations)}", shape or procs.shape
        return self.ownership.add_actors(as_owner(owner), name, procs, shape, shared=shared)

    def end_process(self, proc, summary="exited"):
        del self.processes[proc]
        self.ownership.deaths.on_proc_exited(proc, Casualty(summary=summary))

    def ready_to_answer(self):
        """Return the procs that have something to say. A frozen one can still be killed."""
        pairs = self.processes.items()
        return [proc for proc, it in pairs if it.killed or (it.pending and not it.frozen)]

    def answer(self, proc):
        process = self.processes[proc]
        if process.killed or (answer := process.pending.popleft()) is EXIT:
            self.end_process(proc)
        else:
            self.ownership.on_event(proc, answer)

    def answer_all(self):
        while procs := self.ready_to_answer():
            for proc in procs:
                self.answer(proc)

    def settle(self, until=lambda: False):
        """Deliver answers and let time pass, until nothing more would happen."""
        self.answer_all()
        while self.clock.timers and not until():
            self.clock.run_next()
            self.answer_all()


def as_owner(member):
    actor_mesh = member.mesh.id if isinstance(member, ActorRecord) else 0
    return Owner(proc=member.proc.id.to_proto(), actor_mesh=actor_mesh)
