"""A history's file: its bounds, pruning, damage, and the file that format version 1 wrote."""

import contextlib
import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mesh_api.v1 import history_pb2 as records
from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.history_pb2 import EndpointTiming, RecordedJob, RecordedMesh, Sample
from mesh_api.v1.logs_pb2 import Writing
from mesh_api.v1.supervision_pb2 import Event
from mesh_client.doctor import diagnose
from mesh_server.devices import usage
from mesh_server.history import bounds, files, timings
from mesh_server.history.batch import Batch
from mesh_server.history.reader import History, HistoryError, list_jobs
from mesh_server.history.writer import Writer, record_exit
from mesh_server.host.capacity import Cgroup

STORED = Path(__file__).with_name("stored") / "history-1.sqlite"
DAY = 86400


def ended(name="job", **fields):
    return RecordedJob(id=name, **{"outcome": records.JOB_OUTCOME_FINISHED, **fields})


@pytest.fixture
def write(state_home, monkeypatch):
    """`write(**records)` adds to a history whose every part may take 64 KiB, and returns it."""
    monkeypatch.setattr(bounds, "BUDGETS", dict.fromkeys(bounds.BUDGETS, 64 << 10))
    monkeypatch.setattr(bounds, "MOST_SAMPLES", 120)
    writer = Writer(files.path_of("job"))

    def write(**parts):
        writer.write(Batch(ended(), **parts))
        return History.of("job")

    return write


def line(rank, text):
    return Writing(mesh=3, mesh_name="procs", ranks=[rank], descriptor=1, text=text)


def test_a_week_keeps_its_failures_and_samples_from_all_of_it(write):
    step, failed_at = 120, 2 * DAY + 60
    for start in range(0, 7 * DAY, 10 * step):
        times = range(start, start + 10 * step, step)
        happened = [Event(kind=events.EVENT_KIND_READY, time=each) for each in times]
        if start == 2 * DAY:
            happened.append(Event(kind=events.EVENT_KIND_FAILED, time=failed_at))
        history = write(samples=[Sample(time=each + 1) for each in times], events=happened)
    kept = [sample.time for sample in history.samples()]
    assert len(kept) <= 120
    assert kept[0] == 1 and kept[-20:] == list(range(7 * DAY + 1 - 20 * step, 7 * DAY, step))
    assert max(b - a for a, b in itertools.pairwise(kept)) < DAY / 2
    assert failed_at - 59 in kept
    happened = [event for _, event in history.events()]
    assert happened[0].time == failed_at and happened[-1].time == 7 * DAY - step
    assert history.path.stat().st_size < 200 << 10


def test_endless_failures_lose_their_middle(write):
    for number in range(200):
        failure = {"casualties": [{"detail": "x" * 1000}]}
        history = write(events=[Event(kind=events.EVENT_KIND_FAILED, time=number, failure=failure)])
    kept = [event.time for _, event in history.events()]
    assert len(kept) < 64 and kept[:10] == list(range(10)) and kept[-10:] == list(range(190, 200))


def test_a_flood_displaces_only_itself_and_says_how_much_is_missing(write):
    write(output=[line(0, "precious\n")])
    for start in range(0, 10_000, 100):
        text = [line(1, f"{n}\n{n + 1}\n") for n in range(start, start + 100, 2)]
        history = write(output=text)
    assert [each.text for _, each in history.output(ranks=[0])] == ["precious\n"]
    flood = [each for _, each in history.output(ranks=[1])]
    assert flood[0].skipped == int(flood[0].text.split()[0]) > 8000
    assert "".join(each.text for each in flood).split() == list(
        map(str, range(flood[0].skipped, 10_000))
    )


def test_output_of_very_many_ranks_and_very_many_meshes_stay_bounded(write):
    write(meshes=[RecordedMesh(id=1, name="lives on")])
    for start in range(2, 5002, 500):
        numbers = range(start, start + 500)
        meshes = [RecordedMesh(id=n, name="brief", ended=n) for n in numbers]
        history = write(output=[line(n, "hello\n") for n in numbers], meshes=meshes)
    ranks, meshes = [w.ranks[0] for _, w in history.output()], [m.id for m in history.meshes()]
    assert len(ranks) < 1000 and ranks[-1] == 5001
    assert len(meshes) < 1000 and (meshes[0], meshes[-1]) == (1, 5001)


