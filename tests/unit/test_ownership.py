"""Ownership, stopping and restarts, under any order of requests, answers, deaths and deadlines."""

import collections

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mesh_api.v1.agent_pb2 import Breakdown, Contact, ProcEvent
from mesh_api.v1.allocation_pb2 import Placement, RestartPolicy
from mesh_api.v1.common_pb2 import Casualty, Failure, Patience
from mesh_server.coordinator.state.records import ActorRecord, Phase, ProcMeshRecord, Stop
from mesh_server.coordinator.state.teardown import HURRIED, PATIENT
from mesh_server.model import failures
from mesh_server.model.errors import RefusedError
from mesh_server.model.limits import MAX_CAUSES
from mesh_server.model.shape import Shape
from support.fake_world import World

STOP = Stop("the test stopped it", PATIENT)

picks = st.integers(0, 59)
hosts = st.sampled_from([(0,), (1,), (1, 2), (0, 2)])
patiences = st.sampled_from([PATIENT, HURRIED, Patience()])
policies = st.none() | st.builds(
    RestartPolicy,
    max_restarts=st.integers(0, 2),
    within_seconds=st.sampled_from([1, 60]),
    whole_mesh=st.booleans(),
)


def one(things, pick):
    """Return one of the things, counted from the newest, in a list that is empty if they are."""
    things = list(things)
    return [things[-1 - pick % len(things)]] if things else []


def is_alive(member):
    return member.failure is None and member.phase < Phase.RELEASING


def fail(world, member, summary="raised", cause=None):
    actor_mesh = member.mesh.id if isinstance(member, ActorRecord) else 0
    breakdown = Breakdown(actor_mesh=actor_mesh, casualty=Casualty(summary=summary), cause=cause)
    world.ownership.on_event(member.proc, ProcEvent(failed=breakdown))


