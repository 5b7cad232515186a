"""The allocators of real procs, their shorthands, and a user's own."""

import asyncio
import os
import sys
import threading

import pytest

from mesh_client import (
    ActorError,
    Allocator,
    AllocConstraints,
    AllocSpec,
    BootstrapCommand,
    LocalAllocator,
    ProcessAllocator,
    ProcMesh,
    Provision,
    RemoteAllocator,
    RemoteAllocInitializer,
    StaticRemoteAllocInitializer,
    SupervisionError,
    attach_to_workers,
    current_rank,
    local_proc_mesh,
    proc_mesh,
    this_host,
)
from mesh_client.meshes.allocators import device_count
from support import WAIT, Runner, eventually, values
from support.loopback_agents import Agent, reserved_address


class Custom(Allocator):
    def __init__(self, function):
        self.function = function

    async def provide(self, spec):
        return self.function()


def run_all(procs, function, *args):
    return values(procs.spawn("runners", Runner).run.call(function, *args))


def start(allocator, setup=None, **sizes):
    return ProcMesh.from_alloc(allocator.allocate(AllocSpec(**sizes)), setup)


def raising(error):
    def fail():
        raise error

    return fail


@pytest.fixture(scope="module")
def agents(job):
    with Agent("east") as east, Agent("west") as west:
        yield [east.address, west.address]
        attach_to_workers(workers=[east.address, west.address]).stop().get(WAIT)


@pytest.fixture(params=["process", "local", "remote"])
def allocator(request, job):
    if request.param == "remote":
        initializer = StaticRemoteAllocInitializer(*request.getfixturevalue("agents"))
        return RemoteAllocator("world", initializer)
    return ProcessAllocator() if request.param == "process" else LocalAllocator()


@pytest.mark.parametrize(
    ("sizes", "hosts"),
    [({}, 1), ({"gpus": 4}, 1), ({"hosts": 3}, 3), ({"zones": 2, "racks": 3, "gpus": 4}, 6)],
)
def test_a_spec_counts_its_hosts(sizes, hosts):
    assert AllocSpec(**sizes).hosts == hosts


def test_a_spec_takes_constraints_by_position_or_name():
    wanted = AllocConstraints(match_labels={"zone": "a"})
    for spec in (
        AllocSpec(wanted, hosts=2, gpus=4),
        AllocSpec(constraints=wanted, hosts=2, gpus=4),
    ):
        assert (spec.constraints, dict(spec.extent)) == (wanted, {"hosts": 2, "gpus": 4})


def test_bad_arguments_are_refused_at_once(job):
    for error, match, attempt in [
        (TypeError, "AllocConstraints", lambda: AllocSpec({"gpus": 2})),
        (ValueError, "gpus", lambda: AllocSpec(gpus=0)),
        (ValueError, "first dimension", lambda: AllocSpec(gpus=2, hosts=2).hosts),
        (TypeError, "takes an AllocSpec", lambda: ProcessAllocator().allocate({"gpus": 2})),
        (TypeError, "list of arguments", lambda: ProcessAllocator("sh", "-c true")),
        (TypeError, "must be strings", lambda: proc_mesh(env={"A": 1})),
        (TypeError, "setup must be a function", lambda: proc_mesh(setup=3)),
        (TypeError, "no argument or the context", lambda: proc_mesh(setup=lambda a, b: None)),
    ]:
        with pytest.raises(error, match=match):
            attempt()


def test_every_allocator_gives_the_mesh_that_was_asked_for(allocator):
    alloc = allocator.allocate(AllocSpec(hosts=2, gpus=2))
    assert alloc.initialized.get(WAIT) is True
    assert alloc.stream_logs is isinstance(allocator, RemoteAllocator)
    with ProcMesh.from_alloc(alloc) as procs:
        assert procs.sizes == {"hosts": 2, "gpus": 2}
        assert run_all(procs, lambda: current_rank().rank) == [0, 1, 2, 3]
        pids = set(run_all(procs, os.getpid))
    if isinstance(allocator, LocalAllocator):
        assert pids == {os.getpid()}
    else:
        assert len(pids - {os.getpid()}) == 4


