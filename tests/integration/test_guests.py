"""Guests: other scripts that join a job with `connect`, on its machine or through a host agent."""

import gc
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import mesh_client
from mesh_client import Actor, attach_to_workers, endpoint, this_host
from mesh_client.calls.scope import here
from mesh_client.job.host_agent_process import HostAgentProcess, end_all
from mesh_server.transport.grpc.certificates import new_credentials
from support import WAIT, Runner, ask, eventually, is_alive, values

_JOIN = """
import json
from mesh_client import Channel, SupervisionError, connect
join = lambda: connect(**json.loads(sys.argv[1]))
"""


class Counter(Actor):
    def __init__(self):
        self.count = 0

    @endpoint
    def add(self, amount=1):
        self.count += amount
        return self.count


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A host agent, and the directory of its credentials."""
    directory = tmp_path_factory.mktemp("credentials")
    new_credentials().save(directory)
    agent = HostAgentProcess(str(directory), {})
    agent.wait_until_listening()
    yield agent.address, str(directory)
    end_all([agent])


@pytest.fixture(scope="module")
def runners(_warmed_up, agent, job):
    """Actors on the agent's host, named "far", and on the script's, named "near"."""
    hosts = attach_to_workers(workers=[agent[0]], ca=agent[1])
    far = hosts.spawn_procs({"gpus": 2}).spawn("far", Runner)
    return far.get(WAIT), this_host().spawn_procs().spawn("near", Runner).get(WAIT)


@pytest.fixture(params=["by id", "by address"])
def guest(request, run, runners, agent, faults):
    """Starts a script in which `join()` connects to this file's job."""
    how, env = {"address": agent[0], "credentials": agent[1]}, {}
    if request.param == "by id":
        how, env = {"job": here().ctx.job}, {"MESH_RUNTIME_DIR": os.getenv("MESH_RUNTIME_DIR")}
    yield lambda source: run(f"exec({_JOIN!r})\nif True:" + source, json.dumps(how), env=env)
    assert faults == []


def test_a_guest_uses_the_jobs_meshes_and_spawns_its_own(guest, runners, new_procs):
    counter = new_procs().spawn("counter", Counter)
    script = guest("""
        from mesh_client.rdma import RDMABuffer

        class Talker(Actor):
            @endpoint
            def talk(self):
                print("said in a guest's proc")
                return os.getpid()

        def lend():
            sys.lent = bytearray(b"w" * (1 << 20))
            return RDMABuffer(memoryview(sys.lent))

        job = join()
        assert join().id == job.id
        far, near = job.actors("far"), job.actors("near")
        assert far.sizes == {"hosts": 1, "gpus": 2} == job.procs("far").sizes
        assert far.run.call(lambda: current_rank().rank).get().values() == [0, 1]
        for one in near, far.slice(hosts=0, gpus=1):
            large = os.urandom(5 << 20)
            assert one.run.call_one(bytes, large).get() == large
            port, receiver = Channel.open()
            one.run.call_one(lambda port: port.send("news"), port).get()
            assert receiver.recv().get() == "news"
            copy = bytearray(1 << 20)
            one.run.call_one(lend).get().read_into(memoryview(copy)).get()
            assert set(copy) == set(b"w")
        try:
            job.actors("fra", timeout=0)
        except LookupError as error:
            assert "'fra'" in str(error) and "'far'" in str(error), error
        else:
            sys.exit("found a mesh that is not there")
        assert job.hosts() == job.procs("far").host_mesh
        talker = job.hosts().spawn_procs().spawn("talker", Talker)
        say("pid", talker.talk.call_one().get())
        for _ in range(100):
            job.actors("counter").add.broadcast()
    """)
    lines = script.succeed()
    assert "[talker 0] said in a guest's proc" in lines
    [pid] = [int(line.split()[1]) for line in lines if line.startswith("pid ")]
    assert not is_alive(pid)
    assert counter.add.call_one(0).get(WAIT) == 100


