"""Spare hosts, with real host agents on this machine."""

import contextlib
import importlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import mesh_client
from mesh_api.v1.inspection_pb2 import CONDITION_RUNNING, GetStatusRequest
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client import (
    Actor,
    CondaEnvironment,
    Restart,
    Workspace,
    attach_to_workers,
    endpoint,
    this_host,
)
from mesh_client.calls.future import finished
from mesh_client.calls.scope import here
from mesh_client.job import LocalJob, ProcessJob, SSHJob, job_load
from mesh_client.job.config import read_job
from mesh_client.meshes import launch_options
from mesh_client.meshes.hosts_and_procs import start_procs
from mesh_client.meshes.placement import Layout, SpawnOptions
from mesh_client.spmd import setup_torch_elastic_env
from mesh_server.model.address import Address
from mesh_server.transport.grpc import rpc
from support import MESH, WAIT, Runner, ask, die, eventually, generation, is_alive, values
from support.loopback_agents import Agent, reserved_address


def agent_name():
    return os.environ["AGENT"]


def agent_pid():
    return psutil.Process().parent().ppid()


def mesh(*words):
    command = [*MESH, *words, "--job", this_host().info.job]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def idle_spares():
    """Return the names of the spares that are waiting."""
    with rpc.blocking_channel(here().ctx.proc.job_dir.grpc_socket()) as channel:
        hosts = InspectionStub(channel).GetStatus(GetStatusRequest(), timeout=WAIT).hosts
    return [host.name for host in hosts if host.is_spare and host.state == CONDITION_RUNNING]


def until(monitor, kind):
    """Return the next event of a kind, of the procs themselves."""
    return next(event for event in monitor if event.kind == kind and event.of_procs)


def recovered(monitor, endpoint, *args):
    """Return the replies of restarted ranks. Their routes may arrive after the event."""
    until(monitor, "ready")
    eventually(lambda: endpoint.call(*args).exception(WAIT) is None)
    return values(endpoint.call(*args))


def kill_host(pid):
    """Kill a host's procs, and at once its host agent."""
    agent = psutil.Process(pid)
    for process in [*reversed(agent.children(recursive=True)), agent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    """Once another test file has imported torch, every template here would do so too."""
    monkeypatch.setattr(launch_options, "uses_torch", lambda: False)


@pytest.fixture
def farm(job, tmp_path, monkeypatch):
    """Attaches agents that are named by letters. Each has a workspace and, but for z, GPUs."""
    with contextlib.ExitStack() as stack:

        def start(name, listen="127.0.0.1:0"):
            monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path / name))
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"GPU-{name}0,GPU-{name}1" * (name != "z"))
            farm.agents[name] = stack.enter_context(Agent(name, listen))
            return farm.agents[name]

        def farm(names, spares):
            ips = ["127.0.0.1"] * len(names) + ["127.0.0.2"] * len(spares)
            addresses = [stack.enter_context(reserved_address(ip)) for ip in ips]
            for name, address in zip(names + spares, addresses, strict=True):
                start(name, address)
            workers = [farm.agents[name].address for name in names + spares]
            hosts = attach_to_workers(workers=workers, spares=len(spares), lease=3600)
            eventually(lambda: len(idle_spares()) == len(spares))
            return hosts

        farm.agents, farm.start = {}, start
        yield farm
        mesh_client.shutdown_context().get(WAIT)
    assert not job


