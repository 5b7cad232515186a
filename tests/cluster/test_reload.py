"""`auto_reload`: edits reach live procs on two hosts."""

import contextlib
import importlib
import os
import signal
import sys
import textwrap

import pytest

from mesh_client import (
    Actor,
    ActorError,
    Workspace,
    attach_to_workers,
    endpoint,
    this_host,
)
from mesh_client.workspace.reload import modules, request
from support import WAIT, AsyncRunner, Runner, eventually, values
from support.loopback_agents import Agent

_COUNTER = """
    import pickle
    from mesh_client import Actor, endpoint

    class Base(Actor):
        def step(self):
            return STEP

    class Counter(Base):
        def __init__(self):
            self.total = 0

        def step(self):
            return super().step() * FACTOR

        @endpoint
        ASYNC def add(self):
            self.total += self.step()
            return self.total, isinstance(pickle.loads(pickle.dumps(self)), Counter)
"""

_SHAPES = """
    import dataclasses, enum, functools

    class Colour(enum.Enum):
        RED = 1
        def word(self): return VERSION

    @dataclasses.dataclass
    class Point:
        x: int = VERSION
        @property
        def size(self): return super().__sizeof__() and VERSION

    def wrap(function):
        @functools.wraps(function)
        def wrapper(): return function()
        return wrapper

    @wrap
    def wrapped(): return VERSION

    def plain(): return VERSION

    @functools.cache
    def cached(): return VERSION

    LIMIT = VERSION
"""


class Project:
    """A directory of modules, all of which keep one modification time."""

    def __init__(self, directory, hosts):
        self.directory = directory
        self.hosts = hosts

    def write(self, name, source, **words):
        for word, value in words.items():
            source = source.replace(word, str(value))
        file = self.directory / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(textwrap.dedent(source))
        os.utime(file, (1e9, 1e9))

    def start_sync(self, mesh=None, auto_reload=True):
        workspace = Workspace(dirs=[self.directory])
        return (mesh or self.hosts).sync_workspace(workspace, auto_reload=auto_reload)

    def sync(self, mesh=None, auto_reload=True):
        return self.start_sync(mesh, auto_reload).get(WAIT).reloaded


class Parent(Actor):
    def __init__(self):
        self.child = this_host().spawn_procs().spawn("child", Runner)

    @endpoint
    def ask(self, module, expression):
        return self.child.run.call_one(evaluate, module, expression).get(WAIT)


def evaluate(module, expression):
    return eval(expression, vars(importlib.import_module(module)))


def read(runners, module, expression):
    return values(runners.run.call(evaluate, module, expression))


def straddle(module, entered, leave):
    before = evaluate(module, "f()")
    entered.touch()
    eventually(leave.exists)
    return before, evaluate(module, "f()")


async def straddle_async(*arguments):
    return straddle(*arguments)


