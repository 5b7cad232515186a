"""Workspace sync, to real host agents that each have a workspace of their own."""

import contextlib
import importlib
import json
import os
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mesh_api.v1 import workspace_pb2 as wire
from mesh_client import CondaEnvironment, Workspace, attach_to_workers, this_host
from mesh_client.calls.scope import scope_in
from mesh_client.workspace.changes import BATCH_BYTES
from mesh_client.workspace.sources import Relocation
from mesh_server.host.workspace.usage import is_used
from mesh_server.model.errors import RefusedError
from mesh_server.model.limits import PYTHON_VERSION
from mesh_server.model.workspace import OWN_DIRECTORY
from support import WAIT, Runner, eventually, values
from support.loopback_agents import Agent, reserved_address


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    return [tmp_path_factory.mktemp("host") / "work space" for _ in range(2)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def hosts(job, places, cache):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        agents = []
        for place in places:
            patch.setenv("WORKSPACE_DIR", str(place))
            agents.append(stack.enter_context(Agent()))
        patch.delenv("WORKSPACE_DIR")
        patch.setenv("XDG_CACHE_HOME", str(cache))
        attached = attach_to_workers(workers=[agent.address for agent in agents])
        yield attached
        attached.stop().get(WAIT)


@pytest.fixture(scope="module")
def procs(hosts):
    return hosts.spawn_procs()


@pytest.fixture(scope="module")
def runners(procs):
    return procs.spawn("runners", Runner)


@pytest.fixture
def mirror(places, tmp_path):
    """Where the first host has this test's `tmp_path`."""
    return places[0] / tmp_path.name


@pytest.fixture
def sync(hosts, tmp_path):
    return lambda **options: hosts.sync_workspace(Workspace([tmp_path]), **options).get(WAIT)


@pytest.fixture
def update(hosts, tmp_path):
    """Send the first host changes of the test's own making."""
    ctx = scope_in(hosts.info.job).ctx

    def update(*changes, tree=tmp_path.name):
        request = wire.UpdateRequest(host=hosts.info.ids[0], tree=tree.encode(), changes=changes)
        ctx.start(lambda: ctx.proc.coordinator.workspace.Update(request)).get(WAIT)

    return update


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def content(top):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(top)): describe(path) for path in top.rglob("*")}


def names(paths):
    return [path.partition("/")[2] for path in paths]


def imported(module, name):
    return getattr(importlib.import_module(module), name)


def test_every_kind_of_entry_and_name_reaches_each_host(sync, tmp_path, places, capsys):
    odd = ["a b", "new\nline", "-rf", "é/ü", "back\\slash", os.fsdecode(b"\xff\xfe"), "run.sh"]
    write(tmp_path, dict.fromkeys(odd, "text") | {"empty": ""})
    (tmp_path / "large").write_bytes(os.urandom(2 * BATCH_BYTES))
    (tmp_path / "run.sh").chmod(0o751)
    (tmp_path / "hollow").mkdir(0o750)
    (tmp_path / "link").symlink_to("é")
    (tmp_path / "dangling").symlink_to("/no/such/file")
    assert len(sync().sent) == 11
    assert [content(place / tmp_path.name) for place in places] == [content(tmp_path)] * 2
    assert "workspace sync: 11 sent" in capsys.readouterr().err
    assert (sync().unchanged, sync().bytes_sent) == (11, 0)


def test_only_changes_travel(sync, tmp_path, mirror):
    write(tmp_path, {"same": "1", "edited": "2", "mode": "3", "old/gone": "4", "touched": "5"})
    sync()
    write(tmp_path, {"edited": "two", "touched": "5"})
    (tmp_path / "mode").chmod(0o500)
    shutil.rmtree(tmp_path / "old")
    result = sync()
    assert (names(result.sent), names(result.deleted)) == (["edited", "mode"], ["old", "old/gone"])
    assert (result.bytes_sent, result.unchanged) == (2 * len("two"), 2)
    assert content(mirror) == content(tmp_path)


def test_an_edit_that_keeps_size_and_time_is_seen(sync, tmp_path, mirror):
    file = tmp_path / "file"
    file.write_text("0")
    first = file.stat()
    eventually(lambda: time.time() > first.st_ctime + 2.1)  # So that its stamp is trusted.
    for text in "012":
        if text != "0":
            file.write_text(text)
            os.utime(file, ns=(first.st_atime_ns, first.st_mtime_ns))
        sync()
        assert (mirror / "file").read_text() == text


