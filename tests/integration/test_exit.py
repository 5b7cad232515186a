"""However a script ends, it says why once, or nothing. `run` checks that it leaves nothing."""

import re
import signal

import pytest

from support import eventually

TIDY = """
class Tidy(Runner):
    def __cleanup__(self, error):
        say("cleaned", current_rank().rank)

tidy = this_host().spawn_procs({"gpus": 2}).spawn("tidy", Tidy)
"""

BUSY = """
import subprocess

def spin():
    subprocess.Popen(["sleep", "600"])
    say("busy")
    while True:
        pass

runners = start_runners(2)
runners.run.call(len, bytes(8 << 20)).get()
spinning = runners.slice(gpus=1).run.call_one(spin)
"""

BREAK_AN_ACTOR = """
runners = start_runners()
runners.run.broadcast(float, "eleven")
"""
ITS_CAUSE = "ValueError: could not convert string to float: 'eleven'"


def without_dropped(script):
    return re.sub(r"actormesh: .* dropped .*\n", "", script.stderr)


def test_script_that_starts_no_job_starts_no_process(run):
    script = run("say('imported'); input()")
    script.expect("imported")
    assert script.children() == []
    script.enter()
    script.succeed()


@pytest.mark.parametrize("options", [(), ("-X", "dev", "-W", "error")], ids=["plain", "dev"])
def test_end_of_the_script_finishes_messages_and_cleans_up_in_silence(run, options):
    lines = run(TIDY + "tidy.run.broadcast(say, 'last message')", options=options).succeed()
    for rank in (0, 1):
        said = [line for line in lines if line.startswith(f"[tidy {rank}]")]
        assert said == [f"[tidy {rank}] last message", f"[tidy {rank}] cleaned {rank}"]


def test_exit_status_is_the_scripts_own_and_nothing_outlives_it(run):
    source = "start_runners(2).run.call(os.getpid).get(); sys.exit(int(sys.argv[1]))"
    scripts = {status: run(source, status) for status in (0, 3, 200)}
    for status, script in scripts.items():
        assert (script.wait(), script.stdout, script.complaints) == (status, "", "")
    assert run.leftovers() == []


def test_runtime_stays_out_of_python_while_native_libraries_shut_down(run):
    script = run("""
        import ctypes

        # Like torch's destructors, this runs once the interpreter is gone, and takes a while.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(3), None)
        start_runners().run.call_one(os.getpid).get()
    """)
    assert script.succeed() == []


def test_exit_while_procs_are_starting_is_silent(run):
    assert run("this_host().spawn_procs({'gpus': 4})").succeed() == []


def test_exit_does_not_wait_for_ever_for_a_busy_actor(run):
    script = run(BUSY, env={"MESH_STOP_TIMEOUT": "2"})
    assert (script.wait(), script.stdout) == (1, "[runners 1] busy\n")
    assert "gave up on run() in rank 1 of 'runners'" in script.stderr


def test_uncaught_error_is_shown_once_and_cleanups_run(run):
    script = run(
        TIDY
        + """
tidy.slice(gpus=1).run.call_one(hang)
tidy.slice(gpus=0).run.call_one(float, "eleven").get()
"""
    )
    assert script.wait() == 1
    assert script.stderr.count("ActorError") == 1
    assert without_dropped(script).endswith(f"{ITS_CAUSE}\n")
    assert "cleaned 0" in script.stdout


def test_remote_traceback_shows_the_scripts_file_and_source(run):
    script = run("""
        def average(losses):
            return sum(losses) / len(losses)

        say(start_runners().run.call_one(average, []).exception())
    """)
    script.succeed()
    assert re.search(r'main\.py", line \d+, in average\n +return sum', script.stdout)


def test_uncaught_death_is_shown_once(run):
    script = run("start_runners().run.call_one(die).get()")
    assert script.wait() == 1
    assert script.stderr.count("was killed by SIGKILL") == 1


def assert_one_interrupt(script):
    assert script.wait() == -signal.SIGINT
    assert script.stderr.count("Traceback") == 1
    assert without_dropped(script).endswith("\nKeyboardInterrupt\n")


def test_ctrl_c_gives_one_keyboard_interrupt(run):
    script = run("start_runners(2).run.call(hang, 'stuck').get()")
    script.expect("stuck", times=2)
    script.press_ctrl_c()
    assert_one_interrupt(script)


