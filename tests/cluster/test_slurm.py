"""`SlurmJob` against a real Slurm, from scripts that run as a user's would."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from mesh_client.job import SlurmJob
from mesh_client.job.slurm_commands import SlurmError, Submission
from mesh_client.job.slurm_sizing import NodeType, default_options
from support import WAIT, eventually, is_alive
from support.slurm_cluster import NODES, cluster  # noqa: F401 (a fixture)

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
HOSTILE = 'it\'s "$(touch pwned)"; `touch pwned` %j | a,b #'

_PREAMBLE = """\
import os, signal, sys
from mesh_client import Actor, context, endpoint
from mesh_client.job import SlurmJob

signal.signal(signal.SIGINT, signal.default_int_handler)

class Probe(Actor):
    @endpoint
    def where(self, ballast):
        job, step = os.environ["SLURM_JOB_ID"], os.environ["SLURM_STEP_ID"]
        address = context().actor_instance.host_address
        return f"{job}.{step} {os.environ['SLURMD_NODENAME']} {address}"

def survey(hosts):
    probes = hosts.spawn_procs().spawn("probes", Probe)
    for place in probes.where.call(bytes(1 << 23)).get().values():  # It takes the bulk port.
        print(place, flush=True)
"""


@pytest.fixture
def slurm(cluster):  # noqa: F811
    """The cluster, whose queue is emptied after the test."""
    yield cluster
    if jobs := cluster.queue():
        cluster.ask("scancel", *jobs)


@pytest.fixture
def script(slurm, tmp_path):
    """Starts a script on the login node, in the same directory each time."""

    def script(source, *args, under=(), env=()):
        program = [sys.executable, "-c", _PREAMBLE + textwrap.dedent(source), *args]
        return slurm.start("env", "-C", tmp_path, *under, *program, env=env)

    return script


def output(script):
    assert script.wait() == 0, script.stderr
    return script.stdout.splitlines()


def error(script):
    assert script.wait() == 1, script.stderr
    return script.stderr.partition("SlurmError: ")[2]


def stand_in(program, commands):
    """Make a shell script, and return the variable that puts it ahead of the real program."""
    program.write_text(f"#!/bin/sh\n{commands}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def crash(agent):
    agent.kill()
    eventually(lambda: not is_alive(agent.pid))


def places(step):
    return [f"{step} {node} {address}" for node, address in NODES.items()]


def test_a_job_is_kept_for_the_next_run_and_replaced_once_it_has_ended(slurm, script, tmp_path):
    source = """
        job = SlurmJob(
            {"trainers": 1, "generators": 1},
            partition="main",
            time_limit="00:07:00",
            cpus_per_task=2,
            job_name=sys.argv[1],
            slurm_args=["--comment", sys.argv[1]],
        )
        state = job.state(os.path.join(sys.argv[1], "job.json"))
        survey(state.trainers)
        survey(state.generators)
        if sys.argv[2:]:
            job.kill()
            assert not job.active
    """
    first = output(script(source, HOSTILE))
    [job] = slurm.queue()
    assert first == places(f"{job}.0")
    assert slurm.queue("%P %l %C %k") == [f"main 7:00 4 {HOSTILE}"]
    assert slurm.queue("%j")[0].startswith(HOSTILE)
    assert len(list((tmp_path / HOSTILE).rglob("slurm.log"))) == 1
    assert not list(tmp_path.rglob("pwned"))

    assert output(script(source, HOSTILE, env={"SQUEUE_PARTITION": "closed"})) == first

    slurm.ask("scancel", job)
    assert output(script(source, HOSTILE, "kill")) == places(f"{int(job) + 1}.0")
    assert slurm.queue() == []


def test_ranks_move_to_a_spare_node_and_back_once_the_first_has_a_new_agent(slurm, script):
    moving = script("""
        job = SlurmJob({"hosts": 1}, spares=1, lease=3600)
        procs = job.state(None).hosts.spawn_procs(on_failure=lambda failure: True)
        probe, events = procs.spawn("probe", Probe), procs.monitor().get()
        for _ in range(2):
            print(probe.where.call_one(0).get(), flush=True)
            any(event.kind == "failed" for event in events)
            while procs.respawn().exception():
                pass
        print(probe.where.call_one(0).get(), flush=True)
    """)
    moving.expect("alpha")
    [job] = slurm.queue()
    crash(slurm.agent(job, "alpha"))
    moving.expect("beta")
    crash(slurm.agent(job, "beta"))
    assert output(moving) == [*places(f"{job}.0"), places(f"{job}.1")[0]]


def test_two_jobs_share_the_nodes_and_each_replaces_its_crashed_agents(slurm, script):
    source = "survey(SlurmJob({'hosts': 2}, exclusive=False).state(sys.argv[1]).hosts)"
    one, other = map(output, [script(source, path) for path in ("one.json", "other.json")])
    jobs = slurm.queue()
    assert sorted([one, other]) == sorted(places(f"{job}.0") for job in jobs)

    job = one[0].partition(".")[0]
    crash(slurm.agent(job, "beta"))
    mending = script(source, "one.json")
    assert output(mending) == [one[0], places(f"{job}.1")[1]]
    assert "host 1 of 'hosts' was lost; replacing it" in mending.stderr
    crash(slurm.agent(job, "alpha"))  # With that, the batch job's own step has ended.
    assert output(script(source, "one.json")) == [places(f"{job}.2")[0], places(f"{job}.1")[1]]
    assert slurm.queue() == jobs


def test_inside_an_allocation_it_is_a_step_and_spares_the_allocation(slurm, script):
    [job] = slurm.ask("sbatch", "--parsable", "--nodes=2", "--wrap=sleep infinity")
    eventually(lambda: slurm.queue("%T") == ["RUNNING"])
    source = """
        job = SlurmJob({"hosts": int(sys.argv[1])}, partition="closed")
        survey(job.state().hosts)
        if sys.argv[2:]:
            job.kill()
            assert not job.active
    """
    shell = {"SLURM_JOB_ID": job, "SLURM_NTASKS": "1", "SLURM_CPUS_PER_TASK": "8"}
    assert output(script(source, 2, env=shell)) == places(f"{job}.0")

    in_a_step = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1"]
    crash(slurm.agent(job, "beta"))
    kept, new = output(script(source, 2, "kill", under=in_a_step))
    assert [kept, new] == [places(f"{job}.0")[0], places(f"{job}.2")[1]]
    assert not {f"{job}.0", f"{job}.2"} & {*slurm.ask("squeue", "-h", "--steps", "-o", "%i")}

    unsaved = script("SlurmJob({'hosts': 1}).state(None)", env=shell)
    assert unsaved.wait() == 0
    assert "Traceback" not in unsaved.stderr
    assert slurm.ask("squeue", "-h", "--steps", "-o", "%i") == [f"{job}.batch"]

    assert "srun: error:" in error(script(source, 3, env=shell))
    assert slurm.queue("%i %T") == [f"{job} RUNNING"]


def test_one_script_in_two_allocations_gets_a_step_in_each(slurm, script):
    jobs = [slurm.ask("sbatch", "--parsable", "--wrap=sleep infinity")[0] for _ in range(2)]
    eventually(lambda: slurm.queue("%T") == ["RUNNING"] * 2)
    source = "survey(SlurmJob({'hosts': 1}).state().hosts)"
    for job in (*jobs, jobs[0]):
        [place] = output(script(source, env={"SLURM_JOB_ID": job}))
        assert place.startswith(f"{job}.0 ")


def test_it_waits_in_the_queue_through_an_outage_and_says_why(slurm, script, tmp_path):
    path = stand_in(tmp_path / "squeue", "echo squeue: no slurm controller >&2; exit 1")
    source = "survey(SlurmJob({'hosts': 2}, slurm_args=['--hold']).state().hosts)"
    waiting = script(source, env=path)
    eventually(lambda: "squeue: no slurm controller" in waiting.stderr)
    (tmp_path / "squeue").unlink()
    eventually(lambda: "is PENDING (JobHeld" in waiting.stderr)
    [job] = slurm.queue()
    slurm.ask("scontrol", "release", job)
    assert output(waiting) == places(f"{job}.0")
    assert waiting.stderr.count(f"Slurm job {job} is PENDING (JobHeld") == 1


def test_a_job_gets_whole_nodes_from_a_stale_shell_where_sinfo_is_denied(slurm, script, tmp_path):
    denial = "echo slurm_load_partitions: Access/permission denied >&2; exit 1"
    env = stand_in(tmp_path / "sinfo", denial) | {"SLURM_JOB_ID": "999999", "SLURM_NTASKS": "1"}
    run = script("survey(SlurmJob({'hosts': 2}).state().hosts)", env=env)
    seen = [line.split()[:2] for line in output(run)]
    [job] = slurm.queue()
    assert seen == [[f"{job}.0", node] for node in NODES]
    assert slurm.queue("%C") == ["16"]
    assert "SLURM_JOB_ID=999999 names no running job" in run.stderr
    assert "asking Slurm for --exclusive --mem=0 on each node" in run.stderr
    assert not list(tmp_path.rglob("*-in-*"))
    assert "bulk port" not in run.stderr


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        (["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true"], "preempted"),
        (
            ["scontrol", "update", "NodeName=beta", "State=DOWN", "Reason=test"],
            "Node failure on beta|beta: task 1",
        ),
    ],
)
def test_the_report_of_a_lost_host_says_what_slurm_did(slurm, script, commands, cause):
    source = """
        import queue
        failures = queue.Queue()
        procs = SlurmJob({"hosts": 2}).state().hosts.spawn_procs(
            on_failure=lambda failure: failures.put(failure) or True
        )
        procs.initialized.get()
        print("up", flush=True)
        print(failures.get())
    """
    run = script(source)
    run.expect("up")
    [job] = slurm.queue()
    slurm.ask(*commands)
    try:
        assert re.search(f"Slurm job {job} [^,]*({cause})", output(run)[1])
        if "scontrol" in commands:  # The job goes on with the node that it has left.
            fewer = script("survey(SlurmJob({'hosts': 2}).state().hosts.healthy())")
            assert output(fewer) == places(f"{job}.0")[:1]
            assert "host 1 of 'hosts' was not replaced" in fewer.stderr
    finally:
        if "scontrol" in commands:
            slurm.ask("scontrol", "update", "NodeName=beta", "State=RESUME")


@pytest.mark.parametrize(
    ("local", "federation", "state"),
    [
        (["REVOKED", "RUNNING"], [], "RUNNING"),
        (["PENDING", "REVOKED"], [], "PENDING"),
        (["REVOKED"], ["REVOKED", "RUNNING"], "RUNNING"),
        (["REVOKED", "TIMEOUT"], [], "TIMEOUT"),
        (["REVOKED"], ["REVOKED"], "REVOKED"),
    ],
)
def test_a_federations_revoked_rows_hide_no_job(local, federation, state, tmp_path, monkeypatch):
    def rows(states):
        return "printf '" + "".join(rf"7|{each}|None|ours\n" for each in states) + "'"

    commands = f'case "$*" in *--federation*) {rows(federation)};; *) {rows(local)};; esac'
    monkeypatch.setenv("PATH", stand_in(tmp_path / "squeue", commands)["PATH"])
    assert Submission("7", "ours", cluster="north").status().state == state


_NODE_TYPES = [
    NodeType("cpu", 32, 64_000, "(null)"),
    NodeType("gpu*", 96, 800_000, "gpu:a100:8(S:0,1),nic:2"),
    NodeType("gpu*", 128, 640_000, "gpu:8"),
    NodeType("small", 16, 100_000, "gpu:t4:1,gpu:l4:1"),
]


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("", "--exclusive --mem=0"),
        ("--mem=64G", "--exclusive"),
        ("--exclusive", "--mem=0"),
        ("--exclusive=user", ""),
        ("-c4", ""),
        ("--oversubscribe", ""),
        ("--gpus-per-node=8", "--exclusive --mem=0"),
        ("--gpus-per-node=a100:2", "--cpus-per-task=24 --mem=160000M"),
        ("--gpus=4", "--cpus-per-task=24 --mem=160000M"),
        ("--gres gpu -p small", "--cpus-per-task=8 --mem=50000M"),
        ("--gpus-per-node=2 --cpus-per-gpu 6", "--mem=160000M"),
        ("--gpus-per-node=2 --partition=hidden", "--exclusive --mem=0"),
        ("--gpus-per-node=2 -c 4 --mem-per-cpu=1G", ""),
    ],
)
def test_cores_and_memory_default_to_what_training_needs(given, added):
    options = default_options(given.split(), {}, 2, lambda: _NODE_TYPES, may_take_whole_nodes=True)
    assert options == added.split()


def test_the_defaults_respect_sbatchs_variables_and_a_wish_to_share():
    def defaults(env, may_take):
        return default_options([], env, 1, lambda: _NODE_TYPES, may_take_whole_nodes=may_take)

    assert defaults({"SBATCH_MEM_PER_NODE": "8G"}, True) == ["--exclusive"]
    assert defaults({}, False) == []
    assert defaults({"SBATCH_GRES": "gpu:8"}, False) == ["--cpus-per-task=96", "--mem=0"]


def test_ctrl_c_cancels_a_waiting_job(slurm, script):
    waiting = script("SlurmJob({'hosts': 2}, partition='closed').state()")
    eventually(lambda: "is PENDING (PartitionDown)" in waiting.stderr)
    waiting.press_ctrl_c()
    assert waiting.wait() != 0
    assert waiting.stderr.endswith("KeyboardInterrupt\n")
    assert slurm.queue() == []


def test_a_job_that_is_cancelled_in_the_queue_raises(slurm, script):
    waiting = script("SlurmJob({'hosts': 1}, partition='closed').state()")
    [job] = eventually(slurm.queue)
    slurm.ask("scancel", job)
    assert error(waiting).startswith(f"Slurm job {job} is CANCELLED")


def test_a_rejected_job_raises_with_slurms_words(slurm, script):
    source = "SlurmJob({'hosts': 1}, gpus_per_node=8).state()"
    assert "Invalid generic resource" in error(script(source))
    assert slurm.queue() == []


@pytest.mark.parametrize("folder", [HOSTILE, r"back\slash %j"])
def test_a_failed_job_raises_with_its_log(script, folder):
    source = "SlurmJob({'hosts': 2}, python_exe='/no such python').state(sys.argv[1])"
    message = error(script(source, f"{folder}/job.json"))
    assert re.match(
        r"Slurm job \d+ is (FAILED|COMPLETING)|a host of Slurm job \d+ did not", message
    )
    assert "/no such python: No such file or directory" in message


@pytest.mark.timeout(5 * WAIT)
def test_the_ddp_example_trains_on_both_nodes_twice_in_one_allocation(slurm, tmp_path):
    (tmp_path / "mesh.toml").write_text('[hosts.trainers]\nkind = "slurm"\nhosts = 2\n')
    options = ["--job", "trainers", "--ranks", "1", "--steps", "3"]
    one_thread = {"OMP_NUM_THREADS": "1"}  # Each node takes this machine's cores for its own.
    queues = []
    for _ in range(2):
        run = slurm.start("env", "-C", tmp_path, sys.executable, EXAMPLE, *options, env=one_thread)
        assert run.process.wait(2 * WAIT) == 0, run.stderr
        first, last = re.search(r"from (\d+\.\d+) to (\d+\.\d+)", run.stdout).groups()
        assert float(last) < float(first)
        assert "all 2 ranks agree" in run.stdout
        queues.append(slurm.queue("%i %N"))
    [job] = slurm.queue()
    assert queues == [[f"{job} alpha,beta"]] * 2


def test_a_machine_without_slurm_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SlurmError, match="sbatch is not on the PATH"):
        SlurmJob({"hosts": 1}, use_allocation=False).state(tmp_path / "job.json")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"slurm_args": "--qos=high"}, TypeError, "slurm_args must be a list"),
        ({"time_limit": 1.5}, TypeError, "time_limit must be str or int, not 1.5"),
        ({"job_name": "two\nlines"}, ValueError, "job_name must be one line"),
    ],
)
def test_bad_options_are_refused(options, kind, message):
    with pytest.raises(kind, match=message):
        SlurmJob({"hosts": 1}, **options)


def test_account_qos_and_exclusive_are_short_for_sbatch_options():
    short = SlurmJob({"hosts": 1}, account="lab", qos="high", exclusive=True, slurm_args=["-H"])
    long = SlurmJob({"hosts": 1}, slurm_args=["--account=lab", "--qos=high", "--exclusive", "-H"])
    assert short._identity() == long._identity()