def test_every_mesh_of_a_lost_host_moves_with_its_code_and_its_world(farm, tmp_path):
    hosts, heard = farm("ab", "s"), queue.SimpleQueue()
    (source := tmp_path / "project").mkdir()
    (source / "recipe.py").write_text("VALUE = 'synced'")
    (source / "link").symlink_to("recipe.py")
    (source / "deep").mkdir()
    (source / "deep" / "weights").write_bytes(weights := bytes(range(251)) * 20_000)
    (source / "dropped.py").touch()
    hosts.sync_workspace(Workspace([source])).get(WAIT)
    (source / "dropped.py").unlink()
    hosts.sync_workspace(Workspace([source])).get(WAIT)
    (source / "recipe.py").write_text("VALUE = 'edited since'")
    copy = tmp_path / "s" / "project"
    assert sorted(os.listdir(copy)) == ["deep", "link", "recipe.py"]
    assert (copy / "deep" / "weights").read_bytes() == weights
    assert os.readlink(copy / "link") == "recipe.py"

    restarted = hosts.spawn_procs({"gpus": 2}, restart=Restart(max_restarts=1))
    manual = hosts.spawn_procs(on_failure=lambda failure: heard.put(failure) or True)
    runners, others = restarted.spawn("runners", Runner), manual.spawn("others", Runner)
    setup_torch_elastic_env(restarted)
    port = ask(runners.slice(hosts=0, gpus=0), os.getenv, "MASTER_PORT")
    bystander, monitor = others.slice(hosts=1), restarted.monitor().get(WAIT)
    assert values(others.run.call(agent_name)) == ["a", "b"]
    [template] = eventually(psutil.Process(farm.agents["s"].process.pid).children)
    assert f"spare {eventually(idle_spares)[0]}" in mesh("status")

    farm.agents["a"].process.kill()
    moved = until(monitor, "moved")
    assert moved.ranks == (0, 1)
    assert moved.detail.endswith(farm.agents["s"].address)

    def look():
        world = map(os.getenv, ["RANK", "MASTER_ADDR", "MASTER_PORT"])
        return agent_name(), generation(), importlib.import_module("recipe").VALUE, *world

    seen = recovered(monitor, runners.run, look)
    new_port = seen[0][-1]
    assert new_port != port
    places = [("s", 1), ("s", 1), ("b", 0), ("b", 0)]
    master = "127.0.0.2", new_port
    assert seen == [(*each, "synced", str(rank), *master) for rank, each in enumerate(places)]
    leader = runners.slice(hosts=0, gpus=0)
    assert ask(leader, os.getppid) == template.pid
    assert ask(bystander, lambda: ask(leader, agent_name)) == "s"

    assert "has taken its place" in heard.get(timeout=WAIT).report()
    manual.respawn().get(WAIT)
    assert values(others.run.call(agent_name)) == ["s", "b"]
    assert values(hosts.spawn_procs().spawn("later", Runner).run.call(agent_name)) == ["s", "b"]
    assert hosts.healthy() == hosts
    assert f"{farm.agents['s'].address} has taken its place" in mesh("status")
    assert f"ranks 0-1 {moved.detail}" in mesh("events")


def test_with_no_spare_left_the_owner_is_told_and_a_host_that_returns_is_one(farm, tmp_path):
    hosts, heard = farm("ab", "s"), queue.SimpleQueue()
    (source := tmp_path / "project").mkdir()
    (source / "recipe.py").write_text("VALUE = 'synced'")
    hosts.sync_workspace(Workspace([source])).get(WAIT)
    procs = hosts.spawn_procs(restart=Restart(), on_failure=lambda f: heard.put(f) or True)
    runners = procs.spawn("runners", Runner).get(WAIT)
    farm.agents["s"].process.kill()
    eventually(lambda: not idle_spares())
    farm.agents["b"].process.kill()
    assert "no spare is left" in heard.get(timeout=WAIT).report()

    farm.start("t", farm.agents["s"].address)  # With an empty disk.
    eventually(lambda: hosts.healthy() == hosts)
    procs.respawn().get(WAIT)
    seen = runners.run.call(lambda: (agent_name(), importlib.import_module("recipe").VALUE))
    assert values(seen) == [("a", "synced"), ("t", "synced")]


@contextlib.contextmanager
def tunnel(listen, target):
    """Forwards a port, as `ssh -L` does, and closes its connections in the orderly way."""
    ends = []

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends.extend(pair := (server.accept()[0], socket.create_connection(target)))
                for source, sink in pair, pair[::-1]:
                    threads.submit(copy, source, sink)

    with ThreadPoolExecutor(1000) as threads, socket.create_server(listen) as server:
        accepting = threads.submit(accept)
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)
            accepting.result()
            for end in ends:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
    for end in ends:
        end.close()


def test_the_end_of_a_tunnel_with_the_agents_own_port_proves_no_death(farm):
    spare, port = farm.start("s"), Address.parse(farm.start("a", "127.0.0.3:0").address).port
    ends = ("127.0.0.4", port), ("127.0.0.3", port)
    with tunnel(*ends):
        hosts = attach_to_workers(workers=[f"127.0.0.4:{port}"], spares=[spare.address], lease=3600)
        procs = hosts.spawn_procs(restart=Restart())
        runner, monitor = procs.spawn("runner", Runner).get(WAIT), procs.monitor().get(WAIT)
        old = ask(runner, os.getpid)
    eventually(lambda: "refused" in mesh("status"))
    assert "has died" not in mesh("status")
    with tunnel(*ends):
        until(monitor, "moved")
        assert not is_alive(old)
        assert recovered(monitor, runner.run, agent_name) == ["s"]