def test_reshape_keeps_the_number_of_procs(allocator):
    alloc = allocator.allocate(AllocSpec(hosts=2, gpus=2))
    with pytest.raises(ValueError, match="sizes differ"):
        alloc.reshape({"ranks": 3})
    with ProcMesh.from_alloc(alloc.reshape({"ranks": 4})) as procs:
        assert run_all(procs, lambda: dict(current_rank())) == [{"ranks": n} for n in range(4)]


def test_setup_takes_nothing_or_the_context_and_may_be_async(allocator, tmp_path):
    def plain():
        (tmp_path / f"plain{current_rank().rank}").touch()

    async def informed(context):
        await asyncio.sleep(0)
        (tmp_path / f"informed{context.actor_instance.rank.rank}").touch()

    for setup in (plain, informed):
        with start(allocator, setup, gpus=2) as procs:
            procs.get(WAIT)
    assert sorted(os.listdir(tmp_path)) == ["informed0", "informed1", "plain0", "plain1"]


def test_an_error_in_setup_is_raised(allocator, faults):
    with start(allocator, raising(KeyError("no licence")), gpus=1) as procs:
        with pytest.raises(ActorError, match="no licence"):
            procs.get(WAIT)
        eventually(lambda: faults)


def test_get_and_await_give_the_handle_back(job):
    async def awaited():
        alloc = await ProcessAllocator().allocate(AllocSpec(gpus=1))
        for starting in (ProcMesh.from_alloc(alloc), proc_mesh(gpus=1), local_proc_mesh(gpus=1)):
            async with await starting as procs:
                runner = await procs.spawn("runner", Runner)
                assert await runner.run.call_one(len, "ab") == 2

    asyncio.run(awaited())
    alloc = LocalAllocator().allocate(AllocSpec(gpus=1))
    assert alloc.get(WAIT) is alloc
    with ProcMesh.from_alloc(alloc).get(WAIT) as procs:
        assert procs.spawn("runner", Runner).get(WAIT).run.call_one(len, "ab").get(WAIT) == 2


def test_a_process_allocator_runs_its_command(job):
    args = ["WRAPPED=yes", sys.executable, "-m", "mesh_client.worker"]
    with start(ProcessAllocator("env", args, {"GIVEN": "a b"}), gpus=1) as procs:
        seen = run_all(procs, lambda: (os.getenv("WRAPPED"), os.getenv("GIVEN")))
        assert seen == [("yes", "a b")]


def test_a_command_that_does_not_exist_is_named(faults, tmp_path):
    with start(ProcessAllocator(str(tmp_path / "absent")), gpus=1) as procs:
        with pytest.raises(SupervisionError, match="absent"):
            procs.get(WAIT)
        eventually(lambda: faults)


def test_proc_mesh_takes_hosts_env_and_setup(job):
    def setup():
        os.environ["SEEN"] = os.environ["GIVEN"] + "!"

    with proc_mesh(hosts=2, gpus=1, env={"GIVEN": "x"}, setup=setup) as procs:
        assert procs.sizes == {"hosts": 2, "gpus": 1}
        assert run_all(procs, os.getenv, "SEEN") == ["x!", "x!"]


@pytest.mark.parametrize(("visible", "count"), [("", 1), ("3", 1), ("0,2,5", 3), ("0,1,", 2)])
def test_gpus_default_to_the_visible_devices_or_one(job, monkeypatch, visible, count):
    this_host()
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_count() == count
    with local_proc_mesh() as procs:
        assert procs.sizes == {"hosts": 1, "gpus": count}


def test_local_procs_see_this_processes_mocks_and_leave_no_thread(job, monkeypatch):
    this_host()
    before = set(threading.enumerate())
    monkeypatch.setattr(sys, "mocked", "here", raising=False)
    with local_proc_mesh(hosts=2, gpus=2) as procs:
        assert run_all(procs, lambda: sys.mocked) == ["here"] * 4
        assert set(threading.enumerate()) - before
    eventually(lambda: set(threading.enumerate()) <= before)


def test_local_procs_are_respawned_and_reached_from_other_hosts(agents):
    remote = RemoteAllocator("world", StaticRemoteAllocInitializer(*agents))
    with local_proc_mesh(gpus=2) as near, start(remote, gpus=1) as far:
        runners = near.spawn("runners", Runner)
        for _ in range(2):
            assert run_all(far, lambda: values(runners.run.call(os.getpid))) == [[os.getpid()] * 2]
            near.respawn(all=True).get(WAIT)


