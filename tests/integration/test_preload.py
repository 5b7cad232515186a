"""`spawn_procs(preload=...)`: modules that a template imports once, and those that it refuses."""

import os
import sys
import textwrap

import pytest

from mesh_client import BootstrapCommand, this_host
from mesh_client.job import ProcessJob
from mesh_client.workspace import Workspace
from support import WAIT, Runner, ask, eventually, failure_of, is_alive, values


@pytest.fixture
def write(tmp_path, monkeypatch):
    """`write(name, source)` makes a module that this test's procs can import."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.chdir(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))


def loaded(module, name):
    return getattr(sys.modules[module], name)


def test_procs_and_replacements_share_one_import(new_procs, write, tmp_path, monkeypatch):
    source = """
        import logging, os, sys, threading
        with open("imports", "a") as file:
            print(os.getpid(), file=file)
        FLAVOUR = os.environ["FLAVOUR"]
        os.environ["FROM_IMPORT"] = "kept"
        sys.path.append("/from/import")
        log = logging.FileHandler("log")
        (helper := threading.Thread(target=int)).start()
        helper.join()
    """
    write("shared", source)
    monkeypatch.setenv("FLAVOUR", "mint")
    procs = new_procs({"gpus": 2}, preload=["shared", "json.decoder.JSONDecoder"])
    runners = procs.spawn("runners", Runner)
    procs.initialized.get(WAIT)
    procs.respawn(all=True).get(WAIT)
    assert values(runners.run.call(loaded, "shared", "FLAVOUR")) == ["mint"] * 2
    seen = runners.run.call(lambda: (os.getppid(), os.environ["FROM_IMPORT"], sys.path[-1]))
    assert values(seen) == [(int((tmp_path / "imports").read_text()), "kept", "/from/import")] * 2

    monkeypatch.setenv("FLAVOUR", "lime")
    assert (
        ask(new_procs(preload=["shared"]).spawn("r", Runner), loaded, "shared", "FLAVOUR") == "lime"
    )
    assert not ask(new_procs().spawn("plain", Runner), lambda: "shared" in sys.modules)


def test_a_new_proc_never_gets_code_that_has_changed_since(new_procs, write):
    write("outer", "from inner import VERSION")
    write("inner", "VERSION = 1")
    procs = new_procs({"gpus": 2}, preload=["outer"])
    runners = procs.spawn("runners", Runner)
    old_template, _ = values(runners.run.call(os.getppid))
    write("inner", "VERSION = 22")
    procs.slice(gpus=1).respawn(all=True).get(WAIT)
    assert values(runners.run.call(loaded, "outer", "VERSION")) == [1, 22]
    procs.respawn(all=True).get(WAIT)
    assert values(runners.run.call(loaded, "outer", "VERSION")) == [22, 22]
    eventually(lambda: not is_alive(old_template))


def test_synced_code_is_preloaded_and_reloaded_on_another_host(job, tmp_path):
    (source := tmp_path / "src").mkdir()
    farm = ProcessJob({"farm": 1}, env={"WORKSPACE_DIR": str(tmp_path / "mirror")})
    hosts = farm.state().farm

    def sync(version):
        (source / "crops.py").write_text(f"VERSION = {version}")
        hosts.sync_workspace(Workspace(dirs=[source]), auto_reload=True).get(WAIT)

    try:
        sync(1)
        procs = hosts.spawn_procs({"gpus": 2}, preload=["crops"])
        runners = procs.spawn("runners", Runner)
        assert values(runners.run.call(loaded, "crops", "VERSION")) == [1, 1]
        sync(2)
        procs.slice(gpus=1).respawn(all=True).get(WAIT)
        assert values(runners.run.call(loaded, "crops", "VERSION")) == [2, 2]
    finally:
        farm.kill()


def test_a_change_during_the_import_reaches_later_spawns(new_procs, write, tmp_path):
    source = """
        import os, time
        VERSION = {}
        open("importing", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.01)
    """
    write("slow", source.format(1))
    first = new_procs(preload=["slow"]).spawn("first", Runner)
    eventually((tmp_path / "importing").exists)
    write("slow", source.format(22))
    second = new_procs(preload=["slow"]).spawn("second", Runner)
    (tmp_path / "go").touch()
    assert [ask(each, loaded, "slow", "VERSION") for each in (first, second)] == [1, 22]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "import threading as t; t.Thread(target=t.Event().wait, name='poller').start()",
            "its import starts a thread (poller)",
        ),
        (
            "import subprocess as s; open('pid', 'w').write(str(s.Popen(['sleep', '999']).pid))",
            "its import starts a process",
        ),
        ("import socket; pair = socket.socketpair()", "its import keeps a socket open"),
        ("data = open(__file__)", "culprit.py open"),
        ("import random; random.seed(0)", "its import seeds the random numbers"),
        ("import os; RANK = os.getenv('RANK', 0)", "its import reads RANK"),
        (
            "import sys, types\n"
            "sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)",
            "its import initializes CUDA",
        ),
        ("import not_installed", "raised ModuleNotFoundError(\"No module named 'not_installed'"),
        (None, ": No module named 'culprit'"),
    ],
)
def test_an_unfit_module_is_refused_by_name(new_procs, faults, write, tmp_path, source, reason):
    if source:
        write("culprit", source)
    report = failure_of(new_procs(preload=["colorsys", "culprit", "wave"]).initialized).report()
    assert "can't preload 'culprit'" in report
    assert reason in report
    eventually(lambda: faults)
    if (tmp_path / "pid").exists():
        eventually(lambda: not is_alive(int((tmp_path / "pid").read_text())))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"preload": "json"}, TypeError, "must be a list"),
        ({"preload": [os]}, TypeError, "names of modules"),
        ({"preload": ["scikit-learn"]}, ValueError, "'scikit-learn'"),
        (
            {"preload": ["json"], "bootstrap_command": BootstrapCommand("env", ["python"])},
            ValueError,
            "its own args",
        ),
    ],
)
def test_bad_arguments_are_refused(job, arguments, error, message):
    with pytest.raises(error, match=message):
        this_host().spawn_procs(**arguments)