@pytest.fixture(scope="module")
def hosts(job, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        agents = []
        for name in ("east", "west"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("WORKSPACE_DIR", str(tmp_path_factory.mktemp(name)))
                patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
                agents.append(stack.enter_context(Agent(name)))
        hosts = attach_to_workers(workers=[agent.address for agent in agents])
        yield hosts
        hosts.stop().get(WAIT)


@pytest.fixture
def project(hosts, tmp_path):
    (directory := tmp_path / tmp_path.name).mkdir()
    return Project(directory, hosts)


@pytest.fixture
def procs(hosts):
    with hosts.spawn_procs(name="crew", on_failure=lambda _: True) as procs:
        yield procs


@pytest.mark.parametrize("kind", ["", "async"])
def test_an_actor_gets_new_methods_and_keeps_its_state(project, procs, monkeypatch, kind):
    name, source = f"counter{kind}", _COUNTER.replace("ASYNC ", kind and "async ")
    project.write(f"{name}.py", source, STEP=1, FACTOR=1)
    project.sync()
    monkeypatch.syspath_prepend(project.directory)
    counters = procs.spawn("counters", importlib.import_module(name).Counter)
    assert values(counters.add.call()) == [(1, True)] * 2
    for step, factor, total in [(2, 5, 11), (3, 7, 32)]:
        project.write(f"{name}.py", source, STEP=step, FACTOR=factor)
        assert project.sync() == [name]
        assert values(counters.add.call()) == [(total, True)] * 2
    assert sys.modules.pop(name).Base().step() == 1
    assert project.sync() == []


def test_imported_names_and_stored_objects_follow(project, procs):
    project.write("pack/shapes.py", _SHAPES, VERSION=1)
    project.write("pack/__init__.py", "from .shapes import *")
    user = """
        from pack import LIMIT as limit, Colour, Point, cached, plain, wrapped
        LIMIT, stored, point, red = 1, [plain, wrapped], Point(), Colour.RED
    """
    project.write("user.py", user)
    project.sync()
    runners = procs.spawn("runners", Runner)
    moved = "{limit, cached(), *(f() for f in stored), Point().x, point.size, red.word()}"
    assert read(runners, "user", moved) == [{1}] * 2
    for version in (2, 3):
        project.write("pack/shapes.py", _SHAPES, VERSION=version)
        assert project.sync() == ["pack.shapes"]
        assert read(runners, "user", moved) == [{version}] * 2
    assert read(runners, "user", "LIMIT, point == Point(1), red is Colour.RED") == [(1,) * 3] * 2


@pytest.mark.parametrize(
    ("mistake", "error"), [("1 / 0", ZeroDivisionError), ("def (", SyntaxError)]
)
def test_a_module_that_fails_leaves_all_the_old_code_live(project, procs, mistake, error):
    low, high = f"low{error.__name__}", f"high{error.__name__}"
    source = "from LOW import NAME as n\nclass A:\n    def f(self): return n, VERSION\nMISTAKE"
    project.write(f"{low}.py", "first = 1")
    project.write(f"{high}.py", source, LOW=low, NAME="first", VERSION=1, MISTAKE="")
    project.sync()
    runners = procs.spawn("runners", Runner)
    assert read(runners, high, "A().f()") == [(1, 1)] * 2

    project.write(f"{low}.py", "first = second = 2")
    project.write(f"{high}.py", source, LOW=low, NAME="second", VERSION=2, MISTAKE=mistake)
    with pytest.raises(ActorError, match=f'(?s)reloading {high} .*{high}.py", line 4') as caught:
        project.sync()
    assert (type(caught.value.exception), caught.value.ranks) == (error, (0, 1))
    assert read(runners, high, "A().f()") == [(1, 1)] * 2
    assert read(runners, low, "first") == [1, 1]

    project.write(f"{high}.py", source, LOW=low, NAME="second", VERSION=2, MISTAKE="")
    assert project.sync() == [high, low]
    assert read(runners, high, "A().f()") == [(2, 2)] * 2


def test_a_sync_without_reload_leaves_the_edit_for_the_next(project, procs):
    runners = procs.spawn("runners", Runner)
    project.write("later.py", "x = 1")
    project.sync()
    assert read(runners, "later", "x") == [1, 1]
    project.write("later.py", "x = 2")
    assert project.sync(auto_reload=False) == []
    assert read(runners, "later", "x") == [1, 1]
    with project.hosts.spawn_procs() as fresh:
        assert read(fresh.spawn("fresh", Runner), "later", "x") == [2, 2]
    assert project.sync() == ["later"]
    assert read(runners, "later", "x") == [2, 2]


def test_a_mesh_reloads_with_its_nested_procs_and_no_others(project, procs):
    project.write("nested.py", "x = 1")
    project.sync()
    with project.hosts.spawn_procs() as others:
        parents, strangers = procs.spawn("parents", Parent), others.spawn("strangers", Runner)
        assert values(parents.ask.call("nested", "x")) == read(strangers, "nested", "x") == [1, 1]
        project.write("nested.py", "x = 2")
        assert project.sync(procs) == ["nested"]
        assert values(parents.ask.call("nested", "x")) == [2, 2]
        assert read(strangers, "nested", "x") == [1, 1]


@pytest.mark.parametrize(("cls", "work"), [(Runner, straddle), (AsyncRunner, straddle_async)])
def test_a_busy_actor_reloads_before_its_next_message(
    project, procs, tmp_path, monkeypatch, caplog, cls, work
):
    name, entered, leave = f"busy{cls.__name__}", tmp_path / "entered", tmp_path / "leave"
    project.write(f"{name}.py", "def f(): return 1")
    project.sync()
    busy, idle = (procs.slice(hosts=1).spawn(*each) for each in [("busy", cls), ("idle", Runner)])
    first, second = (busy.run.call_one(work, name, entered, leave) for _ in range(2))
    eventually(entered.exists)
    project.write(f"{name}.py", "def f(): return 2")
    monkeypatch.setattr(request, "PATIENCE_SECONDS", 0.2)
    assert project.sync() == []
    assert "rank 1 of 'crew' will take up the new code" in caplog.text
    assert read(idle, name, "f()") == [1]
    leave.touch()
    assert (first.get(WAIT), second.get(WAIT)) == ((1, 1), (2, 2))


def test_a_dead_proc_is_skipped(project, procs):
    project.write("survivor.py", "x = 1")
    project.sync()
    runners = procs.spawn("runners", Runner)
    assert read(runners, "survivor", "x") == [1, 1]
    os.kill(values(runners.run.call(os.getpid))[0], signal.SIGKILL)
    project.write("survivor.py", "x = 2")
    assert project.sync() == ["survivor"]
    assert read(runners.slice(hosts=1), "survivor", "x") == [2]


def test_an_actor_can_reload_its_own_proc(project, procs):
    project.write("own.py", "x = 1")
    project.sync()
    runner = procs.slice(hosts=0).spawn("runner", Runner)
    assert read(runner, "own", "x") == [1]
    project.write("own.py", "x = 2")
    assert runner.run.call_one(project.sync).get(WAIT) == ["own"]


def test_classes_of_every_kind_survive_a_reload(tmp_path, monkeypatch):
    source = """
        import abc, dataclasses, typing
        registry = {}

        class Plugin(abc.ABC):
            def __init_subclass__(cls): registry[cls.__name__] = cls
            @abc.abstractmethod
            def f(self): return VERSION

        class Mine(Plugin):
            def f(self): return super().f()
            class Inner:
                def f(self): return VERSION

        class Pair(typing.NamedTuple):
            x: int = 0
            def f(self): return VERSION

        class Slotted(typing.Generic[typing.AnyStr]):
            __slots__ = ("x",)
            def f(self): return VERSION

        @dataclasses.dataclass(frozen=True)
        class Frozen:
            x: list = dataclasses.field(default_factory=list)
            def f(self): return VERSION

        @dataclasses.dataclass(slots=True)
        class Rebuilt:
            x: int = VERSION
    """
    project = Project(tmp_path, None)
    project.write("kinds.py", source, VERSION=1)
    monkeypatch.syspath_prepend(tmp_path)
    kinds = importlib.import_module("kinds")
    live = [kinds.Mine(), kinds.Mine.Inner(), kinds.Pair(), kinds.Slotted(), kinds.Frozen()]
    project.write("kinds.py", source, VERSION=2)
    try:
        assert modules.reload({"kinds": tmp_path / "kinds.py"}) == ["kinds"]
    finally:
        del sys.modules["kinds"]
    fresh = [kinds.registry["Mine"](), kinds.Pair(), kinds.Frozen()]
    assert [each.f() for each in live + fresh] == [2] * 8
    assert isinstance(fresh[0], kinds.Mine)
    assert (kinds.Rebuilt().x, live[-1]) == (2, kinds.Frozen())