def test_a_spare_with_another_workspace_is_refused_a_conda_environment(farm, tmp_path):
    hosts = farm("a", "s")
    (tmp_path / "env" / "conda-meta").mkdir(parents=True)
    hosts.sync_workspace(Workspace(env=CondaEnvironment(tmp_path / "env"))).get(WAIT)
    assert f"works only in {tmp_path / 'a'}, and its workspace is {tmp_path / 's'}" in mesh(
        "events"
    )
    assert not (tmp_path / "s" / ".conda" / "envs" / "env" / "conda-meta").exists()


class Fragile(Actor):
    def __init__(self, deadly):
        if agent_name() == deadly:
            os.kill(agent_pid(), signal.SIGKILL)
            signal.pause()

    @endpoint
    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]


def test_spares_that_lack_gpus_or_die_during_the_recovery_give_way_to_the_next(farm):
    procs = farm("a", "zst").spawn_procs(restart=Restart(scope="mesh"), devices=[1])
    fragile, monitor = procs.spawn("fragile", Fragile, "s").get(WAIT), procs.monitor().get(WAIT)
    farm.agents["a"].process.kill()
    for name in "st":
        assert until(monitor, "moved").detail.endswith(farm.agents[name].address)
    assert recovered(monitor, fragile.gpu) == ["GPU-t1"]


def test_ranks_leave_a_draining_host_at_a_respawn_or_when_its_time_is_up(farm):
    hosts = farm("a", "s")
    manual, restarted = hosts.spawn_procs(), hosts.spawn_procs({"gpus": 2}, restart=Restart(1))
    runner, runners = (
        manual.spawn("one", Runner).get(WAIT),
        restarted.spawn("two", Runner).get(WAIT),
    )
    monitor = restarted.monitor().get(WAIT)
    farm.agents["a"].process.terminate()
    until(monitor, "draining")
    manual.respawn().get(WAIT)
    assert ask(runner, agent_name) == "s"
    farm.agents["a"].process.send_signal(signal.SIGINT)  # It cuts the time short.
    until(monitor, "moved")
    assert recovered(monitor, runners.run, lambda: (agent_name(), generation())) == [("s", 1)] * 2


def test_a_host_that_was_released_does_not_become_a_spare_and_the_last_takes_them_along(farm):
    hosts = farm("ab", "s")
    hosts.slice(hosts=0).stop().get(WAIT)
    assert ask(hosts.slice(hosts=1).spawn_procs().spawn("runner", Runner), agent_name) == "b"
    assert len(idle_spares()) == 1
    hosts.slice(hosts=1).shutdown().get(WAIT)
    assert farm.agents["s"].process.wait(WAIT) == 0
    assert farm.agents["a"].process.poll() is None


def test_a_host_whose_ranks_keep_dying_is_set_aside(farm):
    hosts = farm("ab", "s")
    dying, other = hosts.spawn_procs(restart=Restart(9)), hosts.spawn_procs(restart=Restart(1))
    runners, others = dying.spawn("dying", Runner), other.spawn("others", Runner).get(WAIT)
    monitor, victim, places = other.monitor().get(WAIT), runners.slice(hosts=1), []
    options = SpawnOptions(None, "keeper", None, None, auxiliary=True)
    auxiliary = start_procs(hosts.info.job, hosts.info.shape, finished(Layout(hosts.info)), options)
    keepers = auxiliary.spawn("keepers", Runner).get(WAIT)
    for _ in range(7):
        places.append(ask(victim, agent_name))
        assert victim.run.call_one(die).exception(WAIT)
    assert "".join(places) == "bbbssss"
    assert recovered(monitor, others.run, agent_name) == ["a", "s"]
    assert keepers.run.call(agent_name).get(WAIT).values() == ["a", "b"]
    auxiliary.stop().get(WAIT)
    assert eventually(idle_spares) == [f"{socket.gethostname()} at {farm.agents['b'].address}"]
    assert "was set aside" in mesh("status")


_GUEST = """
import mesh_client, sys
from support import Runner, die
hosts = mesh_client.connect(sys.argv[1]).hosts()
runner = hosts.spawn_procs(restart=mesh_client.Restart(9)).spawn("crashing", Runner)
for _ in range(4):
    print(runner.run.call_one(lambda: __import__("os").environ["AGENT"]).get(), end="")
    assert runner.run.call_one(die).exception()
"""


