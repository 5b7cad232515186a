"""The launcher against real templates and procs."""

import asyncio
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
import uvloop

from mesh_server.host.processes import exits
from mesh_server.host.processes.launcher import IDLE_TEMPLATES, ProcessLauncher
from mesh_server.host.processes.recipe import Recipe, check_bind

TESTS = str(Path(__file__).parent)
EXEC = (sys.executable, "-m", "scripted_proc")
WAIT = "say(os.getppid()); signal.pause()"
DEADLINE = 90

both_ways = pytest.mark.parametrize("command", [(), EXEC], ids=["fork", "exec"])


def recipe_for(code, env=(), **changes):
    variables = {"PATH": os.defpath, "MESH_TEST_CODE": dedent(code), **dict(env)}
    return replace(Recipe(sys.executable, (), variables, "/", None, (), False, {}, 1), **changes)


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Watched:
    """The observer of one proc."""

    def __init__(self):
        self.output = {1: bytearray(), 2: bytearray()}
        self.events = []
        self.ended = threading.Event()

    def on_output(self, stream, data):
        self.output[stream] += data
        self.events.append("output")

    def on_exit(self, summary, last_words):
        self.summary, self.last_words = summary, last_words
        self.events.append("exit")
        self.ended.set()

    def end(self):
        assert self.ended.wait(DEADLINE)
        return self.summary

    def said(self):
        until(lambda: b"\n" in self.output[1] or self.ended.is_set())
        assert b"\n" in self.output[1], (self.summary, self.last_words)
        return json.loads(self.output[1].splitlines()[0])

    def result(self):
        assert (self.end(), self.last_words) == ("exited with code 0", "")
        return self.said()


class Host:
    """A launcher on a loop of its own, driven from the test's thread."""

    def __init__(self, scratch):
        self.launcher = ProcessLauncher("scripted_proc", scratch)
        self.watched = []
        self.loop = uvloop.new_event_loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(DEADLINE)

    def launch(self, code="", *, kill_at_once=False, **changes):
        watched = Watched()
        self.watched.append(watched)

        async def launch():
            watched.process = self.launcher.launch(recipe_for(code, **changes), watched)
            assert not watched.events
            if kill_at_once:
                watched.process.kill()

        self.wait(launch())
        return watched

    def kill(self, watched):
        self.loop.call_soon_threadsafe(watched.process.kill)
        return watched.end()

    def close(self):
        self.wait(self.launcher.close())
        self.wait(self.loop.shutdown_default_executor())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


@contextmanager
def hosting(scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TESTS)
        host = Host(scratch)
    try:
        yield host
    finally:
        host.close()
    assert host.errors == []
    for watched in host.watched:
        assert watched.events.index("exit") == len(watched.events) - 1


@pytest.fixture
def host(tmp_path):
    with hosting(tmp_path) as host:
        yield host


@contextmanager
def descriptor_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize(
    ("bind", "named"),
    [
        ({"cores": "0"}, "'cores'"),
        ({"cpus": "3-1"}, "'3-1'"),
        ({"cpus": ""}, "''"),
        ({"membind": "0,x"}, "'0,x'"),
        ({"cpus": 3}, "3"),
        ({"cpus": "0-99999999999"}, "99999999999"),
    ],
)
def test_a_malformed_bind_is_named(bind, named):
    with pytest.raises(ValueError, match=named):
        check_bind({"cpunodebind": "0-3,8", **bind})


@both_ways
def test_a_proc_has_its_own_surroundings(host, tmp_path, command):
    host.launch("say(0)", env={"EARLIER": "1"}, command=command).result()
    (tmp_path / "local_module.py").write_text("VALUE = 7")
    env = {"ODD": "a\udcffb", "TZ": "XYZ-3", "TMPDIR": str(tmp_path), "BIG": "x" * 100_000}
    code = """
        import local_module, tempfile, time
        say({
            "env": [os.environ.get(name) for name in ("ODD", "EARLIER", "PYTHONPATH")],
            "imports": [local_module.VALUE, os.environ["SET_BY_AN_IMPORT"]],
            "places": [os.getcwd(), tempfile.gettempdir(), sys.path[0]],
            "path": sys.path[1:],
            "zone": time.strftime("%Z"),
            "leader": os.getsid(0) == os.getpid(),
            "input": [sys.stdin.read(), sys.argv[1:]],
            "descriptors": sorted(os.listdir("/proc/self/fd")),
        })
    """
    paths = {"cwd": str(tmp_path), "sys_path": tuple(sys.path), "extra_path": (str(tmp_path),)}
    assert host.launch(code, env=env, command=command, **paths).result() == {
        "env": ["a\udcffb", None, None],
        "imports": [7, "yes"],
        "places": [str(tmp_path)] * 3,
        "path": sys.path,
        "zone": "XYZ",
        "leader": True,
        "input": ["", []],
        "descriptors": ["0", "1", "2", "3"],  # The last is the listing's own.
    }


