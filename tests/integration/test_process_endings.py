"""How the launcher's procs end: their last output, the reason, and what they leave behind."""

import asyncio
import os
import pickle
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from mesh_server.host.processes import exit_messages
from mesh_server.host.processes.template_handle import TemplateHandle
from support import eventually, is_alive, launcher_host
from support.launcher_host import PAUSE, TESTS, both_ways, recipe_for

host = launcher_host.host


@contextmanager
def descriptor_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_exit_proc_runs_handlers_and_flushes_despite_a_stuck_daemon(host, tmp_path):
    code = """
        import atexit, threading
        log = open("log", "w")
        atexit.register(log.write, "at exit")
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        exit_proc(43)
    """
    assert host.launch(code, cwd=str(tmp_path)).end() == "exited with code 43"
    assert (tmp_path / "log").read_text() == "at exit"


@both_ways
def test_an_unfinished_line_arrives_while_running_and_after_sigkill(host, command):
    waiting = host.launch("print('so far', end=''); signal.pause()", command=command)
    code = "print('out', end=''); print('err', end='', file=sys.stderr); os.kill(os.getpid(), 9)"
    killed = host.launch(code, command=command)
    assert killed.end() == "was killed by SIGKILL"
    assert (killed.output, killed.stderr_tail) == ({1: b"out", 2: b"err"}, "err")
    eventually(lambda: waiting.output[1] == b"so far")


def test_a_flood_arrives_whole_and_starves_nobody(host):
    endless = host.launch("while True: os.write(2, bytes(1 << 16))")
    endless.on_output = lambda *_: None
    finite = host.launch("sys.stdout.buffer.write(bytes(range(256)) * 40_000)")
    assert finite.end() == "exited with code 0"
    assert finite.output[1] == bytes(range(256)) * 40_000
    assert host.kill(endless) == "was killed by SIGKILL"
    assert len(endless.stderr_tail) < 1000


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
    assert "about to crash" in proc.stderr_tail and "in culprit" in proc.stderr_tail
    assert len(proc.stderr_tail.splitlines()) < 100


@pytest.mark.parametrize("text", ["oom_kill_disable 0\noom_kill 3\n", "oom 9\noom_kill 3\n"])
def test_only_sigkill_with_a_risen_count_is_put_down_to_memory(monkeypatch, tmp_path, text):
    (tmp_path / "events").write_text(text)
    monkeypatch.setattr(exit_messages, "_oom_counter", lambda: tmp_path / "events")
    assert "out-of-memory" in exit_messages.summarize(-signal.SIGKILL, 2)
    assert exit_messages.summarize(-signal.SIGKILL, 3) == "was killed by SIGKILL"
    assert exit_messages.summarize(-signal.SIGTERM, 2) == "was killed by SIGTERM"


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
    assert "RuntimeError: a broken install" in proc.stderr_tail


def test_kill_works_at_every_stage(host):
    assert host.launch(PAUSE, kill_at_once=True).end() == "was killed before it started"
    proc = host.launch(PAUSE)
    proc.said()
    assert host.launch(PAUSE, kill_at_once=True).end() == "was killed by SIGKILL"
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
    eventually(lambda: not any(map(psutil.pid_exists, gone)))
    assert all(map(is_alive, kept))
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
    eventually(lambda: not segment.exists())


def test_a_killed_template_takes_its_procs_along_and_is_replaced(host):
    proc = host.launch(FAMILY)
    family = [*proc.said(), proc.process.pid]
    template = psutil.Process(proc.process.pid).ppid()
    os.kill(template, signal.SIGKILL)
    assert proc.end() == f"was killed because its template (pid {template}) was killed by SIGKILL"
    assert not any(map(is_alive, family))
    assert host.launch("say(1)").result() == 1


def test_a_templates_procs_end_even_if_no_thread_can_start(host, monkeypatch):
    monkeypatch.setattr(asyncio, "to_thread", Mock(side_effect=RuntimeError("no thread")))
    proc = host.launch(FAMILY)
    family = proc.said()
    os.kill(psutil.Process(proc.process.pid).ppid(), signal.SIGKILL)
    assert "its template" in proc.end() and not any(map(is_alive, family))


def test_a_bug_at_a_templates_end_comes_out_of_a_callback_of_the_loop(host, monkeypatch):
    end_all = TemplateHandle._end_all
    monkeypatch.setattr(TemplateHandle, "_end_all", lambda *args: (end_all(*args), 1 / 0))
    os.kill(host.launch(PAUSE).said(), signal.SIGKILL)
    eventually(lambda: host.errors)
    context = host.errors.pop()
    assert "handle" in context and isinstance(context["exception"], ZeroDivisionError)


DOOMED_HOST = """
import asyncio, pickle, sys
from pathlib import Path
sys.path[:], recipe, scratch = pickle.load(sys.stdin.buffer)
from mesh_server.host.processes.launcher import ProcessLauncher

class Echo:
    def on_output(self, stream, data):
        print(data.decode(), flush=True)

async def main():
    ProcessLauncher("support.scripted_proc", Path(scratch)).launch(pickle.loads(recipe), Echo())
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
            eventually(importing.exists if stage == "importing" else agent.stdout.readline)
            family = [child.pid for child in psutil.Process(agent.pid).children(recursive=True)]
        finally:
            agent.kill()
    assert len(family) == (1 if stage == "importing" else 7)
    eventually(lambda: not any(map(is_alive, family)))
    assert not scratch.exists()


def test_a_proc_costs_the_host_agent_two_descriptors_and_the_template_none(host):
    template = psutil.Process(host.launch(PAUSE).said())
    host.launch("say(0)").result()
    before = psutil.Process().num_fds(), template.num_fds()
    procs = [host.launch(PAUSE) for _ in range(32)]
    assert {proc.said() for proc in procs} == {template.pid}
    host.launch("say(0)").result()
    assert (psutil.Process().num_fds() - 64, template.num_fds()) == before
    assert {host.kill(proc) for proc in procs} == {"was killed by SIGKILL"}
    assert (psutil.Process().num_fds(), template.num_fds()) == before


def test_running_out_of_descriptors_is_reported_on_either_side(host):
    template = psutil.Process(host.launch(PAUSE).said())
    with descriptor_limit(3):
        assert "too many open files" in host.launch(PAUSE).end().lower()
        assert "too many open files" in host.launch(env={"LC_ALL": "C"}).end().lower()
    limits = template.rlimit(resource.RLIMIT_NOFILE)
    template.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert "too many open files" in host.launch(PAUSE).end().lower()
    template.rlimit(resource.RLIMIT_NOFILE, limits)
    assert host.launch("say(os.getppid())").result() == template.pid
