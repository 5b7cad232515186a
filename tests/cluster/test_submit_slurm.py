"""`mesh submit --hosts` on a real Slurm of two nodes."""

import json
import os

import pytest

from support import eventually
from support.slurm_cluster import NODES, cluster  # noqa: F401 (a fixture)
from support.submitting import AWKWARD, Terminal

KILL_WAIT = 30  # A cancelled job must have the time to store its script's status.

_HOSTS = """
    [hosts.nodes]
    kind = "slurm"
    hosts = 2

    [hosts.never]
    kind = "slurm"
    hosts = 1
    partition = "closed"
"""


@pytest.fixture
def terminal(cluster, tmp_path):  # noqa: F811
    env = os.environ | cluster._env | {"XDG_STATE_HOME": str(tmp_path / "state")}
    terminal = Terminal(tmp_path / "it's %j", env, cluster._namespace.enter)
    terminal.write({"mesh.toml": _HOSTS})
    return terminal


def test_a_job_loses_its_terminal_is_joined_by_a_guest_and_frees_its_nodes(cluster, terminal):  # noqa: F811
    job = terminal.submit("--hosts", "nodes", "train.py", "nodes", *AWKWARD)
    terminal.env["MESH_RUNTIME_DIR"] = str(cluster.home)  # As on a login node, it sees no socket.
    assert terminal.mesh("status", "--job", job).startswith(f"job {job} is ")
    assert json.loads(terminal.join(job, "SLURMD_NODENAME")) == [["synced", n] for n in NODES]
    eventually(lambda: not cluster.queue())
    terminal.mesh("wait", "--job", job, status=7)
    output = terminal.mesh("logs", "--job", job)
    assert f"arguments {json.dumps(AWKWARD)}\n" in output and "the last line\n" in output
    assert not list(terminal.project.rglob("pwned"))
    assert [each.name for each in (terminal.project / ".mesh").iterdir()] == [".gitignore"]


def test_a_queued_job_says_so_and_can_be_stopped(cluster, terminal, tmp_path):  # noqa: F811
    job = terminal.submit("--hosts", "never", "train.py", "never")
    assert "is queued: Slurm job" in terminal.mesh("status", "--job", job)
    assert terminal.mesh("logs", "--job", job) == ""
    record = tmp_path / "state" / "actormesh" / "submitted" / job / "submission.json"
    original = record.read_text()
    record.write_text(original.replace("Slurm cluster mesh", "Slurm cluster other"))
    assert "runs on the Slurm cluster other" in terminal.mesh("wait", "--job", job, status=1)
    record.write_text(original)
    terminal.mesh("stop", "--job", job)
    assert cluster.queue() == []
    assert "before it had started" in terminal.mesh("wait", "--job", job, status=1)


def test_a_job_that_slurm_cancels_gives_its_scripts_status_and_the_cause(cluster, terminal):  # noqa: F811
    source = """
        import signal, sys
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
        print("ready")
        signal.pause()
    """
    terminal.write({"saving.py": source})
    job = terminal.submit("--hosts", "nodes", "saving.py")
    terminal.expect(job, "ready")
    cluster.ask("scancel", *cluster.queue())
    eventually(lambda: not cluster.ask("squeue", "-h"))
    ending = terminal.mesh("wait", "--job", job, status=9)
    assert "exited with code 9; Slurm job" in ending and "CANCELLED" in ending
