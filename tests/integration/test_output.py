"""What a proc writes reaches the controller's terminal as it is written, whatever it is."""

import contextlib
import ctypes
import io
import os
import subprocess
import sys
import types

import pytest

from mesh_client import current_rank, this_host
from support import WAIT, Runner, eventually


@contextlib.contextmanager
def terminal():
    """Unlike `capsys`, this can be read while another thread writes."""
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        yield types.SimpleNamespace(out=out.getvalue, err=err.getvalue)


def write(data):
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(data)


@pytest.fixture(scope="module")
def crew(job):
    with this_host().spawn_procs({"gpus": 3}, name="crew") as procs:
        yield procs.spawn("runners", Runner)


@pytest.fixture
def first(crew):
    return crew.slice(gpus=0)


def shown_after(runner, function, *args):
    """Return the lines of stdout that a call gives rise to."""
    with terminal() as shown:
        runner.run.call_one(function, *args).get(WAIT)
        runner.run.call_one(print, "that is all").get(WAIT)
        eventually(lambda: shown.out().endswith("that is all\n"))
    return shown.out().split("\n")[:-2]


def test_lines_name_their_mesh_and_rank_and_keep_their_stream(crew):
    def talk():
        print("loss", current_rank().rank)
        print("careful", current_rank().rank, file=sys.stderr)

    with terminal() as shown:
        crew.run.call(talk).get(WAIT)
        eventually(lambda: shown.out().count("\n") >= 3 and shown.err().count("\n") >= 3)
    assert sorted(shown.out().splitlines()) == [f"[crew {n}] loss {n}" for n in range(3)]
    assert sorted(shown.err().splitlines()) == [f"[crew {n}] careful {n}" for n in range(3)]


@pytest.mark.parametrize("end", ["\n", ""], ids=["line", "unfinished line"])
def test_output_shows_while_the_endpoint_still_runs(first, tmp_path, end):
    def talk_and_wait(gate):
        print("working", end=end)
        eventually(gate.exists)
        print("done")

    with terminal() as shown:
        call = first.run.call_one(talk_and_wait, tmp_path / "gate")
        eventually(lambda: shown.out() == f"[crew 0] working{end}")
        assert not call.done()
        (tmp_path / "gate").touch()
        eventually(lambda: shown.out().endswith("done\n"))
    assert shown.out().count("[crew 0]") == 1 + len(end)


def test_another_rank_does_not_continue_an_unfinished_line(crew):
    with terminal() as shown:
        crew.slice(gpus=0).run.call_one(write, b"loading").get(WAIT)
        eventually(shown.out)
        crew.slice(gpus=1).run.call_one(print, "ready").get(WAIT)
        eventually(lambda: shown.out().endswith("ready\n"))
        crew.slice(gpus=0).run.call_one(write, b"\nloaded\n").get(WAIT)
        eventually(lambda: shown.out().endswith("loaded\n"))
    assert shown.out() == "[crew 0] loading\n[crew 1] ready\n[crew 0] loaded\n"


def test_no_line_of_many_ranks_is_lost_merged_or_reordered(crew):
    lines = [f"step {step // 2}" for step in range(3000)]

    def talk():
        for line in lines:
            write(f"{line}\n".encode())

    with terminal() as shown:
        crew.run.call(talk).get(WAIT)
        eventually(lambda: shown.out().count("\n") >= 3 * len(lines))
    for tag in ("[crew 0] ", "[crew 1] ", "[crew 2] "):
        said = [line for line in shown.out().splitlines() if line.startswith(tag)]
        assert said == [tag + line for line in lines]


def test_output_of_c_code_and_of_a_subprocess_shows(first):
    def talk():
        libc = ctypes.CDLL(None)
        libc.puts(b"from C")
        libc.fflush(None)
        subprocess.run(["echo", "from a child"], check=True)

    assert shown_after(first, talk) == ["[crew 0] from C", "[crew 0] from a child"]


def test_character_that_is_split_between_writes_stays_whole(first):
    data = "5 µs\n".encode()
    with terminal() as shown:
        first.run.call_one(write, data[:3]).get(WAIT)
        eventually(shown.out)
        first.run.call_one(write, data[3:]).get(WAIT)
        eventually(lambda: shown.out().endswith("\n"))
    assert shown.out() == "[crew 0] 5 µs\n"


@pytest.mark.parametrize(
    "data, text",
    [
        pytest.param(b"\xc3\x28 \xff ok", "\ufffd( \ufffd ok", id="not UTF-8"),
        pytest.param(b"\r0%\r50%\r100%", "\r0%\r50%\r100%", id="progress bar"),
        pytest.param(b"a\0b", "a\0b", id="NUL"),
        pytest.param(b"x" * 10_000_000, "x" * 10_000_000, id="10 MB"),
    ],
)
def test_awkward_line_shows_and_so_does_the_next(first, data, text):
    (line,) = shown_after(first, write, data + b"\n")
    is_intact = line == f"[crew 0] {text}"
    assert is_intact, line[:100]


