"""Logging options, folding, the bounds on a flood, the procs' files and `mesh logs`."""

import asyncio
import contextlib
import json
import logging
import math
import os
import stat
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from integration.test_output import terminal, write
from mesh_api.v1.logs_pb2 import FlushRequest
from mesh_client import attach_to_workers, current_rank, local_proc_mesh
from mesh_client.calls.scope import here
from mesh_server.coordinator.logs import journal
from mesh_server.coordinator.logs.folding import LINES_PER_SECOND, LineFolder
from mesh_server.host.logs import log_files
from mesh_server.host.logs.backlog import Backlog
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.host.logs.output import WINDOW, OutputSender
from mesh_server.model.ids import ProcId
from support import MESH, WAIT, Runner, eventually, fail
from support.fake_world import FakeClock

LOUD, QUIET = ProcId(3, 0), ProcId(3, 1)


def new_folder():
    clock, shown = FakeClock(), []
    return clock, LineFolder(clock, 3, lambda ranks, data, _: shown.append((ranks, data))), shown


def test_identical_lines_fold_after_the_window_and_others_do_not():
    clock, folder, shown = new_folder()
    folder.add(0, b"loss 0.70\nsaved\n")
    folder.add(2, b"loss 0.71\nretry\nretry\nsa")
    folder.add(2, b"ved\n")
    clock.advance(2.9)
    assert shown == []
    clock.advance(0.1)
    assert shown == [
        ((0,), b"loss 0.70\n"),
        ((2,), b"loss 0.71\nretry\nretry\n"),
        ((0, 2), b"saved\n"),
    ]


def test_rest_of_a_line_that_has_been_shown_is_neither_held_nor_folded():
    clock, folder, shown = new_folder()
    folder.add(0, b"not ")
    clock.advance(3)
    folder.add(1, b"done\n")
    folder.add(0, b"done\n")
    assert shown == [((0,), b"not "), ((0,), b"done\n")]


def test_flood_passes_unfolded_after_what_was_held():
    _, folder, shown = new_folder()
    folder.add(0, b"first\n")
    folder.add(0, flood := b"y\n" * LINES_PER_SECOND)
    assert shown == [((0,), b"first\n"), ((0,), flood)]


@given(st.lists(st.tuples(st.integers(0, 3), st.text("ab\n", min_size=1), st.integers(0, 2))))
def test_folding_preserves_the_text_of_every_rank(writes):
    clock, folder, shown = new_folder()
    for rank, text, pause in writes:
        folder.add(rank, text.encode())
        clock.advance(pause)
    clock.advance(3)
    for rank in range(4):
        written = "".join(text for writer, text, _ in writes if writer == rank)
        assert b"".join(data for ranks, data in shown if rank in ranks) == written.encode()


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 900), st.booleans())))
def test_backlog_stays_bounded_and_accounts_for_every_line(steps):
    backlog, taken = Backlog(4000), []
    for source, lines, is_read in steps:
        backlog.add(source, b"line\n" * lines)
        assert backlog.size <= 4000
        taken += backlog.take(1) if is_read else []
    taken += backlog.take_oldest(4000)
    assert backlog.size == 0
    for source in range(3):
        seen = sum(e.data.count(b"\n") + e.skipped for e in taken if e.source == source)
        assert seen == sum(lines for writer, lines, _ in steps if writer == source)


def test_host_without_credit_sends_one_window_and_then_only_last_words(tmp_path):
    events = []

    async def partition():
        sender = OutputSender(LogFiles(tmp_path / "logs", None, fail), events.append)
        for _ in range(1000):
            sender.write(LOUD, 1, b"y" * 65_535 + b"\n")
        sender.write(LOUD, 1, b"last words")
        sender.write(QUIET, 1, b"quiet\n")
        assert sum(event.ByteSize() for event in events) < WINDOW + 70_000
        sender.grant(200_000)
        assert b"quiet\n" in [event.output.data for event in events]
        sender.finish(LOUD)
        await sender.close()

    asyncio.run(partition())
    assert sum(event.ByteSize() for event in events) < 2 * WINDOW
    assert events[-1].output.data.endswith(b"last words\n")
    assert sum(e.output.skipped + e.output.data.count(b"\n") for e in events) == 1002