def test_output_is_selected_and_a_reader_that_pauses_holds_no_lock(write, monkeypatch):
    monkeypatch.setitem(bounds.BUDGETS, "output", 1 << 20)
    history = write(output=[line(n % 2, f"Step {n}: 5% 'done'\n") for n in range(5000)])
    reading = history.output()
    first, _ = next(reading)
    write(output=[line(0, "later\n")])
    assert len(list(reading)) == 4999
    chosen = history.output(meshes=[3], ranks=[1], containing="9: 5% 'DONE'", newest=2, after=first)
    assert [each.text[:9] for _, each in chosen] == ["Step 4989", "Step 4999"]
    assert list(history.output(meshes=[4])) == []


def add_job(job, age):
    Writer(files.path_of(job.id)).write(Batch(job))
    os.utime(files.path_of(job.id), (time.time() - age,) * 2)


def running(name, **fields):
    here = {"pid_space": files.pid_space(), "pid": os.getpid()}
    here["pid_started"] = files.start_of(os.getpid())
    return ended(name, outcome=records.JOB_OUTCOME_RUNNING, **here | fields)


@pytest.mark.parametrize("limit", ["KEPT_DAYS", "KEPT_JOBS", "KEPT_BYTES"])
def test_pruning_takes_the_oldest_jobs_and_never_a_live_one(state_home, monkeypatch, limit):
    add_job(ended("new"), 0)
    add_job(ended("old"), 3 * DAY)
    add_job(running("killed", pid_started=1), 3 * DAY)
    add_job(running("frozen"), 3 * DAY)
    add_job(running("far", pid_space="other", updated=time.time() - 3600), 3 * DAY)
    (state_home / "notes.txt").touch()
    values = {"KEPT_DAYS": 2, "KEPT_JOBS": 1, "KEPT_BYTES": files.path_of("new").stat().st_size}
    monkeypatch.setattr(bounds, limit, values[limit])
    bounds.prune(state_home)
    assert sorted(path.stem for path in state_home.iterdir()) == ["far", "frozen", "new", "notes"]


def test_a_job_on_another_machine_runs_while_it_writes(state_home):
    add_job(running("writing", pid_space="other", started=2, updated=time.time()), 0)
    add_job(running("gone", pid_space="other", started=1, updated=time.time() - 3600), 0)
    outcomes = [job.outcome for job in list_jobs()]
    assert outcomes == [records.JOB_OUTCOME_RUNNING, records.JOB_OUTCOME_KILLED]


def test_whoever_waits_for_the_script_records_its_status(state_home):
    add_job(ended(script={"is_ending": True}), 0)
    record_exit("job", 3)
    record_exit("absent", 3)
    [job] = list_jobs()
    assert (job.outcome, job.script.exit_status) == (records.JOB_OUTCOME_FAILED, 3)


def test_a_write_that_a_kill_cut_short_is_undone(write):
    history = write(output=[line(0, "kept\n")])
    source = """if True:
        import os, sqlite3, sys
        db = sqlite3.connect(sys.argv[1])
        db.execute("PRAGMA cache_size = 1")
        db.execute("UPDATE output SET data = randomblob(1000000)")
        os.kill(os.getpid(), 9)
    """
    subprocess.run([sys.executable, "-c", source, history.path])
    assert len(list(history.path.parent.iterdir())) == 2
    assert [each.text for _, each in history.output()] == ["kept\n"]


def test_a_damaged_or_newer_file_is_refused_and_hides_no_other(write, state_home):
    history = write()
    (state_home / "junk.sqlite").write_text("not a database" * 100)
    (state_home / "empty.sqlite").touch()
    add_job(ended("undated", started=1e300), 0)
    add_job(ended("odd", outcome=99), 0)
    with contextlib.closing(
        sqlite3.connect(shutil.copy(history.path, state_home / "new.sqlite"))
    ) as db:
        db.execute("PRAGMA user_version = 2")
    for name, message in {
        "junk": "not a database",
        "empty": "no history",
        "new": "upgrade",
        "undated": "damaged",
        "odd": "damaged",
    }.items():
        with pytest.raises(HistoryError, match=message):
            History.of(name).job()
    assert [job.id for job in list_jobs()] == ["job"]


