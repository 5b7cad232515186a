"""`mesh doctor` on real jobs with faults planted. They all run at once, and then are killed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING
from mesh_client.cli.main import main
from mesh_client.doctor import diagnose
from mesh_server.history.reader import History, list_jobs
from support import eventually
from support.loopback_agents import Agent
from support.scripts import Shell, adopting_orphans

PATIENCE = 120
"""Seconds that only a finding which never comes reaches."""

TRAINERS = """
import ctypes, time, torch, torch.distributed as dist
from mesh_client.spmd import setup_torch_elastic_env

def load_batch(seconds):
    time.sleep(seconds)  # slow here

def read_shard():
    time.sleep(600)  # stuck here

def decode():
    ctypes.PyDLL(None).sleep(600)  # holds the GIL here

class Trainer(Actor):
    @endpoint
    def join(self):
        dist.init_process_group("gloo")
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))

    @endpoint
    def train(self, odd, function, *args):
        if current_rank().rank == odd:
            function(*args)
        self.model(torch.ones(2)).sum().backward()

    @endpoint
    def reduce(self, odd, function, *args):
        if current_rank().rank == odd:
            function(*args)
        dist.all_reduce(torch.ones(1))

def start_trainers(name, count):
    procs = this_host().spawn_procs({"gpus": count}, on_failure=lambda failure: True)
    setup_torch_elastic_env(procs)
    trainers = procs.spawn(name, Trainer)
    trainers.join.broadcast()
    return trainers
"""

SCRIPTS = {
    "collectives": TRAINERS
    + """
start_trainers("backward", 2).train.broadcast(1, read_shard)
start_trainers("native", 2).reduce.broadcast(0, decode)
slow = start_trainers("slow", 3)
while True:
    slow.train.call(2, load_batch, 0.4).get()
""",
    "cascade": TRAINERS
    + """