def test_flush_of_a_host_is_answered_once_and_behind_the_output_that_waits_for_credit(tmp_path):
    events = []

    async def flush():
        sender = OutputSender(LogFiles(tmp_path / "logs", None, fail), events.append)
        sender.write(LOUD, 1, b"y" * WINDOW + b"\n")
        sender.write(QUIET, 1, b"waits\n")
        sender.flush()
        assert len(events) == 1
        sender.grant(WINDOW)
        sender.write(QUIET, 1, b"later\n")
        await sender.close()

    asyncio.run(flush())
    said = [event.output_flushed or event.output.data for event in events[1:]]
    assert said == [b"waits\n", True, b"later\n"]


def test_position_of_a_reader_reaches_its_end_although_writings_were_skipped(monkeypatch):
    monkeypatch.setattr(journal, "BACKLOG_BYTES", 4000)
    reader = journal.Reader()
    for _ in range(100):
        reader.add(journal.Source(3, "loud", (0,), 1), b"line\n", 0)
    reader.close()

    async def read():
        return [writing async for batch in reader.batches() for writing in batch]

    assert len(asyncio.run(read())) < reader.position == reader.end == 100


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan])
def test_flush_names_a_bad_timeout(job, seconds):
    ctx, request = here().ctx, FlushRequest(timeout_seconds=seconds)
    flushing = ctx.start(lambda: ctx.proc.coordinator.logs.Flush(request))
    with pytest.raises(ValueError, match=f"timeout_seconds must be finite .* not {seconds}"):
        flushing.result(WAIT)


def store(files, writes):
    async def write_each():
        for proc, data in writes:
            files.write(proc, data)
            await files.close()

    asyncio.run(write_each())