def test_ctrl_c_while_the_coordinator_starts(run):
    script = run("this_host(); hang()")
    eventually(lambda: any(child.cpu_times().user > 0.03 for child in script.children()))
    script.press_ctrl_c()
    assert_one_interrupt(script)


def test_second_ctrl_c_skips_the_cleanup(run):
    script = run("""
        class Slow(Runner):
            def __cleanup__(self, error):
                hang("cleaning")

        this_host().spawn_procs().spawn("slow", Slow).initialized.get()
        hang("ready")
    """)
    for moment in ("ready", "cleaning"):
        script.expect(moment)
        script.press_ctrl_c()
    assert_one_interrupt(script)


def test_caught_ctrl_c_disturbs_neither_the_procs_nor_the_call(run, tmp_path):
    source = """
        import time

        def wait_for(path):
            say("waiting")
            while not os.path.exists(path):
                time.sleep(0.01)
            return "done"

        runners = start_runners(2)
        try:
            call = runners.run.call(wait_for, sys.argv[1])
            call.get()
        except KeyboardInterrupt:
            open(sys.argv[1], "w").close()
        say(*call.get().values(), *runners.run.call(len, "abc").get().values())
    """
    script = run(source, tmp_path / "gate")
    script.expect("waiting", times=2)
    script.press_ctrl_c()
    assert script.succeed()[-1] == "done done 3 3"


def test_killed_controller_takes_everything_along(run):
    script = run(BUSY + "spinning.get()")
    script.expect("busy")
    files = script.files()
    assert files and "sleep" in [each.name() for each in script.children(recursive=True)]
    script.process.kill()
    assert script.wait() == -signal.SIGKILL
    run.check_for_leaks()
    assert [path for path in files if path.exists()] == []
    assert script.complaints == ""


def test_procs_of_procs_end_with_a_killed_controller(run):
    script = run("""
        def go_deeper():
            start_runners().run.call_one(hang, "deep").get()

        start_runners().run.call_one(go_deeper).get()
    """)
    script.expect("deep")
    script.process.kill()
    run.check_for_leaks()


def kill_coordinator(script):
    script.expect("busy")
    (coordinator,) = script.children()
    coordinator.kill()


def test_killed_coordinator_ends_an_idle_script_with_an_error(run):
    script = run(BUSY + "hang()")
    kill_coordinator(script)
    assert script.wait() == 1
    assert script.stderr.count("lost the coordinator") == 1


def test_killed_coordinator_fails_every_call_and_a_new_job_can_start(run):
    script = run(
        BUSY
        + """
mesh_client.unhandled_fault_hook = lambda failure: None
for call in (lambda: spinning, lambda: runners.run.call(os.getpid)):
    error = call().exception()
    say(type(error).__name__, "lost the coordinator" in str(error))
mesh_client.shutdown_context().get()
say(start_runners().run.call_one(len, "abc").get())
"""
    )
    kill_coordinator(script)
    assert script.succeed()[1:] == ["SupervisionError True", "SupervisionError True", "3"]


def test_unhandled_failure_unwinds_the_script_and_ends_it(run):
    script = run(
        TIDY
        + """
tidy.initialized.get()
try:
    tidy.slice(gpus=0).run.broadcast(float, "eleven")
    hang()
finally:
    print("unwound")
"""
    )
    assert script.wait() == 1
    assert script.stderr.count("Traceback") == 1 and ITS_CAUSE in script.stderr
    assert "rank 0 of actor mesh 'tidy'" in script.stderr
    assert "unwound" in script.stdout and "cleaned 1" in script.stdout


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(BREAK_AN_ACTOR, id="as the script ends"),
        pytest.param(
            BREAK_AN_ACTOR + "import asyncio; asyncio.run(asyncio.Event().wait())",
            id="in an event loop",
        ),
        pytest.param(
            "starter = threading.Thread(target=this_host); starter.start(); starter.join()"
            + BREAK_AN_ACTOR
            + "hang()",
            id="in a job that a thread started",
        ),
        pytest.param(
            """
            try:
                start_runners().run.broadcast(float, "eleven")
                hang()
            except BaseException:
                pass
            """,
            id="under a catch-all",
        ),
    ],
)
def test_unhandled_failure_is_never_a_success(run, source):
    script = run(source)
    assert script.wait() == 1
    assert script.stderr.count("Traceback") == 1 and ITS_CAUSE in script.stderr