def test_a_guests_death_ends_what_it_spawned_and_nothing_else(guest, runners):
    script = guest("""
        job = join()
        own = this_host().spawn_procs().spawn("own", Runner)
        lodger = job.procs("near").spawn("lodger", Runner)
        lodger.initialized.get()
        hang("pid", own.run.call_one(os.getpid).get())
    """)
    script.expect("\n")
    script.process.kill()
    eventually(lambda: not is_alive(int(script.stdout.split()[1])))
    own = mesh_client.connect(here().ctx.job)

    def is_gone():
        try:
            own.actors("lodger", timeout=0)
        except LookupError:
            return True

    eventually(is_gone)
    assert values(runners[0].run.call(int, "1")) == [1, 1]
    assert ask(runners[1], int, "2") == 2


def test_a_guests_own_classes_leave_a_procs_main_to_the_jobs_script(run):
    source = """
        class Weights:
            origin = {origin!r}

        def saved():
            import pickle
            return pickle.loads(pickle.dumps(Weights())).origin
    """
    owner = run(
        source.format(origin="job")
        + """
        from support import Runner as Imported
        runner = this_host().spawn_procs().spawn("runner", Imported).get()
        say("ready")
        input()
        say(runner.run.call_one(saved).get())
        """,
        env={"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))},
    )
    owner.expect("ready")
    visitor = run(
        source.format(origin="guest")
        + """
        say(mesh_client.connect().actors("runner").run.call_one(lambda: Weights.origin).get())
        say(start_runners().run.call_one(saved).get())
        """
    )
    assert visitor.succeed() == ["guest", "guest"]
    owner.enter()
    assert owner.succeed() == ["ready", "job"]


def test_a_guests_globals_last_while_it_is_in_the_job_or_its_objects_are_in_use(guest, runners):
    source = """
        import gc, weakref

        class Weights:
            pass

        class Probe:
            @property
            def calls(self):
                return len(CALLS)

        WEIGHTS, CALLS = Weights(), []

        def visit(name, probe):
            class Local(Probe):
                pass

            CALLS.append(Local)
            setattr(sys, name, weakref.ref(WEIGHTS))
            sys.probe = probe
            return len(CALLS)

        def local():
            class Local(Probe):
                def more(self):
                    return self.calls + 1
            return Local()

        class Lodger(Actor):
            def __init__(self):
                self.weights = WEIGHTS

        job = join()
        job.procs("near").spawn("lodger", Lodger).get()
        near = job.actors("near")
        assert near.run.call_one(visit, NAME, None).get() == 1
        near.run.call_one(gc.collect).get()
        assert near.run.call_one(visit, NAME, local() if NAME == "kept" else None).get() == 2
    """
    near = runners[1]

    def is_freed(name):
        return ask(near, lambda: getattr(sys, name)() is None)

    killed = guest(source.replace("NAME", "'dropped'") + "    die()")
    assert killed.wait() == -signal.SIGKILL, killed.stderr
    eventually(lambda: is_freed("dropped"))

    guest(source.replace("NAME", '"kept"')).succeed()
    eventually(lambda: ask(near, lambda: "__mesh_owners__" in vars(type(sys.probe))))
    ask(near, gc.collect)
    assert ask(near, lambda: sys.probe.more()) == 3 and not is_freed("kept")
    assert ask(near, lambda: sys.probe).more() == 1  # Another process gets the guest's own values.
    ask(near, lambda: delattr(sys, "probe"))
    eventually(lambda: ask(near, gc.collect) is not None and is_freed("kept"))


def test_a_guest_cannot_patch_the_jobs_actors(run, runners):
    script = run(
        """
        from mesh_client.testing import patch_actor

        def refused(attempt):
            try:
                attempt()
            except RuntimeError as error:
                say(str(error).partition(":")[0])

        patch = patch_actor(Runner, Runner)
        with patch:
            mesh_client.connect(sys.argv[1])
            refused(start_runners)
        refused(patch.__enter__)
        say(start_runners().run.call_one(int, "3").get())
        """,
        here().ctx.job,
        env={"MESH_RUNTIME_DIR": os.getenv("MESH_RUNTIME_DIR")},
    )
    assert script.succeed() == ["a guest cannot use patch_actor"] * 2 + ["3"]


def test_what_a_guest_loses_fails_the_guest_and_the_jobs_end_does_not_wait_for_it(run, monkeypatch):
    monkeypatch.setenv("MESH_TRANSPORT", "grpc")  # Where a proc's exit waits for its peers to read.
    owner = run("""
        import asyncio
        class Idler(Actor):
            @mesh_client.concurrent_endpoint
            async def wait(self):
                await asyncio.Event().wait()
        this_host().spawn_procs().spawn("idler", Idler).get()
        say("ready")
        input()
    """)
    owner.expect("ready")
    crashing = run("""
        mesh_client.connect()
        start_runners().run.broadcast(die)
        hang()
    """)
    losing = run("""
        import time
        mesh_client.connect().actors("idler").wait.call_one()
        port, receiver = mesh_client.Channel.open()
        losing = this_host().spawn_procs().spawn("losing", Runner)
        losing.run.broadcast(lambda port: (port.send(None), time.sleep(1000)), port)
        receiver.recv().get()
        os.environ["MESH_STOP_TIMEOUT"] = "0.1"
    """)
    frozen = run("""
        job = mesh_client.connect()
        idle = job.actors("idler").wait.call_one()
        own = this_host().spawn_procs().spawn("own", Runner)
        port, receiver = mesh_client.Channel.open()
        endless = own.run.call_one(hang, "in a call")
        for wait in endless.get, idle.get, lambda: receiver.recv().get(), lambda: job.actors("x"):
            try:
                wait()
            except (mesh_client.SupervisionError, ConnectionError, RuntimeError) as error:
                say(type(error).__name__, error)
    """)
    assert crashing.wait() == 1 and "was killed by SIGKILL" in crashing.stderr
    assert losing.wait() == 1 and "MESH_STOP_TIMEOUT" in losing.stderr
    frozen.expect("in a call")
    frozen.process.send_signal(signal.SIGSTOP)
    owner.enter()
    assert owner.wait() == 0, owner.stderr
    assert "losing" not in owner.stderr and "in a call" not in owner.stdout
    frozen.process.send_signal(signal.SIGCONT)
    kinds = [line.split()[0] for line in frozen.succeed()[1:]]
    assert len(kinds) == 4 and kinds[-1] == "UnreachableError"


def test_a_forked_child_does_not_keep_a_dead_guest_in_the_job(run, runners):
    script = run(
        """
        import ctypes
        mesh_client.connect(sys.argv[1])
        pid = start_runners().run.call_one(os.getpid).get()
        libc = ctypes.PyDLL(None)
        if not (child := libc.fork()):
            libc.pause()
        say(pid, child)
        die()
        """,
        here().ctx.job,
        env={"MESH_RUNTIME_DIR": os.getenv("MESH_RUNTIME_DIR")},
    )
    assert script.wait() == -signal.SIGKILL
    proc, child = map(int, script.stdout.split())
    eventually(lambda: not is_alive(proc))
    psutil.Process(child).kill()


def test_a_handle_in_another_job_names_both_and_only_the_credentials_get_in(
    run, runners, agent, tmp_path
):
    new_credentials().save(tmp_path / "other")
    ours = json.loads((tmp_path / "other" / "credentials.json").read_text())
    real = json.loads(Path(agent[1], "credentials.json").read_text())
    (tmp_path / "wrong").mkdir()
    (tmp_path / "wrong" / "credentials.json").write_text(
        json.dumps(real | {"token": ours["token"]})
    )
    script = run(
        """
        for credentials in None, *sys.argv[3:]:
            try:
                mesh_client.connect(sys.argv[1], credentials=credentials)
            except OSError as error:
                say(type(error).__name__)
        from mesh_client.guest import proc
        version, proc.PYTHON_VERSION = proc.PYTHON_VERSION, "3.99"
        try:
            mesh_client.connect(sys.argv[1], credentials=sys.argv[2])
        except RuntimeError as error:
            say(str(error).partition("this guest ")[2][:4])
        proc.PYTHON_VERSION = version
        own = start_runners()
        with mesh_client.connect(sys.argv[1], credentials=sys.argv[2]) as job:
            near = job.actors("near")
            assert near.run.call_one(int, "3").get() == 3
            error = own.run.call_one(lambda near: near.run.call_one(int).get(), near).exception()
            say(own.run.call_one(os.getenv, "MESH_JOB").get(), error.exception)
        """,
        *agent,
        tmp_path / "other",
        tmp_path / "wrong",
    )
    assert script.wait() == 0, script.stderr
    *refusals, message = script.stdout.splitlines()
    assert refusals == ["UnreachableError", "PermissionError", "PermissionError", "3.99"]
    other, _, message = message.partition(" ")
    assert f"belongs to job {here().ctx.job}, and is used in job {other}" in message