start_trainers("doomed", 3).reduce.broadcast(2, die)
hang()
""",
    "growth": """
        import resource, time, psutil
        from mesh_client import Restart

        def start(name, **options):
            return this_host().spawn_procs(name=name, **options).spawn(name, Runner)

        def set_limit():
            limit = psutil.Process().memory_info().vms + (4 << 30)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

        def leak():
            vars(sys).setdefault("leaked", []).append(b"x" * (2 << 20))

        def inspect():
            breakpoint()
            return None

        start("inspected").run.broadcast(inspect)
        frozen = start("suspended").run.call_one(os.getpid).get()
        os.kill(frozen, signal.SIGSTOP)
        flaky = start("flaky", restart=Restart(max_restarts=5))
        for code in (3, 4, 5):
            flaky.run.call_one(os._exit, code).exception()
        leaky, swamped = start("leaky"), start("swamped")
        leaky.run.call_one(set_limit).get()
        while not os.path.exists("enough"):
            leaky.run.call_one(leak).get()
            swamped.run.broadcast(time.sleep, 1)
            time.sleep(0.1)
        die()
    """,
    "hosts": """
        import hashlib
        from mesh_client import attach_to_workers

        def compute():
            os.nice(19)  # Other tests need the core.
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

        def compute_in_threads():
            threads = [threading.Thread(target=compute, daemon=True) for _ in range(12)]
            [thread.start() for thread in threads]
            threading.Event().wait()

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        far = attach_to_workers(workers=[sys.argv[1]], ca="trust_all_connections", lease=600)
        far.spawn_procs().spawn("far", Runner).get()
        start_runners().run.broadcast(compute_in_threads)
        hang("ready")
    """,
}


class Patient:
    """A running script, and its history."""

    def __init__(self, script):
        self.script = script

    @property
    def history(self):
        def find():
            assert self.script.process.poll() in (None, -signal.SIGKILL), self.script.stderr
            return [job.id for job in list_jobs() if job.script_pid == self.script.process.pid]

        return History.of(eventually(find, PATIENCE)[0])

    def finding(self, kind, mesh_name="", saying=""):
        """Wait until the doctor finds this. A rank that starts slowly makes a real hang first."""
        history, deadline = self.history, time.monotonic() + PATIENCE
        while True:
            found = diagnose(history)
            wanted = [f for f in found if (f.kind, f.mesh_name) == (kind, mesh_name)]
            if any(saying in text_of(each) for each in wanted):
                [finding] = wanted
                return finding
            assert time.monotonic() < deadline, found
            time.sleep(0.5)

    def line_of(self, text):
        lines = (self.script.directory / "main.py").read_text().splitlines()
        return f"main.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"

    def kill(self):
        """Kill all its processes. The coordinator is the first, so it records no deaths."""
        history = self.history
        for process in [*self.script.children(recursive=True), self.script.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not is_running(history))


def is_running(history):
    return history.job().outcome == JOB_OUTCOME_RUNNING


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(prefix="mesh-test-", dir="/tmp") as sockets,
        adopting_orphans(),
    ):
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("MESH_RUNTIME_DIR", sockets)
        shell = Shell(tmp_path_factory.mktemp("scripts"), Path(sockets))
        with contextlib.closing(shell), Agent() as agent:
            started = {name: shell(text, agent.address) for name, text in SCRIPTS.items()}
            try:
                started["hosts"].expect("ready")
                agent.process.send_signal(signal.SIGSTOP)
                yield {name: Patient(script) for name, script in started.items()}
            finally:
                agent.process.send_signal(signal.SIGCONT)


def text_of(finding):
    return "\n".join([finding.summary, *finding.evidence, finding.advice])


def test_memory_that_grows_towards_a_limit_and_a_mailbox_that_grows(patients):
    job = patients["growth"]
    memory, mailbox = job.finding("memory", "leaky"), job.finding("mailbox", "swamped")
    job.finding("paused", "inspected")
    job.finding("frozen", "suspended")
    (job.script.directory / "enough").touch()
    assert memory.ranks == mailbox.ranks == (0,)
    assert "runs out in" in memory.summary and "left" in memory.evidence[0]
    assert "queued messages" in text_of(mailbox)


def test_a_crash_loop_a_breakpoint_and_a_frozen_proc_are_found_after_the_script_is_killed(patients):
    job = patients["growth"]
    paused, frozen = job.finding("paused", "inspected"), job.finding("frozen", "suspended")
    loop = job.finding("crash_loop", "flaky")
    assert "failed 3 times" in loop.summary
    assert "code 3" in text_of(loop) and "code 5" in text_of(loop)
    assert "in inspect()" in text_of(paused) and "suspended for" in text_of(frozen)
    (job.script.directory / "enough").touch()
    eventually(lambda: not is_running(job.history))
    assert "was paused" in job.finding("paused", "inspected").summary
    assert "failure" not in [finding.kind for finding in diagnose(job.history)]


def test_oversubscribed_cores_and_a_silent_host(patients):
    job = patients["hosts"]
    crowded, silent = job.finding("oversubscribed"), job.finding("silent_host")
    job.kill()
    assert "its 1 core" in crowded.summary and "rank 0 of 'runners'" in text_of(crowded)
    assert "127.0.0.1" in silent.summary and "rank 0 of 'far'" in text_of(silent)
    assert job.finding("silent_host").evidence == silent.evidence


def test_the_first_failure_is_named_and_not_its_victims(patients):
    job = patients["cascade"]
    eventually(lambda: job.history.job().failures >= 2, PATIENCE)
    # Both victims may be reported before the death is.
    eventually(lambda: any("SIGKILL" in str(event) for _, event in job.history.events()))
    [finding] = [each for each in diagnose(job.history) if each.kind == "failure"]
    assert finding.ranks == (2,) and "SIGKILL" in finding.summary
    assert "more followed" in text_of(finding) and "gloo" not in text_of(finding)
    eventually(lambda: any("gloo" in actor.failure for actor in job.history.actors()))
    job.kill()


def test_a_straggler_is_named_with_its_function(patients):
    job = patients["collectives"]
    finding = job.finding("straggler", "slow", saying="load_batch()")
    assert finding.summary.startswith("rank 2 of 'slow'") and "load_batch()" in finding.summary
    assert job.line_of("# slow here") in text_of(finding)


def test_the_rank_that_hangs_a_backward_pass_is_named_with_its_line(patients):
    job = patients["collectives"]
    finding = job.finding("hang", "backward", saying=".backward()")
    assert finding.ranks == (1,) and finding.summary.endswith(job.line_of("# stuck here"))
    assert "rank 0 has waited for" in text_of(finding)
    assert job.line_of(".backward()") in text_of(finding)


def test_a_rank_that_holds_the_gil_is_named_and_is_not_disturbed(patients):
    job = patients["collectives"]
    finding = job.finding("hang", "native", saying="dist.all_reduce")
    assert finding.ranks == (0,) and "holds the GIL" in text_of(finding)
    assert job.history.job().failures == 0
    spy = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or "false"
    if subprocess.run([spy, "dump", "--pid", str(os.getpid()), "--nonblocking"]).returncode:
        pytest.skip("py-spy may not read other processes here")
    line = job.line_of("# holds the GIL here")
    eventually(lambda: job.finding("hang", "native").summary.endswith(line), PATIENCE)


def test_the_command_says_the_same_once_the_whole_job_is_killed(patients, capsys):
    job = patients["collectives"]
    expected = {("hang", "backward"), ("hang", "native"), ("straggler", "slow")}
    for kind, mesh_name in expected:
        job.finding(kind, mesh_name)
    command = ["doctor", "--job", job.history.job().id]
    assert main(command) == 1
    assert "has run for" in (live := capsys.readouterr().out) and "mesh stacks" in live
    job.kill()
    assert main([*command, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["outcome"] == "killed"
    found = {(each["kind"], each["mesh_name"]) for each in report["findings"]}
    assert found - {("oversubscribed", "")} == expected  # It may have fewer cores than procs.
    assert main(command) == 1
    text = capsys.readouterr().out
    for finding in report["findings"]:
        assert all(line in text for line in [finding["summary"], *finding["evidence"]])
        assert f"Next: {finding['advice']}" in text