class Job(RuleBasedStateMachine):
    """`World` checks the order of effects. This checks the state between them, and at the end."""

    def __init__(self):
        super().__init__()
        self.world = World()
        self.ownership = self.world.ownership
        self.deaths = 0
        self.owed = set()
        self.absorbed = set()
        self.restarts = collections.defaultdict(list)

    def meshes(self):
        return [mesh for mesh in self.ownership.meshes.values() if mesh.owner]

    def proc_meshes(self):
        return [mesh for mesh in self.ownership.meshes.values() if isinstance(mesh, ProcMeshRecord)]

    def workers(self):
        return [proc for proc in self.world.processes if proc is not self.world.root]

    def running(self):
        """Return the procs and actors whose code may still run, and so ask for things."""
        pairs = self.world.processes.items()
        return [each for proc, it in pairs if it.launched for each in [proc, *it.actors.values()]]

    def new_death(self):
        self.deaths += 1
        return f"death {self.deaths}"

    def has_budget(self, proc):
        policy, times = self.world.policies.get(proc.mesh), self.restarts[proc.mesh]
        if policy is None or proc.mesh.is_ending:
            return False
        repeated = [proc, *(actor for actor in proc.actors.values() if actor.generation)]
        if not proc.restarts or all(each.phase >= Phase.RUNNING for each in repeated):
            times[:] = [t for t in times if t > self.world.clock.now - policy.within_seconds]
        return len(times) < policy.max_restarts

    def concerned(self, member, death):
        """Return what must be heard of a member's death, unless a restart absorbs it."""
        if not is_alive(member):
            return set()
        residents = [] if isinstance(member, ActorRecord) else member.actors.values()
        meshes = [each.mesh for each in [member, *residents] if is_alive(each)]
        owners = [mesh.owner for mesh in meshes if not mesh.shared]
        return {(owner, member.mesh.name, death) for owner in owners}

    def break_down(self, member, how):
        """Have `how` end a member, and require a restart exactly if the policy allows one."""
        death, mesh, procs = self.new_death(), member.mesh, member.proc.mesh
        notices = self.concerned(member, death)
        mendable = mesh is procs or (mesh.owner is procs.owner and not mesh.is_ending)
        restarts = bool(notices) and mendable and self.has_budget(member.proc)
        before = self.world.replacements[procs]
        how(death)
        assert self.world.replacements[procs] - before == restarts, "the budget was not kept"
        if restarts:
            self.restarts[procs].append(self.world.clock.now)
            self.absorbed.add(death)
        else:
            self.owed |= notices

    @initialize(levels=st.lists(st.tuples(hosts, policies), max_size=3))
    def grow_a_chain_of_owners(self, levels):
        owner = self.world.root
        for where, restart in levels:
            procs = self.world.allocate(owner, 2, where, restart)
            owner = self.world.spawn(owner, procs).members[0]
        self.world.answer_all()

    @rule(owner=picks, size=st.sampled_from([2, 4]), where=st.just(()) | hosts, restart=policies)
    def allocate(self, owner, size, where, restart):
        for member in one(self.running(), owner):
            if is_alive(member):
                self.world.allocate(member, size, where, restart)
            else:
                with pytest.raises(RefusedError, match="cannot make a mesh"):
                    self.world.allocate(member, size, where, restart)

    @precondition(lambda self: any(not mesh.placement for mesh in self.proc_meshes()))
    @rule(pick=picks, where=st.none() | hosts)
    def place(self, pick, where):
        for mesh in one((mesh for mesh in self.proc_meshes() if not mesh.placement), pick):
            if where:
                self.ownership.place(mesh, Placement(hosts=where))
            else:
                procs = list(mesh.members.values())
                notices = [self.concerned(proc, "could not be placed: no room") for proc in procs]
                self.owed.update(*notices)
                self.ownership.fail_to_place(mesh, "no room")

    @rule(owner=st.none() | picks, pick=picks, rank=st.none() | picks, shared=st.booleans())
    def spawn(self, owner, pick, rank, shared):
        for procs in one(self.proc_meshes(), pick):
            owners = [each for each in self.running() if is_alive(each)]
            if owner is None:
                owners = [each for each in owners if each is procs.owner]
            shape = procs.shape if rank is None else Shape.single(rank % len(procs.members))
            home = procs.members[shape.ndslice[0]]
            for member in one(owners, owner or 0):
                if procs.stop or (shared and home.failure):
                    with pytest.raises(RefusedError):
                        self.world.spawn(member, procs, shape, shared)
                else:
                    self.world.spawn(member, procs, shape, shared)

    @rule(pick=picks, patience=patiences)
    def stop(self, pick, patience):
        for mesh in one(self.meshes(), pick):
            self.ownership.teardown.stop_mesh(mesh, Stop(STOP.reason, patience))

    @rule(pick=picks, rank=st.none() | picks, everything=st.booleans())
    def respawn(self, pick, rank, everything):
        for mesh in one((mesh for mesh in self.proc_meshes() if mesh.owner), pick):
            procs = list(mesh.members.values())
            procs = procs if rank is None else one(procs, rank)
            if mesh.stop or not mesh.placement:
                with pytest.raises(RefusedError, match="is stopping, or was never placed"):
                    self.ownership.deaths.respawn(mesh, procs, everything=everything)
                continue
            due = [proc for proc in procs if everything or proc.failure]
            self.ownership.deaths.respawn(mesh, procs, everything=everything)
            assert all(mesh.members[proc.id.rank] is not proc for proc in due)

    @rule(pick=picks)
    def raise_an_error(self, pick):
        for member in one((each for each in self.running() if each is not self.world.root), pick):
            self.break_down(member, lambda death, member=member: fail(self.world, member, death))

    @rule(pick=picks)
    def crash(self, pick):
        for proc in one(self.workers(), pick):
            self.break_down(proc, lambda death, proc=proc: self.world.end_process(proc, death))

    @rule(host=st.sampled_from([1, 2]))
    def lose_a_host(self, host):
        death, before = self.new_death(), self.world.replacements.copy()
        procs = [proc for proc in self.workers() if proc.host == host]
        for proc in procs:
            self.owed |= self.concerned(proc, death)
            del self.world.processes[proc]
        self.ownership.deaths.on_procs_lost(procs, Casualty(summary=death))
        assert self.world.replacements == before, "a proc without a host was restarted"

    @precondition(lambda self: self.world.reports)
    @rule(handled=st.booleans())
    def supervise(self, handled):
        owner, failure = self.world.reports.pop(0)
        if not handled and owner is not self.world.root and owner.proc in self.world.processes:
            self.break_down(owner, lambda death: fail(self.world, owner, death, failure))

    @rule(pick=picks)
    def freeze_or_thaw(self, pick):
        for process in one(self.world.processes.values(), pick):
            process.frozen = not process.frozen

    @rule(order=st.lists(picks, min_size=1, max_size=6))
    def answer_some(self, order):
        for pick in order:
            for proc in one(self.world.ready_to_answer(), pick):
                self.world.answer(proc)

    @rule()
    def answer_all(self):
        self.world.answer_all()

    @rule(seconds=st.sampled_from([0.125, 0.5, 1, 10, 60]))
    def wait(self, seconds):
        self.world.clock.advance(seconds)

    @precondition(lambda self: self.deaths > 2)
    @rule(patience=patiences)
    def end_the_job(self, patience):
        self.ownership.teardown.stop_mesh(self.world.controller, Stop(STOP.reason, patience))

    @invariant()
    def no_mesh_outlives_its_owner(self):
        for mesh in self.meshes():
            assert mesh.owner.phase is not Phase.ENDED
            assert mesh.stop or mesh.owner.phase < Phase.CLEANING

    @invariant()
    def no_member_outlives_its_mesh(self):
        for mesh, generations in self.world.generations.items():
            assert not mesh.ended or all(each.phase is Phase.ENDED for each in generations)

    @invariant()
    def nobody_hears_of_an_absorbed_death(self):
        assert self.absorbed.isdisjoint(death for _, _, death in self.world.heard)

    def teardown(self):
        world = self.world
        world.settle(until=lambda: world.controller.ended)
        assert not [mesh.name for mesh in self.meshes() if mesh.stop], "a stop never ended"
        unheard = [death for owner, _, death in self.owed - world.heard if is_alive(owner)]
        assert not unheard, "an owner never heard of a death"
        for mesh in self.proc_meshes():
            waiting = [proc for proc in mesh.members.values() if proc.phase is Phase.WAITING]
            assert not (mesh.placement and waiting), "a replacement was never launched"
        end_job(world)