def test_entries_change_their_kind(sync, tmp_path, mirror):
    write(tmp_path, {"a": "file", "b/inner": "file", "c/inner": "file"})
    (tmp_path / "d").symlink_to("b")
    sync()
    for name in "bc":
        shutil.rmtree(tmp_path / name)
    for name in "ad":
        (tmp_path / name).unlink()
    write(tmp_path, {"a/inner": "1", "b": "2", "d/inner": "3"})
    (tmp_path / "c").symlink_to("a")
    sync()
    assert content(mirror) == content(tmp_path)


def test_gitignore_applies_as_in_git(hosts, tmp_path, places):
    top = tmp_path / "ignoring"
    write(tmp_path, {".git/HEAD": "", ".gitignore": "*.log\n/ignoring/top\nbad\\\n"})
    write(top, {".gitignore": "\ufeffbuild/\r\n", "sub/.gitignore": "!keep.log\n/only\n"})
    others = "a.log top build/x only sub/only sub/top sub/keep.log sub/build __pycache__/x.pyc"
    write(top, dict.fromkeys(others.split(), ""))
    os.mkfifo(top / "pipe")
    result = hosts.sync_workspace(Workspace([top])).get(WAIT)
    assert names(result.skipped) == ["__pycache__", "a.log", "build", "pipe", "sub/only", "top"]
    assert set(content(places[0] / "ignoring")) == {
        *(".gitignore", "only", "sub", "sub/.gitignore", "sub/build", "sub/keep.log", "sub/top")
    }


def test_a_pattern_loses_only_the_trailing_whitespace_that_git_drops(hosts, tmp_path):
    top = tmp_path / "spacing"
    lines = ["spaces  ", "tab\t", "escaped\\  \r", "Icon\r\r", "slash\\\\ "]
    ignored = ["Icon\r", "escaped ", "slash\\", "spaces", "tab\t"]
    kept = ["Icon", "escaped", "slash\\ ", "spaces  ", "tab"]
    write(top, {".gitignore": "\n".join(lines), **dict.fromkeys([*ignored, *kept], "")})
    assert names(hosts.sync_workspace(Workspace([top])).get(WAIT).skipped) == ignored


def test_what_workers_made_is_kept_and_what_they_broke_is_mended(sync, tmp_path, mirror):
    write(tmp_path, {"out/readme": "", "replaced": "", "broken": "good", "lost": "good"})
    sync()
    made = {"out/step1.pt": "weights", "replaced": "theirs", "log": "lines"}
    write(mirror, made | {"broken": "very bad"})
    (mirror / "lost").unlink()
    shutil.rmtree(tmp_path / "out")
    (tmp_path / "replaced").unlink()
    assert names(sync().sent) == ["broken", "lost"]
    files = {name: each[1].decode() for name, each in content(mirror).items() if name != "out"}
    assert files == made | {"broken": "good", "lost": "good"}
    [kept] = mirror.parent.glob(f"{OWN_DIRECTORY}/replaced/*/{mirror.name}/broken")
    assert kept.read_text() == "very bad"
    write(tmp_path, {"out": "now a file"})
    with pytest.raises(RefusedError, match=r"host .*/out'.* is in the way"):
        sync()
    assert (mirror / "out/step1.pt").read_text() == "weights"


def test_nothing_is_written_or_deleted_through_a_symlink(sync, tmp_path, mirror, tmp_path_factory):
    write(tmp_path, {"sub/old": "kept"})
    sync()
    outside = tmp_path_factory.mktemp("outside") / "sub"
    (mirror / "sub").rename(outside)
    (mirror / "sub").symlink_to(outside)
    (tmp_path / "sub/old").rename(tmp_path / "sub/new")
    with pytest.raises(RefusedError, match="is in the way"):
        sync()
    assert os.listdir(outside) == ["old"]


@pytest.mark.parametrize("path", ["../x", "a/../../x", "a//b", "a\0", OWN_DIRECTORY, "{tmp}/x"])
def test_a_host_refuses_a_path_that_is_not_inside(update, path, tmp_path):
    path = path.format(tmp=tmp_path)
    with pytest.raises(ValueError, match="not a path inside the workspace"):
        update(wire.Change(kind=wire.CHANGE_KIND_FILE, path=path.encode()))
    with pytest.raises(ValueError, match="not a path inside the workspace"):
        update(wire.Change(kind=wire.CHANGE_KIND_FILE, path=b"x"), tree=path)


