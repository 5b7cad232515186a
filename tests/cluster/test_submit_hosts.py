"""`mesh submit --hosts` on a real Slurm of two nodes, a real sshd and a real Kubernetes API."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.test_ssh import ENV, agents_in, home  # noqa: F401 (a fixture)
from support import WAIT, eventually, kube_cluster
from support.slurm_cluster import NODES, cluster  # noqa: F401 (a fixture)
from support.submitting import AWKWARD, Terminal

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


def test_a_queued_job_says_so_and_can_be_stopped(cluster, terminal):  # noqa: F811
    job = terminal.submit("--hosts", "never", "train.py", "never")
    assert "is queued: Slurm job" in terminal.mesh("status", "--job", job)
    assert terminal.mesh("logs", "--job", job) == ""
    terminal.mesh("stop", "--job", job)
    assert cluster.queue() == []
    assert "before it had started" in terminal.mesh("wait", "--job", job, status=1)


def test_over_ssh_the_agents_exit_and_the_result_is_fetched_later(home, tmp_path):  # noqa: F811
    terminal = Terminal(tmp_path / "it's $(x)", os.environ | {"XDG_STATE_HOME": str(tmp_path)})
    table = {"hosts": ["north", "south"], "ssh_args": ["-F", str(home / "config")]}
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
    lines += [f"env.{key} = {json.dumps(value)}" for key, value in ENV.items()]
    terminal.write({"mesh.toml": "\n".join(["[hosts.farm]", "kind = 'ssh'", *lines])})
    job = terminal.submit("--hosts", "farm", "train.py", "farm", *AWKWARD)
    assert len(eventually(lambda: agents_in(terminal.project))) == 2
    assert json.loads(terminal.join(job, "HOME")) == [["synced", str(home)]] * 2
    eventually(lambda: not agents_in(terminal.project))
    [kept] = home.glob(".local/state/actormesh/submitted/*")
    assert sorted(each.name for each in kept.iterdir()) == ["output.log", "result.json"]
    terminal.mesh("wait", "--job", job, status=7)
    output = terminal.mesh("logs", "--job", job)
    assert output == f"arguments {json.dumps(AWKWARD)}\nthe last line\n"
    assert not kept.exists()


def test_on_kubernetes_the_pods_exit_and_are_deleted_once_they_are_read(tmp_path):
    kube_cluster.require_programs()
    env = {"XDG_STATE_HOME": str(tmp_path), "no_proxy": "*"}
    terminal = Terminal(tmp_path / "project", os.environ | env)
    with contextlib.ExitStack() as stack:
        api = stack.enter_context(contextlib.closing(kube_cluster.Cluster(tmp_path)))
        api.start()
        kubelet = stack.enter_context(contextlib.closing(api.new_namespace()))
        table = {"kind": "kubernetes", "hosts": 2, "image": "trainer:1", "python": sys.executable}
        table |= {"kubeconfig": str(api.kubeconfig), "namespace": kubelet.namespace}
        table |= {"port": kube_cluster.free_port()}
        lines = [f"{key} = {json.dumps(value)}" for key, value in table.items()]
        terminal.write({"mesh.toml": "\n".join(["[hosts.pods]", *lines])})
        with ThreadPoolExecutor(1) as pool:
            submitting = pool.submit(terminal.submit, "--hosts", "pods", "train.py", "pods")
            kubelet.run(*(pods := kubelet.wait_for_pods(2)))
            job = submitting.result()
        names = [pod["metadata"]["name"] for pod in pods]
        assert json.loads(terminal.join(job, "HOSTNAME")) == [["synced", name] for name in names]
        assert [kubelet.processes[name].wait(WAIT) for name in names] == [7, 0]
        ending = {"terminated": {"exitCode": 7, "reason": "Error"}}
        kubelet.report_container(pods[0], "Failed", state=ending)
        assert "exited with code 7" in terminal.mesh("wait", "--job", job, status=7)
        assert "cannot be read" not in terminal.mesh("logs", "--job", job)
        assert kubelet.everything() == []