def test_damage_anywhere_gives_a_clear_error_and_stops_no_pruning(state_home):
    state_home.mkdir()
    whole, chance, refused = STORED.read_bytes(), random.Random(0), 0
    # The schema is at the start, and each table's rows are at the end of its page.
    for end in [*range(3100, 4096, 20), *range(4096, len(whole) + 1, 4096)] * 2:
        start, data = end - chance.randrange(1, 400), bytearray(whole)
        data[start : start + 8] = chance.randbytes(8)[: len(whole) - start]
        (path := files.path_of("damaged")).write_bytes(data)
        list_jobs()
        history = History(path)
        try:
            history.job(), history.procs(), history.actors(), list(history.output())
        except HistoryError:
            refused += 1
        os.utime(path, (0, 0))
        bounds.prune(state_home)
        assert not path.exists()
    assert refused > 50


def test_an_older_job_does_not_pass_for_the_last_if_that_is_damaged(state_home):
    add_job(ended("old"), DAY)
    (path := files.path_of("new")).touch()
    assert History.last().job().id == "old"
    path.write_bytes(STORED.read_bytes()[:5000])
    with pytest.raises(HistoryError, match=r"new\.sqlite"):
        History.last()


def test_format_version_1_still_opens(tmp_path):
    """A job of two ranks wrote the file. Rank 1 was killed and replaced, and the script raised."""
    history = History(Path(shutil.copy(STORED, tmp_path)))
    job = history.job()
    assert (job.outcome, job.script.program) == (records.JOB_OUTCOME_FAILED, "train.py")
    assert [mesh.name for mesh in history.meshes()] == ["controller", "trainers", "trainers"]
    assert [proc.failure for proc in history.procs()] == ["", "", "was killed by SIGKILL", ""]
    assert [each.text for _, each in history.output(ranks=[0], newest=1)] == ["step 29\n"]
    assert history.actors()[0].timings[0].calls == 30
    assert history.samples()[-1].procs[1].memory_bytes > 1 << 20
    assert len(history.status().hosts[0].procs) == 3
    assert [finding.summary for finding in diagnose(history)] == [
        "rank 1 of 'trainers' was killed by SIGKILL",
        "the script raised ValueError: the loss is not finite",
    ]


def test_timings_are_subtracted_and_give_quantiles():
    earlier = EndpointTiming(calls=5, seconds=1, histogram={12: 5})
    later = EndpointTiming(calls=105, errors=1, seconds=4, histogram={12: 104, 32: 1})
    between = timings.subtract(later, earlier)
    assert (between.calls, between.errors, between.seconds) == (100, 1, 3)
    assert 2**-10.5 < timings.quantile(between.histogram, 0.5) < 2**-10
    assert timings.quantile(between.histogram, 1) == 1 and timings.quantile({}, 0.5) == 0


def test_the_memory_left_in_a_cgroup_counts_cached_files_as_free(tmp_path):
    (tmp_path / "membership").write_text("0::/job\n")
    (group := tmp_path / "job").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    (group / "memory.max").write_text("1000\n")
    (group / "memory.current").write_text("900\n")
    (group / "memory.stat").write_text("anon 600\nactive_file 100\ninactive_file 200\n")
    assert Cgroup(tmp_path, tmp_path / "membership").memory_left() == [400]


def test_gpus_are_measured_through_nvml(monkeypatch):
    def handle_of(name, pointer):
        pointer._obj.value = {1: 10, b"GPU-b": 20}.get(name)

    def fill(index, scale):
        return lambda handle, numbers: numbers.__setitem__(index, handle.value * scale)

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetHandleByIndex_v2=handle_of,
        nvmlDeviceGetHandleByUUID=handle_of,
        nvmlDeviceGetUtilizationRates=fill(0, 1),
        nvmlDeviceGetMemoryInfo=fill(2, 1 << 30),
    )
    monkeypatch.setattr(usage.ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(usage, "visible_gpus", lambda: ["1", "GPU-b", "MIG-c"])
    monkeypatch.setattr(usage, "_open", usage._open.__wrapped__)
    measured = [(gpu.percent, gpu.memory_bytes >> 30) for gpu in usage.measure_gpus()]
    assert measured == [(10, 10), (20, 20), (0, 0)]
