"""A short `make chaos` and a short `make soak`, and both again with bugs planted in the product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from chaos import plan
from support.network import require_namespaces

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def command(tmp_path):
    require_namespaces()
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]

    def command(module, options):
        return subprocess.run(
            [sys.executable, "-m", module, *shlex.split(options), "--keep", tmp_path / "records"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
            capture_output=True,
            text=True,
        )

    return command


def test_every_promise_is_kept_under_every_kind_of_fault(command):
    done = command("chaos", "--seed 0 --faults 20 --endings return")
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert "\n20 faults" in done.stdout
    assert not re.search(r"[:,] 0 (?!violations)", done.stdout), "something never happened"


def test_a_signal_to_every_process_loses_no_work_in_silence(command):
    endings = "'sigterm to all' 'handled sigterm to all'"
    done = command("chaos", f"--seed 0 --faults 2 --per-job 1 --only freeze --endings {endings}")
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert done.stdout.count("sigterm to all: 0 violations") == 2


def test_training_loses_a_host_and_its_replacement_and_no_state_is_torn(command):
    done = command("chaos", "--seed 0 --faults 0 --host-faults 1")
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert "1 kill host and its replacement" in done.stdout
    assert not re.search(r"[:,] 0 (?!violations)", done.stdout), "something never happened"


def test_planted_bugs_are_caught_with_the_seed_and_the_history(command, tmp_path):
    bugs = "forget_to_resend resend_twice resend_backwards refuse_transfers accept_any_token"
    bugs += " stop_too_soon drop_in_silence"
    done = command("chaos", f"--seed 1 --faults 1 --only with --endings raise --plant {bugs}")
    assert done.returncode == 1
    for violation in (
        r"answers: broadcast \d+ of \d+ never ran on rank 2",
        r"order: rank 4 ran message \d+ of \d+ 2 times",
        r"order: rank 0 ran message \d+ of \d+ after \d+",
        r"answers: no fault explains that \S+ got BufferLostError.*not even dialled",
        r"pickles: \d+ opened a stranger's pickle",
        r"endings: 'with' (refused a parcel that was passed on|left \d of carry\(\) undone)",
        r"endings: 'raise' left \d of carry\(\) undone on rank \d of 'couriers', and named 0",
    ):
        assert re.search(f"seed 1, {violation}", done.stderr), done.stderr
    assert str(tmp_path / "records") in done.stderr and (tmp_path / "records/0.jsonl").exists()


def test_a_soak_finds_a_planted_leak_and_no_other(command):
    # The patience outlasts the 10 s for which a proc keeps a broken link, or an idle segment.
    done = command(
        "chaos.soak", "--calls 10000 --cycles 40 --patience 13 --plant keep_dead_proc_links"
    )
    *found, _ = done.stderr.splitlines()
    assert done.returncode == 1
    assert {line.partition(":")[0] for line in found} == {"agent 1"}, done.stderr
    assert "agent 1: 10 more of ProcLink" in found


def test_a_seed_fixes_the_plan_and_a_long_one_has_every_ending():
    jobs = plan.jobs(7, 1050)
    assert jobs == plan.jobs(7, 1050) != plan.jobs(8, 1050)
    assert sum(len(job.faults) for job in jobs) == 1050
    assert {job.ending for job in jobs} == set(plan.ENDINGS)
    assert {job.torch for job in jobs} == {True, False}