@both_ways
def test_signals_that_the_host_agent_ignores_are_default_in_a_proc(host, command):
    code = """
        interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        others = map(signal.getsignal, (signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD))
        say([interrupts, list(others), signal.set_wakeup_fd(-1)])
    """
    before = {n: signal.signal(n, signal.SIG_IGN) for n in (signal.SIGINT, signal.SIGUSR1)}
    try:
        proc = host.launch(code, command=command)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert proc.result() == [True, [signal.SIG_DFL] * 3, -1]


def test_only_load_time_variables_cost_a_template(host):
    def template(**env):
        return host.launch("say(os.getppid())", env=env, threads=len(env)).result()

    first = template()
    assert template(CUDA_VISIBLE_DEVICES="1", PYTEST_CURRENT_TEST="t", MESH_RANK="3") == first
    assert template(OMP_NUM_THREADS="3") != first
    assert os.getsid(first) == first


def test_idle_templates_are_retired_and_busy_ones_are_not(host, tmp_path):
    busy = host.launch(WAIT)
    templates = [
        host.launch("say(os.getppid())", env={"PYTHONHASHSEED": str(seed)}).result()
        for seed in range(IDLE_TEMPLATES + 1)
    ]
    until(lambda: not psutil.pid_exists(templates[0]))
    assert all(map(running, [busy.said(), busy.process.pid, *templates[1:]]))
    assert tmp_path.exists()


def test_a_script_that_wraps_the_interpreter_keeps_its_variables(host, tmp_path):
    wrapper = tmp_path / "python"
    wrapper.write_text('#!/bin/sh\nexport WRAPPED=1\nexec "$REAL" "$@"\n')
    wrapper.chmod(0o755)
    how = {"python": "./python", "cwd": str(tmp_path), "env": {"REAL": sys.executable}}
    assert host.launch("say(os.environ['WRAPPED'])", **how).result() == "1"


def test_procs_of_a_torch_template_differ_in_seeds_and_threads(host):
    code = """
        loaded = "torch" in sys.modules
        import numpy, random, torch
        counts = [torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])]
        inherited = "OMP_NUM_THREADS" in settling.inheritable_environment()
        torch.set_num_threads(5)
        settling.follow_thread_setting()
        counts.append(torch.get_num_threads())
        os.environ["OMP_NUM_THREADS"] = "3"
        settling.follow_thread_setting()
        torch.ones(300, 300) @ torch.ones(300, 300), numpy.ones((300, 300)) @ numpy.ones((300, 300))
        draws = [random.random(), numpy.random.rand(), torch.rand(4).sum().item()]
        say([loaded, inherited, [*counts, torch.get_num_threads()], draws, os.getppid()])
    """
    cpus = os.sched_getaffinity(0)
    bind = {"cpus": str(min(cpus))}
    free = host.launch(code, preload_torch=True, threads=2).result()
    bound = host.launch(code, preload_torch=True, threads=2, bind=bind).result()
    share = min(2, len(cpus))
    assert free[:3] == [True, False, [share, share, 5, 3]]
    assert bound[:3] == [True, False, [1, 1, 5, 3]]
    assert all(one != other for one, other in zip(free[3], bound[3], strict=True))
    assert free[4] == bound[4]

    code = """
        import torch
        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return index * index
        loader = torch.utils.data.DataLoader(
            Squares(), batch_size=4, num_workers=1, multiprocessing_context="spawn"
        )
        say([batch.tolist() for batch in loader])
    """
    assert host.launch(code, preload_torch=True).result() == [[0, 1, 4, 9]]


def test_a_proc_is_bound_to_its_node(host):
    if not Path("/sys/devices/system/node/node0").exists():
        pytest.skip("the kernel has no NUMA nodes")
    code = "say(open('/proc/self/numa_maps').readline().split()[1])"
    assert host.launch(code, bind={"membind": "0", "cpunodebind": "0"}).result() == "bind:0"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_takes_what_came_by_value(host, method):
    code = f"""
        import multiprocessing
        class Box:
            def __init__(self, value):
                self.value = value
        def double(box):
            return Box(box.value * 2)
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            say([[type(box) is Box, box.value] for box in pool.map(double, [Box(1), Box(2)])])
    """
    assert host.launch(code).result() == [[True, 2], [True, 4]]


