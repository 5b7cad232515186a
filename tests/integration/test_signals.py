"""A scheduler's signals, to the script, to one proc and to every process; and a proc's exit."""

import contextlib
import signal
import textwrap

import psutil
import pytest

from support import WAIT
from support.loopback_agents import Agent

KEEPER = """
import ctypes, time

class Keeper(Runner):
    def __cleanup__(self, error):
        say("cleaned")

def block_in_c():
    lock = ctypes.create_string_buffer(64)
    for _ in range(2):  # No signal ends the second.
        ctypes.CDLL(None).pthread_mutex_lock(lock)

def start_keeper(hosts=None, **options):
    procs = (hosts or this_host()).spawn_procs(**options)
    return procs, procs.spawn("keeper", Keeper).get()
"""


@pytest.fixture
def start(run):
    return lambda source, *args: run(KEEPER + textwrap.dedent(source), *args)


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("number", "rest"),
    [
        (signal.SIGTERM, "hang('ready')"),
        (signal.SIGHUP, "keeper.run.call_one(hang, 'ready').get()"),
        (signal.SIGTERM, "threading.Timer(0.2, say, ['ready']).start(); block_in_c()"),
        (signal.SIGTERM, "threading.Thread(target=hang, args=['ready']).start()"),
    ],
    ids=["idle", "calling", "stuck in C", "joining a thread"],
)
def test_script_without_a_handler_cleans_up_and_dies_of_the_signal(start, number, rest):
    script = start(f"""
        procs, keeper = start_keeper()
        idle = procs.spawn("idle", Keeper).get()
        {rest}
    """)
    script.expect("ready")
    signal_all([script.process, *script.children(recursive=True)], number)
    assert script.wait() == -number
    assert "cleaned" in script.stdout
    assert "Traceback" not in script.stderr


def test_user_code_sees_default_signals_and_children_have_them(start):
    script = start("""
        import multiprocessing, subprocess

        def look():
            numbers = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
            assert all(signal.getsignal(each) is signal.SIG_DFL for each in numbers)
            for number in numbers:
                forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
                forked.start()
                os.kill(forked.pid, number)
                forked.join()
                (executed := subprocess.Popen(["sleep", "600"])).send_signal(number)
                assert forked.exitcode == executed.wait() == -number

        procs, keeper = start_keeper()
        look()
        keeper.run.call_one(look).get()
        procs.spawn("on_a_thread", Runner).run.call_one(look).get()
    """)
    assert script.wait() == 0, script.stderr


def test_signal_is_taken_back_after_a_temporary_handler(start):
    script = start("""
        import _signal
        start_keeper()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        while not callable(_signal.getsignal(signal.SIGTERM)):
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)
    """)
    assert script.wait() == -signal.SIGTERM
    assert "cleaned" in script.stdout


def test_script_with_a_handler_can_save_on_every_host(start):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        remote = mesh_client.attach_to_workers(workers=[sys.argv[1]])
        meshes = [start_keeper(), start_keeper(remote)]
        monitors = [procs.monitor().get() for procs, _ in meshes]
        say("ready")
        for monitor, (_, keeper) in zip(monitors, meshes):
            say(next(event.ranks for event in monitor if event.kind == "draining"))
        time.sleep(1.2)  # A proc that was signalled alone would have failed by now.
        for _, keeper in meshes:
            say(keeper.run.call_one(str, "saved").get())
    """
    with Agent() as agent:
        script = start(source, agent.address)
        script.expect("ready")
        roots = map(psutil.Process, (script.process.pid, agent.process.pid))
        family = [each for root in roots for each in (root, *root.children(recursive=True))]
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM):
            signal_all(family[::-1], number)
        assert script.succeed()[1:5] == ["(0,)", "(0,)", "saved", "saved"]
        assert agent.process.wait(WAIT) == 0


def test_agent_without_procs_goes_at_once_and_ctrl_c_runs_cleanup(start):
    source = """
        failures = []
        remote = mesh_client.attach_to_workers(workers=[sys.argv[1]])
        start_keeper(remote, on_failure=lambda failure: say(failure.report()) or True)
        say("ready")
        input()
    """
    with Agent() as idle, Agent() as busy:
        assert idle.address
        idle.process.terminate()
        assert idle.process.wait(15) == 0
        script = start(source, busy.address)
        script.expect("ready")
        busy.process.terminate()
        busy.process.send_signal(signal.SIGINT)
        script.expect("its host's agent was shut down")
        script.expect("cleaned")
        assert busy.process.wait(15) == 0
        script.enter()
        script.succeed()


@pytest.mark.parametrize("is_stuck", [False, True])
def test_proc_that_alone_is_signalled_fails_and_cleans_up(start, is_stuck):
    script = start(f"""
        procs = this_host().spawn_procs()
        first, keeper = procs.spawn("first", Runner), procs.spawn("keeper", Keeper)
        pid = keeper.run.call_one(os.getpid).get()
        if {is_stuck}:
            first.run.broadcast(block_in_c)
            time.sleep(0.2)
        os.kill(pid, signal.SIGTERM)
        hang()
    """)
    assert script.wait() == 1
    assert "was killed by SIGTERM" in script.stderr
    assert "cleaned" in script.stdout


@pytest.mark.parametrize("is_stuck", [False, True], ids=["main thread", "another thread"])
def test_proc_ends_as_an_interpreter_does(start, is_stuck):
    script = start(f"""
        import atexit, concurrent.futures, json
        from mesh_server.host.processes.interpreter_exit import exit_proc

        class Writer:
            def __del__(self, write=os.write):
                write(1, b"finalizer")

        def leave_work():
            def after_main():
                threading.main_thread().join()
                say("thread")

            threading.Thread(target=after_main).start()
            json.pool = concurrent.futures.ThreadPoolExecutor(1)
            json.pool.submit(lambda: (time.sleep(0.2), say("executor")))
            atexit.register(say, "atexit")
            global log
            log, json.writer = open("log", "w"), Writer()
            log.write("buffered")

        procs = this_host().spawn_procs(on_failure=lambda _: True)
        first, second = procs.spawn("first", Runner), procs.spawn("second", Runner)
        second.run.call_one(leave_work).get()
        if {is_stuck}:
            first.run.broadcast(block_in_c)
            second.run.call_one(exit_proc, 0).exception()
        procs.stop().get()
        assert open("log").read() == "buffered"
    """)
    assert script.wait() == 0, script.stderr
    words = [line.split()[-1] for line in script.stdout.splitlines()]
    assert words == ["executor", "thread", "atexit", "finalizer"]