def test_an_interrupted_sync_leaves_the_old_file_whole(sync, update, tmp_path, mirror):
    write(tmp_path, {"file": "old"})
    sync()
    step = {"path": b"file", "upload": "a" * 32, "data": b"half"}
    update(wire.Change(kind=wire.CHANGE_KIND_PART, **step))
    with pytest.raises(RefusedError, match="at byte 8, and 4 have come"):
        update(wire.Change(kind=wire.CHANGE_KIND_FILE, offset=8, **step))
    assert content(mirror) == content(tmp_path)


def test_the_record_outlives_the_job_and_has_a_version(hosts, tmp_path, monkeypatch):
    source, place = tmp_path / "source", tmp_path / "place"
    write(source, {"a": "1", "b": "2"})
    monkeypatch.setenv("WORKSPACE_DIR", str(place))
    with Agent() as agent:
        for sent in (["source/a", "source/b"], []):
            host = attach_to_workers(workers=[agent.address])
            assert host.sync_workspace(Workspace([source])).get(WAIT).sent == sent
            [record] = (place / OWN_DIRECTORY).glob("*.jsonl")
            record.write_text(record.read_text() + '["torn by a cra')
            host.stop().get(WAIT)
        header, _, rest = record.read_text().partition("\n")
        assert json.loads(header)["version"] == 2
        record.write_text('{"version": 3}\n' + rest)
        host = attach_to_workers(workers=[agent.address])
        with pytest.raises(RefusedError, match="its version is 3, and ours 2"):
            host.sync_workspace(Workspace([source])).get(WAIT)
        host.stop().get(WAIT)


def test_live_and_later_procs_import_what_was_synced(hosts, runners, sync, tmp_path, places):
    assert values(runners.run.call(os.getenv, "WORKSPACE_DIR")) == list(map(str, places))
    write(tmp_path, {"synced_one.py": "VALUE = 1"})
    sync()
    assert values(runners.run.call(imported, "synced_one", "VALUE")) == [1, 1]
    assert list(places[0].glob("*/__pycache__/synced_one.*"))
    write(tmp_path, {"synced_one.py": "VALUE = 2"})
    assert sync().reloaded == []
    assert not list(places[0].glob("*/__pycache__/synced_one.*"))
    assert values(runners.run.call(imported, "synced_one", "VALUE")) == [1, 1]
    with hosts.spawn_procs() as later:
        assert values(later.spawn("r", Runner).run.call(imported, "synced_one", "VALUE")) == [2, 2]


def test_an_edit_reaches_a_live_actor_on_two_hosts(procs, runners, sync, tmp_path, monkeypatch):
    source = (
        "from mesh_client import Actor, endpoint\n"
        "class Counter(Actor):\n"
        "    count = 0\n"
        "    @endpoint\n"
        "    def step(self):\n"
        "        self.count += {}\n"
        "        return self.count\n"
    )
    write(tmp_path, {"synced_counter.py": source.format(1)})
    monkeypatch.syspath_prepend(tmp_path)
    sync()
    counters = procs.spawn("counters", imported("synced_counter", "Counter"))
    assert values(counters.step.call()) == [1, 1]
    write(tmp_path, {"synced_counter.py": source.format(5)})
    assert "synced_counter" in sync(auto_reload=True).reloaded
    assert values(counters.step.call()) == [6, 6]


def test_a_mesh_reloads_what_a_sync_for_another_mesh_has_sent(hosts, runners, procs, tmp_path):
    workspace = Workspace([tmp_path])
    write(tmp_path, {"synced_shared.py": "VALUE = 1"})
    hosts.sync_workspace(workspace).get(WAIT)
    assert values(runners.run.call(imported, "synced_shared", "VALUE")) == [1, 1]
    write(tmp_path, {"synced_shared.py": "VALUE = 2"})
    with hosts.spawn_procs().get(WAIT) as others:
        others.sync_workspace(workspace).get(WAIT)
    result = procs.sync_workspace(workspace, auto_reload=True).get(WAIT)
    assert (result.sent, "synced_shared" in result.reloaded) == ([], True)
    assert values(runners.run.call(imported, "synced_shared", "VALUE")) == [2, 2]


def seen(runner, module):
    """Return a module's value in a proc, and what its source says in that proc's workspace."""

    def look():
        source = Path(os.environ["WORKSPACE_DIR"], "src", f"{module}.py").read_text()
        return imported(module, "VALUE"), source

    return runner.run.call_one(look).get(WAIT)


@pytest.fixture
def attach(job, tmp_path, monkeypatch):
    """Attach to host 1 or 2. They share a workspace, as two jobs on one host agent do."""
    monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path / "place"))
    with Agent() as one, Agent() as two:
        yield lambda number: attach_to_workers(workers=[(one, two)[number - 1].address])