def test_catching_the_calls_error_does_not_handle_the_failure(run):
    script = run("start_runners().run.call_one(die).exception()")
    assert script.wait() == 1
    assert script.stderr.count("was killed by SIGKILL") == 1


def test_hook_chooses_the_exit_status(run):
    hook = "mesh_client.unhandled_fault_hook = lambda failure: sys.exit(42)"
    script = run(hook + BREAK_AN_ACTOR + "hang()")
    assert (script.wait(), script.complaints) == (42, "")


def test_hook_that_raises_ends_the_script_and_shows_both_errors(run):
    hook = "mesh_client.unhandled_fault_hook = lambda failure: 1 / 0"
    script = run(hook + BREAK_AN_ACTOR + "hang()")
    assert script.wait() == 1
    assert "ZeroDivisionError" in script.stderr and ITS_CAUSE in script.stderr


def test_shutdown_leaves_nothing_and_a_new_job_can_start(run):
    script = run(
        TIDY
        + """
tidy.initialized.get()
for _ in range(2):
    mesh_client.shutdown_context().get()
say("between jobs")
input()
say(start_runners().run.call_one(len, "abc").get())
try:
    tidy.run.call(os.getpid)
except RuntimeError as error:
    say(error)
"""
    )
    script.expect("between jobs")
    assert script.stdout.count("cleaned") == 2
    assert len(run.leftovers()) == 1 and script.children() == []
    script.enter()
    *_, answer, refusal = script.succeed()
    assert answer == "3" and "has ended" in refusal


@pytest.mark.parametrize("inline", [False, True], ids=["file", "python -c"])
def test_script_needs_no_main_guard_and_its_classes_travel_both_ways(run, inline):
    source = """
        import dataclasses

        say("top level")
        SCALE = 10

        @dataclasses.dataclass
        class Reading:
            value: int

        class Refused(Exception):
            pass

        class Meter(Actor):
            @endpoint
            def scale(self, reading):
                if reading.value < 0:
                    raise Refused
                return Reading(reading.value * SCALE)

        meter = this_host().spawn_procs().spawn("meter", Meter)
        say(meter.scale.call_one(Reading(4)).get() == Reading(40))
        say(type(meter.scale.call_one(Reading(-1)).exception().exception) is Refused)
    """
    assert run(source, inline=inline).succeed() == ["top level", "True", "True"]


def test_notebook_cells_can_redefine_a_class_and_a_failure_spares_the_kernel(run):
    script = run("""
        import types

        # As in IPython: a module that stands in for __main__, and cells that are in no file.
        kernel = sys.modules["__main__"]
        notebook = sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["IPython"] = types.SimpleNamespace(get_ipython=object)
        for number, cell in enumerate(sys.stdin):
            exec(compile(eval(cell), f"<cell {number}>", "exec"), vars(notebook))
    """)
    define = "class Greeter(Actor):\n @endpoint\n def greet(self, n): return {!r} * n"
    cells = [
        "from mesh_client import *\nprocs = this_host().spawn_procs()",
        define.format("hi"),
        "old = procs.spawn('old', Greeter)",
        define.format("yo"),
        "new = procs.spawn('new', Greeter)",
        "print(old.greet.call_one(1).get(), new.greet.call_one(1).get())",
        "old.greet.broadcast(None)",
    ]
    for cell in cells:
        script.enter(repr(cell))
    eventually(lambda: "actor mesh 'old'" in script.stderr or script.process.poll() is not None)
    script.enter(repr("print(new.greet.call_one(2).get())"))
    script.process.stdin.close()
    assert (script.wait(), script.stdout) == (0, "hi yo\nyoyo\n")
    assert script.stderr.count("Traceback") == 1 and "TypeError" in script.stderr


def test_failure_spares_a_repl(run):
    script = run("", options=["-i"])
    script.enter("start_runners().run.broadcast(float, 'eleven')")
    eventually(lambda: ITS_CAUSE in script.stderr or script.process.poll() is not None)
    script.enter("start_runners().run.call_one(len, 'abc').get()")
    script.process.stdin.close()
    assert (script.wait(), script.stdout) == (0, "3\n")