def end_job(world):
    world.ownership.teardown.stop_mesh(world.controller, STOP)
    world.settle(until=lambda: world.controller.ended)
    assert not world.ownership.meshes
    assert not world.clock.timers
    assert list(world.processes) == [world.root]


TestJob = Job.TestCase
TestJob.settings = hypothesis.settings(
    max_examples=200,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.generate],  # Shrinking a run can outlast the test's time limit.
)


@pytest.mark.parametrize("kind", ["actors", "procs", "unplaced procs"])
def test_thousands_of_siblings_stop_without_recursion(kind):
    world = World()
    procs = world.allocate(world.root)
    for _ in range(2000):
        if kind == "actors":
            world.spawn(world.root, procs)
        else:
            world.allocate(world.root, hosts=(0,) if kind == "procs" else ())
    end_job(world)


def test_thousands_of_siblings_end_with_their_owners_process():
    world = World()
    procs = world.allocate(world.root)
    owner = world.spawn(world.root, procs).members[0]
    siblings = [world.spawn(owner, procs) for _ in range(2000)]
    world.end_process(owner.proc)
    assert all(mesh.ended for mesh in siblings)
    end_job(world)


def test_a_stop_waits_for_what_a_replaced_actor_owned():
    world = World()
    procs = world.allocate(world.root, restart=RestartPolicy(max_restarts=1, within_seconds=60))
    actors = world.spawn(world.root, procs)
    inner = world.allocate(actors.members[0])
    world.end_process(procs.members[0])
    world.ownership.teardown.stop_mesh(actors, STOP)
    assert not actors.ended
    world.answer_all()
    assert inner.ended and actors.ended


def test_slow_exits_are_named_only_once_they_stand_still():
    world = World()
    procs = world.allocate(world.root, size=8)
    world.answer_all()
    world.ownership.teardown.stop_mesh(procs, STOP)
    for rank in range(6):
        world.clock.advance(6)
        world.answer(procs.members[rank])
    assert world.alerts == []
    world.clock.advance(60)
    assert world.alerts == [
        f"waiting for the exit of ranks 6-7 of {procs.name!r}. Ctrl-C gives up."
    ]


@pytest.mark.parametrize("is_builtin", [False, True])
def test_only_the_user_s_own_endpoint_is_advised_to_be_a_daemon(is_builtin):
    world = World()
    actors = world.spawn(world.root, world.allocate(world.root))
    world.allocate(actors.members[0]).is_auxiliary = is_builtin
    world.answer_all()
    actors.members[0].waiting_for = "save"
    world.ownership.teardown.stop_mesh(actors, STOP)
    world.clock.advance(60)
    [notice] = world.alerts
    assert "waiting for save()" in notice and ("daemon=True" in notice) != is_builtin


def test_the_owner_of_actors_hears_that_their_procs_were_never_placed():
    world = World()
    guest = world.spawn(world.root, world.allocate(world.root)).members[0]
    procs = world.allocate(world.root, hosts=())
    world.spawn(guest, procs)
    world.ownership.fail_to_place(procs, "no room")
    assert [owner for owner, _ in world.reports] == [world.root, guest]


