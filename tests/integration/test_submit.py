"""`mesh submit` and `mesh wait`, on this machine and on host agents that run here."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support import eventually
from support.submitting import AWKWARD, Terminal

_PAIR = '[hosts.pair]\nkind = "process"\nhosts = 2\n'


@pytest.fixture
def terminal(run, tmp_path):
    """`run` checks that no process and no socket is left."""
    env = {"MESH_RUNTIME_DIR": str(run._sockets), "XDG_STATE_HOME": str(tmp_path / "state")}
    return Terminal(tmp_path / "project", os.environ | env)


def test_a_job_outlives_its_terminal_takes_a_guest_and_keeps_its_result(terminal):
    job = terminal.submit("train.py", "", *AWKWARD)
    assert terminal.mesh("status", "--job", job).startswith(f"job {job} is running")
    assert json.loads(terminal.join(job, "MESH_JOB")) == [["synced", job]]
    for _ in range(2):
        assert "exited with code 7" in terminal.mesh("wait", "--job", job, status=7)
    output = terminal.mesh("logs", "--job", job, "-f")
    assert output.startswith(f"arguments {json.dumps(AWKWARD)}\n") and "the last line\n" in output
    status = terminal.mesh("status", "--job", job)
    assert status.startswith(f"job {job} exited with code 7\n") and "actor trainers[0]" in status
    assert "failed (7)" in terminal.mesh("jobs", "--all")
    assert not (terminal.project / "pwned").exists()
    late = terminal.run(
        sys.executable, "-c", f"import mesh_client as m; m.connect({job!r})", status=1
    )
    assert "is not running: it exited with code 7" in late


def test_a_script_without_a_mesh_gives_its_status_however_it_ends(terminal, run):
    idle = "import os, signal; print(os.getpid()); signal.pause()"
    terminal.write({"broken.py": "import absent_module", "idle.py": idle, "mesh.toml": _PAIR})
    broken = terminal.submit("broken.py")
    stopped, killed = (terminal.submit("-m", "idle") for _ in range(2))
    lost = terminal.submit("--hosts", "pair", "idle.py")
    terminal.mesh("wait", "--job", broken, status=1)
    assert "No module named 'absent_module'" in terminal.mesh("logs", "--job", broken)

    assert stopped in (listing := terminal.mesh("jobs")) and broken not in listing
    assert terminal.mesh("stop", "--job", stopped) == f"stopped job {stopped}\n"
    state = json.loads(terminal.mesh("status", "--job", stopped, "--json"))
    assert (state["state"], state["exit_status"]) == ("ended", 128 + signal.SIGTERM)

    os.kill(int(terminal.expect(killed, "\n")), signal.SIGKILL)
    assert "SIGKILL" in terminal.mesh("wait", "--job", killed, status=128 + signal.SIGKILL)

    psutil.Process(int(terminal.expect(lost, "\n"))).parent().kill()
    eventually(lambda: not run.leftovers())  # The script and the other host end by themselves.
    assert "was lost" in terminal.mesh("wait", "--job", lost, status=1)


def test_debug_waits_for_the_scripts_mesh_and_stop_cleans_it_up(terminal):
    source = """
        import signal, mesh_client
        class Paused(mesh_client.Actor):
            def __cleanup__(self, error):
                print("cleaned up")
        mesh_client.this_host()
        mesh_client.shutdown_context()
        procs = mesh_client.this_host().spawn_procs()
        procs.spawn("paused", Paused).get()
        answer = 42
        print("pausing")
        breakpoint()
        signal.pause()
    """
    terminal.write({"paused.py": source})
    job = terminal.submit("paused.py")
    terminal.expect(job, "pausing")
    eventually(lambda: "controller" in terminal.mesh("debug", "--job", job, typed="list\n"))
    typed = "attach controller 0\np answer + 1\ncontinue\n"
    assert "43" in terminal.mesh("debug", "--job", job, typed=typed)
    terminal.mesh("stop", "--job", job)
    assert "cleaned up" in terminal.mesh("logs", "--job", job)


def test_hosts_get_the_workspace_and_are_given_back_when_the_script_ends(terminal, run, tmp_path):
    (tmp_path / "mesh.toml").write_text(_PAIR + "spares = 1")
    terminal.env["WORKSPACE_DIR"] = str(tmp_path / "far")
    submit = """if True:
        import os, sys
        os.dup2(os.open(".", os.O_RDONLY), 200)  # No host has this descriptor, and so the path.
        os.chdir("..")
        words = "submit", "--hosts", "pair", "/dev/fd/200/train.py", "pair"
        os.execv(sys.executable, [sys.executable, "-m", "mesh_client.cli", *words])
    """
    job = terminal.run(sys.executable, "-c", submit).strip()
    for name in "train.py", "helper.py":
        (terminal.project / name).unlink()
    eventually(lambda: "trainers" in (text := terminal.mesh("status", "--job", job)) and text)
    assert json.loads(terminal.join(job, "PWD")) == [["synced", f"{tmp_path}/far/200"]] * 2
    eventually(lambda: not run.leftovers())
    terminal.mesh("wait", "--job", job, status=7)
    assert "the last line\n" in terminal.mesh("logs", "--job", job)


def test_bad_input_is_named_and_leaves_no_record(terminal, tmp_path):
    terminal.write({"mesh.toml": _PAIR})
    assert "no script 'absent.py'" in terminal.mesh("submit", "absent.py", status=1)
    assert "'pair'?" in terminal.mesh("submit", "--hosts", "par", "train.py", status=1)
    records = tmp_path / "state" / "actormesh" / "submitted"
    assert list(records.iterdir()) == []
    assert "no job ../x was submitted" in terminal.mesh("wait", "--job", "../x", status=1)
    (records / "0123abcd").mkdir()
    (records / "0123abcd" / "submission.json").write_text('{"version": 2}')
    assert "its format is 2" in terminal.mesh("wait", "--job", "0123abcd", status=1)


def test_the_first_format_of_a_record_is_still_read(terminal, tmp_path):
    stored = Path(__file__).parents[1] / "unit" / "stored" / "submitted"
    shutil.copytree(stored, tmp_path / "state" / "actormesh" / "submitted")
    assert "exited with code 3" in terminal.mesh("wait", "--job", "4f1c09a7", status=3)