def test_files_are_capped_and_the_idlest_go_beyond_the_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(log_files, "FILE_BYTES", 4)
    writes = [(QUIET, b"q\n"), *((LOUD, b"%d\n" % number) for number in range(6))]
    store(LogFiles(tmp_path / "logs", 8, fail), writes)
    kept = {path.name: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert kept == {"3.0.0.log.1": "2\n3\n", "3.0.0.log": "4\n5\n"}


def test_full_disk_is_reported_once_and_spares_other_files(tmp_path, caplog):
    files = LogFiles(tmp_path, None, fail)
    files.path(LOUD).symlink_to("/dev/full")
    store(files, [(LOUD, b"a\n"), (LOUD, b"b\n"), (QUIET, b"c\n")])
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert files.path(QUIET).read_text() == "c\n"


def test_files_outlast_the_job_in_the_log_directory_and_are_private(run, tmp_path):
    source = 'start_runners().run.call_one(print, "kept").get()'
    run(source, env={"MESH_LOG_DIR": str(tmp_path / "new" / "logs")}).succeed()
    (path,) = (tmp_path / "new" / "logs").glob("*/*")
    assert path.read_text() == "kept\n"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


@pytest.mark.parametrize(
    "options, error",
    [
        ({"stream_to_client": False, "aggregate_window_sec": 3}, ValueError),
        ({"aggregate_window_sec": -1}, ValueError),
        ({"aggregate_window_sec": float("nan")}, ValueError),
        ({"aggregate_window_sec": "3"}, TypeError),
        ({"level": -1}, ValueError),
        ({"level": "INFO"}, TypeError),
    ],
)
def test_bad_option_is_named(new_procs, options, error):
    with pytest.raises(error, match=list(options)[-1]):
        new_procs().logging_option(**options)


def test_options_of_a_stopped_mesh_are_refused(new_procs):
    procs = new_procs()
    procs.stop("enough").get(WAIT)
    with pytest.raises(RuntimeError, match="enough"):
        procs.logging_option().get(WAIT)


def test_options_of_procs_inside_the_script_leave_its_logging_alone(job):
    before = logging.root.level
    with local_proc_mesh(gpus=1) as procs:
        procs.logging_option(level=logging.DEBUG).get(WAIT)
    assert logging.root.level == before


def talk():
    print("ready")
    print(f"loss 0.7{current_rank().rank}")


def test_window_folds_and_a_crash_ends_it(new_procs, faults):
    procs = new_procs({"gpus": 3}, name="crew")
    asyncio.run(procs.logging_option(aggregate_window_sec=3600))
    crew = procs.spawn("runners", Runner)
    with terminal() as shown:
        crew.run.call(talk).get(WAIT)
        crew.slice(gpus=1).run.broadcast(os._exit, 1)
        eventually(lambda: shown.out().count("\n") == 4 and faults)
    first, *rest = shown.out().splitlines()
    assert (first, sorted(rest)) == (
        "[crew 0-2] ready",
        [f"[crew {n}] loss 0.7{n}" for n in range(3)],
    )


def log_each_level():
    for level in (logging.DEBUG, logging.INFO, logging.ERROR):
        logging.getLogger("app").log(level, "news")


def logged(runner):
    with terminal() as shown:
        runner.run.call_one(log_each_level).get(WAIT)
        runner.run.call_one(os.write, 2, b"end\n").get(WAIT)
        eventually(lambda: shown.err().endswith("end\n"))
    return [line.partition("] ")[2] for line in shown.err().splitlines()[:-1]]


def test_records_at_the_level_show_once_and_basic_config_works(new_procs):
    procs = new_procs()
    runner = procs.spawn("runner", Runner)
    assert logged(runner) == ["INFO:app:news", "ERROR:app:news"]
    procs.logging_option(level=logging.ERROR).get(WAIT)
    assert logged(runner) == ["ERROR:app:news"]
    runner.run.call_one(lambda: logging.basicConfig(level=10, format="%(levelno)d")).get(WAIT)
    assert logged(runner) == ["10", "20", "40"]


def test_options_apply_in_the_order_of_the_calls(new_procs):
    procs = new_procs()
    runner = procs.spawn("runner", Runner)

    def record_levels():
        logging.levels = []
        logging.root.setLevel = logging.levels.append

    runner.run.call_one(record_levels).get(WAIT)
    levels = list(range(100))
    for change in [procs.logging_option(level=level) for level in levels]:
        change.get(WAIT)
    assert runner.run.call_one(lambda: logging.levels).get(WAIT) == levels


def test_replacement_has_the_level_from_its_bootstrap_on(new_procs):
    procs = new_procs(bootstrap=lambda: os.environ.update(SEEN=str(logging.root.level)))
    runner = procs.spawn("runner", Runner)
    procs.logging_option(level=logging.DEBUG).get(WAIT)
    procs.respawn(all=True).get(WAIT)
    assert runner.run.call_one(os.getenv, "SEEN").get(WAIT) == str(logging.DEBUG)


def mesh_logs(procs, *arguments):
    command = [*MESH, "logs", "--job", procs.info.job, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=WAIT, check=False)


def test_output_that_is_not_streamed_is_in_mesh_logs_and_in_the_file(new_procs):
    procs = new_procs({"gpus": 3}, name="muted")
    procs.logging_option(stream_to_client=False).get(WAIT)
    crew = procs.spawn("whisperers", Runner)
    with terminal() as shown:
        crew.run.call(talk).get(WAIT)
        listed = mesh_logs(procs, "whisperers", "--ranks", "1").stdout
    assert (listed, shown.out()) == ("[muted 1] ready\n[muted 1] loss 0.71\n", "")
    lines = mesh_logs(procs, "muted", "--ranks", "1-2", "--json").stdout.splitlines()
    records = {(each["rank"], each["stream"], each["text"]) for each in map(json.loads, lines)}
    assert (len(records), (2, "stdout", "loss 0.72\n") in records) == (4, True)
    file = json.loads(mesh_logs(procs, "muted", "--ranks", "2", "--files", "--json").stdout)
    assert Path(file["path"]).read_text() == "ready\nloss 0.72\n"
    assert "no mesh called 'mute'; it has " in mesh_logs(procs, "mute").stderr
    assert "'2-1' is not a rank" in mesh_logs(procs, "--ranks", "2-1").stderr


def test_options_bursts_and_following_work_through_another_host(job):
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([*MESH, *arguments], **pipes))
            stack.callback(process.terminate)
            return process

        address = start("host", "--listen", "127.0.0.1:0").stdout.readline().split()[-1]
        hosts = attach_to_workers(workers=[address])
        procs = hosts.spawn_procs(name="far")
        runner = procs.spawn("runner", Runner)
        procs.logging_option(level=logging.ERROR).get(WAIT)
        assert logged(runner) == ["ERROR:app:news"]
        follower = start("logs", "far", "-f", "--address", address)
        assert follower.stdout.readline() == "[far 0] ERROR:app:news\n"
        with terminal() as shown:
            runner.run.call_one(write, b"x" * 10_000_000 + b"\n").get(WAIT)
            eventually(lambda: shown.out().endswith("\n"))
        length = len("[far 0] \n") + 10_000_000
        assert len(shown.out()) == length
        assert [len(follower.stdout.readline()) for _ in range(2)][1] == length
        hosts.shutdown().get(WAIT)