def test_exit_proc_runs_handlers_and_flushes_despite_a_stuck_thread(host, tmp_path):
    code = """
        import atexit, threading
        log = open("log", "w")
        atexit.register(log.write, "at exit")
        threading.Thread(target=threading.Event().wait).start()
        settling.exit_proc(43)
    """
    assert host.launch(code, cwd=str(tmp_path)).end() == "exited with code 43"
    assert (tmp_path / "log").read_text() == "at exit"


@both_ways
def test_an_unfinished_line_arrives_while_running_and_after_sigkill(host, command):
    waiting = host.launch("print('so far', end=''); signal.pause()", command=command)
    code = "print('out', end=''); print('err', end='', file=sys.stderr); os.kill(os.getpid(), 9)"
    killed = host.launch(code, command=command)
    assert killed.end() == "was killed by SIGKILL"
    assert (killed.output, killed.last_words) == ({1: b"out", 2: b"err"}, "err")
    until(lambda: waiting.output[1] == b"so far")


def test_a_flood_arrives_whole_and_starves_nobody(host):
    endless = host.launch("while True: os.write(2, bytes(1 << 16))")
    endless.on_output = lambda *_: None
    finite = host.launch("sys.stdout.buffer.write(bytes(range(256)) * 40_000)")
    assert finite.end() == "exited with code 0"
    assert finite.output[1] == bytes(range(256)) * 40_000
    assert host.kill(endless) == "was killed by SIGKILL"
    assert len(endless.last_words) < 1000


def test_a_segfault_leaves_the_innermost_frames(host):
    code = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("noise\\n" * 10_000 + "about to crash", file=sys.stderr)
        def culprit():
            ctypes.string_at(0)
        def descend(depth):
            descend(depth - 1) if depth else culprit()
        descend(200)
    """
    proc = host.launch(code)
    assert proc.end() == "was killed by SIGSEGV"
    assert "about to crash" in proc.last_words and "in culprit" in proc.last_words
    assert len(proc.last_words.splitlines()) < 100


@pytest.mark.parametrize("text", ["oom_kill_disable 0\noom_kill 3\n", "oom 9\noom_kill 3\n"])
def test_only_sigkill_with_a_risen_count_is_put_down_to_memory(monkeypatch, tmp_path, text):
    (tmp_path / "events").write_text(text)
    monkeypatch.setattr(exits, "_oom_counter", lambda: tmp_path / "events")
    assert "out-of-memory" in exits.summarize(-signal.SIGKILL, 2)
    assert exits.summarize(-signal.SIGKILL, 3) == "was killed by SIGKILL"
    assert exits.summarize(-signal.SIGTERM, 2) == "was killed by SIGTERM"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"cwd": "/no/such/place"}, "directory '/no/such/place'"),
        ({"command": ("no-such-command",)}, "command 'no-such-command'"),
        ({"python": "/no/such/python"}, "interpreter '/no/such/python'"),
        ({"python": "false"}, "exited with code 1"),
        ({"bind": {"cpus": "99999"}}, "cpus=99999"),
        ({"bind": {"cpunodebind": "999"}}, "cpunodebind=999"),
        ({"bind": {"membind": "999"}}, "membind=999"),
        ({"env": {"BAD": "a\0b"}}, "null byte"),
    ],
)
def test_a_proc_that_cannot_start_says_why(host, changes, named):
    summary = host.launch(**changes).end()
    assert summary.startswith("could not start") and named in summary
    assert host.launch("say(1)").result() == 1


def test_a_template_that_cannot_start_gives_its_stderr(host, tmp_path):
    (tmp_path / "cloudpickle.py").write_text("raise RuntimeError('a broken install')")
    proc = host.launch(env={"PYTHONPATH": "."}, cwd=str(tmp_path))
    assert proc.end().startswith("could not start: its template")
    assert "RuntimeError: a broken install" in proc.last_words


def test_kill_works_at_every_stage(host):
    assert host.launch(WAIT, kill_at_once=True).end() == "was killed before it started"
    proc = host.launch(WAIT)
    proc.said()
    assert host.launch(WAIT, kill_at_once=True).end() == "was killed by SIGKILL"
    assert host.kill(proc) == host.kill(proc) == "was killed by SIGKILL"
    assert not psutil.pid_exists(proc.process.pid)


FAMILY = """
    def orphan(prepare):
        read, write = os.pipe()
        if not (middle := os.fork()):
            if not os.fork():
                os.write(write, b"%d" % os.getpid())
                prepare()
                signal.pause()
            os._exit(0)
        os.close(write)
        os.waitpid(middle, 0)
        return int(os.read(read, 20))

    def sleep(**options):
        return subprocess.Popen(["/bin/sleep", "300"], **options).pid

    say([
        sleep(),
        sleep(start_new_session=True),
        orphan(os.setsid),
        orphan(lambda: (os.setsid(), os.execv("/bin/sleep", ["sleep", "300"]))),
        orphan(lambda: os.execve("/bin/sleep", ["sleep", "300"], {})),
    ])
    signal.pause()