def test_two_projects_keep_their_own_code_and_copies(attach, tmp_path):
    hosts, runners = {}, {}
    for value in (1, 2):
        write(tmp_path, {f"{value}/src/model.py": f"VALUE = {value}"})
        hosts[value] = attach(value)
        early = hosts[value].spawn_procs().spawn("early", Runner).get(WAIT)
        hosts[value].sync_workspace(Workspace([tmp_path / f"{value}/src"])).get(WAIT)
        runners[value] = early
    for value, host in hosts.items():
        for runner in (runners[value], host.spawn_procs().spawn("late", Runner)):
            assert seen(runner, "model") == (value, f"VALUE = {value}")
        host.stop().get(WAIT)
    records = list(tmp_path.glob(f"place/**/{OWN_DIRECTORY}/*.jsonl"))
    eventually(lambda: list(map(is_used, records)) == [False, False])
    for value in (2, 1):
        host = attach(1)
        assert host.sync_workspace(Workspace([tmp_path / f"{value}/src"])).get(WAIT).sent == []
        host.stop().get(WAIT)


def test_a_job_takes_its_trees_and_procs_along_to_another_workspace(attach, tmp_path, capsys):
    write(tmp_path, {"theirs/src/model.py": "VALUE = 1", "ours/src/model.py": "VALUE = 2"})
    write(tmp_path / "lib", {"tools/__init__.py": "", "tools/old.py": "VALUE = 3"})
    theirs, ours = attach(1), attach(2)
    theirs.sync_workspace(Workspace([tmp_path / "theirs/src"])).get(WAIT)
    ours.sync_workspace(Workspace([tmp_path / "lib"])).get(WAIT)
    runner = ours.spawn_procs().spawn("runner", Runner)
    assert runner.run.call_one(imported, "tools.old", "VALUE").get(WAIT) == 3

    ours.spawn_procs().sync_workspace(Workspace([tmp_path / "ours/src"])).get(WAIT)
    place = Path(runner.run.call_one(os.getenv, "WORKSPACE_DIR").get(WAIT))
    assert f"$WORKSPACE_DIR is now {place}" in capsys.readouterr().err
    assert (place / "lib/tools/old.py").read_text() == "VALUE = 3"
    assert (place / "src/model.py").read_text() == "VALUE = 2"
    assert (tmp_path / "place/src/model.py").read_text() == "VALUE = 1"

    write(tmp_path / "lib", {"tools/old.py": "VALUE = 4", "tools/new.py": "VALUE = 5"})
    result = ours.sync_workspace(Workspace([tmp_path / "lib"]), auto_reload=True).get(WAIT)
    assert (names(result.sent), result.reloaded) == (
        ["tools/new.py", "tools/old.py"],
        ["tools.old"],
    )
    for module, value in ("tools.old", 4), ("tools.new", 5):
        assert runner.run.call_one(imported, module, "VALUE").get(WAIT) == value
    for host in (theirs, ours):
        host.stop().get(WAIT)


def test_a_slice_of_procs_syncs_the_working_directory(procs, tmp_path, places, monkeypatch):
    write(tmp_path, {"file": ""})
    monkeypatch.chdir(tmp_path)
    procs.slice(hosts=1).sync_workspace().get(WAIT)
    assert [(place / tmp_path.name / "file").exists() for place in places] == [False, True]


def test_a_proc_on_one_host_can_sync_to_the_others(hosts, runners, tmp_path, places):
    write(tmp_path, {"file": "text"})
    workspace = Workspace({tmp_path: "from/a/proc"})
    runners.slice(hosts=0).run.call_one(lambda: hosts.sync_workspace(workspace).get()).get(WAIT)
    assert (places[1] / "from/a/proc/file").read_text() == "text"