def test_a_guests_crashes_do_not_count_against_a_host(farm):
    hosts = farm("a", "s")
    command = [sys.executable, "-c", _GUEST, hosts.info.job]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    assert subprocess.check_output(command, env=env, text=True, timeout=2 * WAIT) == "aaaa"


def test_a_process_job_gets_new_spares_and_keeps_its_host_meshes(job, tmp_path):
    path, agents = tmp_path / "job.json", set()

    def new_job():
        return ProcessJob({"first": 1, "second": 1}, {"MARK": str(path)}, spares=1, lease=3600)

    def is_marked(process):
        return (process.info["environ"] or {}).get("MARK") == str(path)

    def saved_pids():
        return {each["pid"] for each in json.loads(path.read_text())["record"]["agents"]}

    with contextlib.ExitStack() as stack:
        stack.callback((farm := new_job()).kill)
        state = farm.state(path)
        for hosts in state.first, state.second:
            procs = hosts.spawn_procs(restart=Restart())
            runner, monitor = procs.spawn("runner", Runner).get(WAIT), procs.monitor().get(WAIT)
            eventually(idle_spares)
            agents |= saved_pids()
            kill_host(ask(runner, agent_pid))
            until(monitor, "moved")
            assert recovered(monitor, runner.run, agent_pid)[0] in agents
        assert vars(farm.state(path)) == vars(state)
        assert ask(runner, lambda: vars(farm.state())) == vars(state)
        eventually(idle_spares)
        mesh_client.shutdown_context().get(WAIT)

        lost, *_, spare = json.loads(path.read_text())["record"]["agents"]
        kill_host(lost["pid"])
        eventually(lambda: not is_alive(lost["pid"]))
        stack.callback((again := new_job()).kill)
        procs = again.state(path).first.spawn_procs()
        assert ask(procs.spawn("runner", Runner), agent_pid) == spare["pid"]
        eventually(idle_spares)
        agents |= saved_pids()
        procs.stop().get(WAIT)
        job_load(path).kill()  # As from another terminal.
        assert not path.exists()
    assert len(agents) == 6
    assert not any(map(is_alive, agents))
    eventually(lambda: not any(map(is_marked, psutil.process_iter(["environ"]))))
    mesh_client.shutdown_context().get(WAIT)


def test_two_scripts_that_renew_one_saved_job_keep_each_others_new_agents(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.callback((one := ProcessJob({"farm": 1}, spares=1)).kill)
        one.apply(path := tmp_path / "job.json")
        one._keep_addresses(dialled := dict(enumerate(one._addresses())))
        other, stale, seen = job_load(path), job_load(path), dict(dialled)
        new = [one._renew_host(at, dialled, one._renewals) for at in range(2)]
        assert stale.active
        assert [other._renew_host(at, seen, other._renewals) for at in range(2)] == new


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProcessJob({"a": 1}, spares=True), "0 or more, not True"),
        (lambda: LocalJob(spares="1"), "0 or more, not '1'"),
        (lambda: SSHJob({"a": ["x", "y"]}, spares=2), "would leave 'a' none of its 2 hosts"),
        (lambda: SSHJob({"a": ["x"]}, spares="y"), "must be a list of strings"),
        (lambda: attach_to_workers(workers=["localhost:1"], spares=1), "from 0 to 0, not 1"),
        (lambda: attach_to_workers(workers=["localhost:1"], spares="x:1"), "a list of addresses"),
    ],
)
def test_a_wrong_number_of_spares_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    "table",
    [
        'kind = "local"',
        'kind = "process"\nhosts = 2',
        'kind = "ssh"\nhosts = ["a", "b"]',
        'kind = "slurm"\nhosts = 2',
        'kind = "kubernetes"\nhosts = 2\nimage = "i"',
    ],
)
def test_every_kind_of_job_takes_spares_in_mesh_toml(table, tmp_path):
    (file := tmp_path / "mesh.toml").write_text(f"[hosts.x]\n{table}\nspares = 1")
    read_job("x", file).dump(saved := tmp_path / "job.json")
    assert json.loads(saved.read_text())["spec"].get("spares") or "local" in table
    file.write_text(f"[hosts.x]\n{table}\nspares = -1")
    with pytest.raises(ValueError, match=r"hosts\.x\.spares: spares must be a number"):
        read_job("x", file)