def test_an_initializer_gets_the_labels_and_its_first_hosts_are_used(agents):
    class Reversing(RemoteAllocInitializer):
        async def initialize_alloc(self, match_labels):
            asked.append(match_labels)
            return agents[::-1]

    asked = []
    for hosts, names in ((1, ["west"] * 2), (2, ["west"] * 2 + ["east"] * 2)):
        spec = AllocSpec(AllocConstraints({"zone": "a"}), hosts=hosts, gpus=2)
        with ProcMesh.from_alloc(RemoteAllocator("world", Reversing()).allocate(spec)) as procs:
            assert run_all(procs, os.getenv, "AGENT") == names
            assert procs.host_mesh.sizes == {"hosts": hosts}
    assert asked == [{"zone": "a"}] * 2


def test_a_remote_allocator_says_which_hosts_it_lacks(job):
    with reserved_address() as address:
        allocator = RemoteAllocator("world", StaticRemoteAllocInitializer(address), timeout=0.3)
        with pytest.raises(ValueError, match=r"needs 2 hosts.*'world' gave 1"):
            allocator.allocate(AllocSpec(hosts=2, gpus=1)).get(WAIT)
        with pytest.raises(ConnectionError, match=address):
            allocator.allocate(AllocSpec(hosts=1, gpus=1)).get(WAIT)


def test_calls_wait_for_a_users_slow_allocator(job):
    def provide():
        granted.wait(WAIT)
        return Provision(this_host(), BootstrapCommand(env={"OWN": "yes"}))

    granted = threading.Event()
    alloc = Custom(provide).allocate(AllocSpec(gpus=2))
    with ProcMesh.from_alloc(alloc) as procs:
        answer = procs.spawn("runners", Runner).run.call(os.getenv, "OWN")
        assert not alloc.initialized.done()
        granted.set()
        assert values(answer) == ["yes", "yes"]


def test_a_mesh_can_be_stopped_before_its_allocator_answers(faults):
    granted = threading.Event()
    allocator = Custom(lambda: granted.wait(WAIT) and Provision(this_host()))
    alloc = allocator.allocate(AllocSpec(gpus=1))
    procs = ProcMesh.from_alloc(alloc)
    answer = procs.spawn("runner", Runner).run.call_one(os.getpid)
    procs.stop(timeout=0.2).get(WAIT)
    granted.set()
    alloc.get(WAIT)
    with pytest.raises(SupervisionError):
        answer.get(WAIT)
    assert faults == []


@pytest.mark.parametrize(
    ("provide", "error", "match"),
    [
        (raising(LookupError("out of quota")), LookupError, "out of quota"),
        (raising(asyncio.CancelledError()), RuntimeError, "Custom was ended by CancelledError"),
        (lambda: ["node:1"], TypeError, "must return a Provision"),
        (lambda: Provision(["node:1"]), TypeError, "must be a HostMesh"),
    ],
)
def test_an_allocators_error_reaches_the_handle_the_calls_and_the_owner(
    faults, provide, error, match
):
    asked = threading.Event()
    alloc = Custom(lambda: asked.wait(WAIT) and provide()).allocate(AllocSpec(gpus=2))
    with ProcMesh.from_alloc(alloc) as procs:
        answer = procs.spawn("runners", Runner).run.call(os.getpid)
        asked.set()
        with pytest.raises(error, match=match):
            alloc.initialized.get(WAIT)
        with pytest.raises(SupervisionError, match=match):
            answer.get(WAIT)
        assert match in eventually(lambda: faults)[0].report()


def test_procs_must_divide_among_the_hosts(agents):
    allocator = Custom(lambda: Provision(attach_to_workers(workers=agents)))
    with pytest.raises(ValueError, match="divided among 2 hosts"):
        allocator.allocate(AllocSpec(gpus=3)).get(WAIT)


def test_an_actor_can_allocate(new_procs):
    def allocate():
        with proc_mesh(gpus=1) as apart, local_proc_mesh(gpus=1) as inside:
            return [run_all(each, os.getpid) == [os.getpid()] for each in (apart, inside)]

    assert run_all(new_procs(), allocate) == [[False, True]]