def test_terminal_with_a_narrow_encoding_gets_what_it_can_show(first):
    narrow = io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(narrow):
        first.run.call_one(write, "5 µs\n".encode()).get(WAIT)
        assert eventually(narrow.buffer.getvalue) == b"[crew 0] 5 ?s\n"


def test_proc_that_closes_its_output_lives_on(new_procs):
    runner = new_procs().spawn("runner", Runner)
    runner.run.call_one(os.closerange, 1, 3).get(WAIT)
    assert runner.run.call_one(len, "abc").get(WAIT) == 3


def test_unfinished_last_lines_show_after_an_exit_and_after_a_crash(run):
    script = run("""
        def sign_off():
            print("last words of", current_rank().rank, end="")
            if current_rank().rank == 1:
                die()

        mesh_client.unhandled_fault_hook = lambda failure: None
        start_runners(2).run.call_settled(sign_off).get()
    """)
    assert sorted(script.succeed()) == [f"[runners {n}] last words of {n}" for n in range(2)]


def test_all_that_is_written_up_to_the_exit_shows(run):
    script = run("""
        import atexit, ctypes

        def talk():
            atexit.register(print, "at exit")
            print(*range(50_000), sep="\\n")
            ctypes.CDLL(None).puts(b"buffered by C")

        start_runners().run.broadcast(talk)
    """)
    said = [line.removeprefix("[runners 0] ") for line in script.succeed()]
    assert said[:-2] == [str(number) for number in range(50_000)]
    assert sorted(said[-2:]) == ["at exit", "buffered by C"]


def test_terminal_that_takes_nothing_delays_no_call(run):
    script = run("""
        reader, writer = os.pipe()
        sys.stdout = open(writer, "w")
        runners = start_runners()
        for _ in range(20):
            runners.run.call_one(print, "x" * 100_000).get()
        with open(reader) as pipe:
            lengths = {len(pipe.readline()) for _ in range(20)}
        sys.stdout = sys.__stdout__
        say(*lengths)
    """)
    assert script.succeed() == [str(len("[runners 0] \n") + 100_000)]


def test_incomplete_character_at_the_very_end_shows(run):
    script = run(r"""
        start_runners().run.call_one(os.write, 1, b"5 \xe2\x82").get()
    """)
    assert script.succeed() == ["[runners 0] 5 \ufffd"]


def test_burst_of_short_lines_waits_for_a_terminal_that_is_blocked_at_the_exit(run):
    script = run("""
        import time
        import mesh_client.controller.printer

        class Clock:
            hours = 0

            def monotonic(self):
                now = 3600 * self.hours
                if threading.current_thread() is threading.main_thread():
                    finishing.set()
                return now

        class Blocked:
            def write(self, text):
                if not blocked.is_set():
                    blocked.set()
                    finishing.wait()
                    clock.hours += 1
                    time.sleep(0.3)  # An exit that gave up on the terminal would do so now.
                sys.__stdout__.write(text)

            def flush(self):
                sys.__stdout__.flush()

        blocked, finishing, sys.stdout = threading.Event(), threading.Event(), Blocked()
        mesh_client.controller.printer.time = clock = Clock()
        runners = start_runners()
        runners.run.call_one(lambda: [print(number) for number in range(100_000)] and 0).get()
        blocked.wait()
        mesh_client.shutdown_context().get()
        os._exit(0)
    """)
    assert script.succeed() == [f"[runners 0] {number}" for number in range(100_000)]


def test_flood_is_counted_and_displaces_no_last_words(run):
    script = run("""
        def flood():
            for _ in range(1500):
                sys.stdout.write(("x" * 999 + "\\n") * 100)
            print("last words of the flooder", end="")
            die()

        class Blocked:
            def write(self, text):
                opened.wait()
                counts.append(text.count("x\\n"))
                if "words" in text:  # Their newline may come in a write of its own.
                    print(text[-40:], file=sys.__stdout__)

            def flush(self):
                pass

        mesh_client.unhandled_fault_hook = lambda failure: None
        opened, counts, sys.stdout = threading.Event(), [], Blocked()
        runners = start_runners(2)
        runners.slice(gpus=1).run.call_one(print, "y" * 10_000_000).get()
        runners.slice(gpus=1).run.call_one(print, "quiet words").get()
        runners.slice(gpus=0).run.call_settled(flood).get()
        opened.set()
        mesh_client.shutdown_context().get()
        sys.stdout = sys.__stdout__
        say(sum(counts))
    """)
    assert script.wait() == 0
    notices = [line.split(maxsplit=3) for line in script.complaints.splitlines()]
    assert {rest for _, _, _, rest in notices} == {"lines of runners 0"}
    skipped = sum(int(count) for _, _, count, _ in notices)
    assert skipped + int(script.stdout.split()[-1]) == 150_000
    assert "quiet words\n" in script.stdout
    assert "last words of the flooder\n" in script.stdout