def test_the_default_workspace_is_private_and_never_mirrored_onto_itself(hosts, tmp_path, cache):
    write(tmp_path, {"file": "text"})
    this_host().sync_workspace(Workspace({tmp_path: "own"})).get(WAIT)
    place = cache / "actormesh/workspace"
    assert stat.S_IMODE(place.stat().st_mode) == 0o700
    write(place, {"own/.gitignore": "file"})
    this_host().sync_workspace(Workspace([place / "own"])).get(WAIT)
    assert (place / "own/file").read_text() == "text"
    around = this_host().sync_workspace(Workspace([place.parent])).get(WAIT)
    assert (around.sent, around.skipped) == ([], ["actormesh/workspace"])


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Workspace("src"), TypeError, "must be a list or a mapping"),
        (lambda: Workspace({"src": "../up"}), ValueError, "not a path inside"),
        (lambda: Workspace({"src": "/abs"}), ValueError, "not a path inside"),
        (lambda: Workspace(["a/src", "b/src"]), ValueError, "would overlap"),
        (lambda: Workspace({"a": "x", "b": "x/y"}), ValueError, "would overlap"),
        (lambda: Workspace(["no-such-directory"]), NotADirectoryError, "no-such-directory"),
        (lambda: Workspace(env=CondaEnvironment(Path(__file__).parent)), ValueError, "conda-meta"),
        (lambda: Workspace(), ValueError, "CONDA_PREFIX is not set"),
        (lambda: "src", TypeError, "must be a Workspace"),
    ],
)
def test_a_mistake_is_named(hosts, make, error, text, monkeypatch):
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    with pytest.raises(error, match=text):
        hosts.sync_workspace(make(), conda=True)


def test_a_binary_keeps_its_offsets_or_is_refused():
    moves = Relocation({b"/old": b"/longer"})
    assert moves.text(b"/old/a /older") == b"/longer/a /older"
    assert moves.binary(b"x/old/a\0\0\0\0\0y", "lib") == b"x/longer/a\0\0y"
    with pytest.raises(ValueError, match="lib has room for 8 bytes"):
        moves.binary(b"x/old/a\0\0\0y", "lib")


@pytest.fixture
def environment(tmp_path):
    """Two small packages: one of Python, and one with a prefix in text and in a binary."""
    if not shutil.which("micromamba"):
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("micromamba is not on PATH")
    prefix = tmp_path / "env"
    create = ["micromamba", "create", "-qy", "--no-deps", "-c", "conda-forge", "-p", prefix]
    compiled = f"markupsafe=*=py3{sys.version_info.minor}*"
    subprocess.run([*create, compiled, "libmagic"], check=True)
    return prefix


def test_a_conda_environment_is_relocated_with_its_editable_installs(
    hosts, environment, tmp_path, places, monkeypatch
):
    project, packages = tmp_path / "my project", f"lib/python{PYTHON_VERSION}/site-packages"
    origin = json.dumps({"url": project.as_uri(), "dir_info": {"editable": True}})
    write(project, {"src/synced_editable.py": ""})
    install = {"mine-1.dist-info/direct_url.json": origin, "mine.pth": f"{project}/src\n"}
    write(environment / packages, install)
    monkeypatch.setenv("CONDA_PREFIX", str(environment))
    host = hosts.slice(hosts=0)
    moved = places[0] / host.sync_workspace(Workspace(), conda=True).get(WAIT).environment

    with host.spawn_procs() as later:
        find = later.spawn("r", Runner).run.call_one
        assert find(imported, "markupsafe._speedups", "__file__").get(WAIT).startswith(str(moved))
        editable = Path(find(imported, "synced_editable", "__file__").get(WAIT))
    assert editable.is_relative_to(places[0])
    assert (moved / packages / "mine.pth").read_text() == f"{editable.parent}\n"
    assert f"prefix={moved}\n" in (moved / "lib/pkgconfig/libmagic.pc").read_text()
    before, after = ((each / "lib/libmagic.so").read_bytes() for each in (environment, moved))
    assert len(before) == len(after)
    assert os.fsencode(environment) in before and os.fsencode(environment) not in after
    assert os.fsencode(moved / "share") in after
    assert host.sync_workspace(Workspace(env=CondaEnvironment(environment))).get(WAIT).sent == []


def test_a_host_that_returns_gives_its_procs_the_synced_code(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path / "host"))
    write(tmp_path, {"src/returning_model.py": "LAYERS = 12"})

    def layers():
        return importlib.import_module("returning_model").LAYERS

    with reserved_address() as address:
        with Agent(listen=address) as agent:
            hosts = attach_to_workers(workers=[agent.address])
            hosts.sync_workspace(Workspace([tmp_path / "src"])).get(WAIT)
            procs = hosts.spawn_procs(on_failure=lambda _: True)
            runner = procs.spawn("runner", Runner)
            assert runner.run.call_one(layers).get(WAIT) == 12
        assert runner.run.call_one(int).exception(WAIT)
        with Agent(listen=address) as agent:
            assert agent.address == address
            procs.respawn().get(WAIT)
            assert runner.run.call_one(layers).get(WAIT) == 12
            hosts.stop().get(WAIT)