def test_a_dead_proc_cannot_own_shared_actors():
    world = World()
    procs = world.allocate(world.root)
    world.end_process(procs.members[0], "was killed by SIGKILL")
    with pytest.raises(RefusedError, match="SIGKILL"):
        world.spawn(world.root, procs, shared=True)


@pytest.mark.parametrize("draining", [False, True])
def test_a_gathered_failure_leaves_no_timer_when_the_job_ends(draining):
    world = World()
    actors = world.spawn(world.root, world.allocate(world.root))
    if draining:
        world.ownership.teardown.stop_mesh(actors, STOP)
    fail(world, actors.members[0])
    end_job(world)
    assert len(world.reports) == 1


def chain_of_owners(world, depth, *, through_actors):
    """Return the procs of `depth` meshes, each owned from the one before."""
    owner, chain = world.root, []
    for _ in range(depth):
        procs = world.allocate(owner)
        chain.append(procs.members[0])
        owner = world.spawn(owner, procs).members[0] if through_actors else procs.members[0]
    return chain


@pytest.mark.parametrize("through_actors", [False, True])
@pytest.mark.parametrize("how", ["stopped", "killed from the top"])
def test_a_chain_of_a_thousand_owners_ends_without_recursion(how, through_actors, monkeypatch):
    world = World()
    monkeypatch.setattr(world, "unended_under", lambda member: [])  # That check itself recurses.
    chain = chain_of_owners(world, 1000, through_actors=through_actors)
    if how == "stopped":
        world.ownership.teardown.stop_mesh(chain[0].mesh, STOP)
    else:
        for proc in chain:
            world.end_process(proc)
    for proc in [*chain, *chain, *reversed(chain)]:
        while (process := world.processes.get(proc)) and process.pending:
            world.answer(proc)
    assert {proc.phase for proc in chain} == {Phase.ENDED}


def test_a_failure_that_climbs_a_long_chain_can_be_parsed_and_keeps_its_root_cause():
    world = World()
    *above, bottom = chain_of_owners(world, 150, through_actors=False)
    fail(world, bottom, "ran out of disk")
    for proc in reversed(above):
        fail(world, proc, "did not handle it", world.reports[-1][1])
    owner, failure = world.reports[-1]
    lines = failures.report(Failure.FromString(failure.SerializeToString())).splitlines()
    assert owner is world.root and len(lines) == MAX_CAUSES
    assert "ran out of disk" in lines[0] and repr(above[0].mesh.name) in lines[-1]


def join(world, *procs):
    for proc in procs:
        world.ownership.on_event(proc, ProcEvent(hello=Contact(pid=7)))


def test_a_proc_that_never_ran_rolls_its_mesh_back_once_restarts_are_spent():
    world = World(procs_join=False)
    procs = world.allocate(world.root, 3, restart=RestartPolicy(max_restarts=1, within_seconds=60))
    join(world, procs.members[0])
    world.end_process(procs.members[1], "could not start")
    assert not world.reports and not any(each.killed for each in world.processes.values())
    world.end_process(procs.members[1], "could not start")
    [(_, failure)] = world.reports
    assert [each.rank for each in failure.casualties] == [1, 0, 2]
    assert failure.casualties[0].summary == "could not start"
    world.answer_all()
    assert list(world.processes) == [world.root]


def test_a_replacement_that_never_ran_leaves_the_other_ranks_alone():
    world = World(procs_join=False)
    procs = world.allocate(world.root, 2, restart=RestartPolicy(max_restarts=1, within_seconds=60))
    join(world, *procs.members.values())
    world.end_process(procs.members[1])
    world.end_process(procs.members[1], "could not start")
    [(_, failure)] = world.reports
    assert [each.rank for each in failure.casualties] == [1]
    assert not world.processes[procs.members[0]].killed


def test_a_rank_whose_host_was_lost_before_it_ran_no_longer_rolls_its_mesh_back():
    world = World(procs_join=False)
    procs = world.allocate(world.root, 2)
    join(world, procs.members[0])
    del world.processes[procs.members[1]]
    world.ownership.deaths.on_procs_lost([procs.members[1]], Casualty(summary="lost its host"))
    world.ownership.deaths.respawn(procs, [procs.members[1]], everything=False)
    world.answer_all()
    world.end_process(procs.members[1], "could not start")
    assert [[each.rank for each in failure.casualties] for _, failure in world.reports] == [
        [1],
        [1],
    ]
    assert not world.processes[procs.members[0]].killed