"""


@both_ways
def test_descendants_end_with_their_own_proc_only(host, command):
    doomed, spared = (host.launch(FAMILY, command=command) for _ in range(2))
    gone, kept = doomed.said(), spared.said()
    host.kill(doomed)
    until(lambda: not any(map(psutil.pid_exists, gone)))
    assert all(map(running, kept))
    template = psutil.Process(spared.process.pid).ppid()
    host.wait(host.launcher.close())
    assert spared.summary == "was killed by SIGKILL"
    assert not any(map(psutil.pid_exists, [template, spared.process.pid, *kept]))
    assert "shutting down" in host.launch().end()


def test_shared_memory_of_a_killed_proc_is_unlinked(host):
    code = """
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=1)
        say(memory.name)
        signal.pause()
    """
    proc = host.launch(code)
    segment = Path("/dev/shm", proc.said())
    assert segment.exists()
    host.kill(proc)
    until(lambda: not segment.exists())


def test_a_killed_template_takes_its_procs_along_and_is_replaced(host):
    proc = host.launch(FAMILY)
    family = [*proc.said(), proc.process.pid]
    template = psutil.Process(proc.process.pid).ppid()
    os.kill(template, signal.SIGKILL)
    assert proc.end() == f"was killed because its template (pid {template}) was killed by SIGKILL"
    assert not any(map(running, family))
    assert host.launch("say(1)").result() == 1


DOOMED_HOST = """
import asyncio, pickle, sys
from pathlib import Path
sys.path[:], recipe, scratch = pickle.load(sys.stdin.buffer)
from mesh_server.host.processes.launcher import ProcessLauncher

class Echo:
    def on_output(self, stream, data):
        print(data.decode(), flush=True)

async def main():
    ProcessLauncher("scripted_proc", Path(scratch)).launch(pickle.loads(recipe), Echo())
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.mark.parametrize("stage", ["running", "importing"])
def test_a_killed_host_agent_leaves_nothing(tmp_path, stage):
    scratch, importing = tmp_path / "scratch", tmp_path / "importing"
    scratch.mkdir()
    stall = f"import signal; open({str(importing)!r}, 'w').close(); signal.pause()"
    (tmp_path / "torch.py").write_text(stall)
    recipe = recipe_for(FAMILY, {"PYTHONPATH": str(tmp_path)}, preload_torch=stage == "importing")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", DOOMED_HOST], **pipes) as agent:
        try:
            pickle.dump(([TESTS, *sys.path], pickle.dumps(recipe), str(scratch)), agent.stdin)
            agent.stdin.close()
            until(importing.exists if stage == "importing" else agent.stdout.readline)
            family = [child.pid for child in psutil.Process(agent.pid).children(recursive=True)]
        finally:
            agent.kill()
    assert len(family) == (1 if stage == "importing" else 7)
    until(lambda: not any(map(running, family)))
    assert not scratch.exists()


def test_a_proc_costs_the_host_agent_two_descriptors_and_the_template_none(host):
    template = psutil.Process(host.launch(WAIT).said())
    host.launch("say(0)").result()
    before = psutil.Process().num_fds(), template.num_fds()
    procs = [host.launch(WAIT) for _ in range(32)]
    assert {proc.said() for proc in procs} == {template.pid}
    host.launch("say(0)").result()
    assert (psutil.Process().num_fds() - 64, template.num_fds()) == before
    assert {host.kill(proc) for proc in procs} == {"was killed by SIGKILL"}
    assert (psutil.Process().num_fds(), template.num_fds()) == before


def test_running_out_of_descriptors_is_reported_on_either_side(host):
    template = psutil.Process(host.launch(WAIT).said())
    with descriptor_limit(3):
        assert "too many open files" in host.launch(WAIT).end().lower()
        assert "too many open files" in host.launch(env={"LC_ALL": "C"}).end().lower()
    limits = template.rlimit(resource.RLIMIT_NOFILE)
    template.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert "too many open files" in host.launch(WAIT).end().lower()
    template.rlimit(resource.RLIMIT_NOFILE, limits)
    assert host.launch("say(os.getppid())").result() == template.pid
