"""`LocalJob` and `ProcessJob`, and how jobs are saved and found again."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from mesh_client import StoppedError, SupervisionError, this_host
from mesh_client.job import LocalJob, ProcessJob, job_load
from support import WAIT, Runner, eventually, is_alive, values


def agents_of(pid=None):
    children = psutil.Process(pid).children()
    return [each for each in children if is_alive(each.pid) and "--until-eof" in each.cmdline()]


@pytest.fixture
def new_job(faults):
    made = []

    def new_job(*args, **kwargs):
        made.append(ProcessJob(*args, **kwargs))
        return made[-1]

    yield new_job
    for each in made:
        each.kill()
    assert agents_of() == []


def test_a_local_job_gives_this_host_under_each_name(job):
    local = LocalJob(hosts=("front", "back"))
    assert not local.active
    state = local.state(cached_path=None)
    assert local.active
    assert state.front == state.back == LocalJob().state().hosts == this_host()
    with pytest.raises(AttributeError, match=r"'side'.*'front', 'back'"):
        _ = state.side
    local.kill()
    assert not local.active


@pytest.mark.parametrize(
    ("error", "match", "attempt"),
    [
        (TypeError, "in a list", lambda: LocalJob("front")),
        (TypeError, "must be a string", lambda: LocalJob([1])),
        (TypeError, "map names to sizes", lambda: ProcessJob(2)),
        (ValueError, "at least one", lambda: ProcessJob({})),
        (ValueError, "'farm' needs a positive number", lambda: ProcessJob({"farm": 0})),
        (TypeError, "must be strings", lambda: ProcessJob({"farm": 1}, env={"A": 1})),
        (ValueError, "lease must be", lambda: ProcessJob({"farm": 1}, lease=0)),
    ],
)
def test_bad_arguments_are_refused(error, match, attempt):
    with pytest.raises(error, match=match):
        attempt()


def test_a_job_that_is_sent_gives_the_same_hosts_and_outlives_the_receiver(new_job, new_procs):
    farm = new_job({"fields": 2})
    farm.apply()

    def work(copy):
        copy._is_running = lambda: False  # As on a machine that cannot see the agents.
        fields = copy.state(cached_path=None).fields
        return fields, values(fields.spawn_procs().spawn("hands", Runner).run.call(this_host))

    for _ in range(2):  # Before and after the script's own `state`.
        procs = new_procs()
        fields, used = procs.spawn("foreman", Runner).run.call_one(work, farm).get(WAIT)
        procs.stop().get(WAIT)
        assert (fields, len(set(used))) == (farm.state().fields, 2)
        assert (farm.active, len(agents_of())) == (True, 2)


def test_a_process_job_has_an_agent_for_each_host(new_job, faults, tmp_path, monkeypatch):
    (tmp_path / "crops.py").write_text("BEST = 'rye'\n")
    monkeypatch.syspath_prepend(tmp_path)
    farm = new_job({"fields": 2, "barn": 1}, env={"CROP": "barley"})
    assert not farm.active
    state = farm.state()
    assert (farm.active, len(agents_of())) == (True, 3)
    assert (state.fields.sizes, state.barn.sizes) == ({"hosts": 2}, {"hosts": 1})
    assert farm.state().fields == state.fields

    hands = state.fields.spawn_procs({"slot": 2}).spawn("hands", Runner)
    keeper = state.barn.spawn_procs().spawn("keeper", Runner)
    assert values(hands.run.call(os.getenv, "CROP")) == ["barley"] * 4
    assert values(hands.run.call(lambda: __import__("crops").BEST)) == ["rye"] * 4
    assert len({*values(hands.run.call(this_host)), *values(keeper.run.call(this_host))}) == 3
    pids = keeper.run.call_one(lambda: values(hands.run.call(os.getpid))).get(WAIT)
    assert len(set(pids)) == 4

    farm.kill()
    assert (farm.active, agents_of(), any(map(is_alive, pids))) == (False, [], False)
    with pytest.raises(StoppedError):
        hands.run.call(os.getpid).get(WAIT)
    assert faults == []


def test_agents_have_their_own_sessions_and_keep_no_secret_on_disk(new_job):
    new_job({"farm": 1}).apply()
    (agent,) = agents_of()
    command = agent.cmdline()
    assert os.getsid(agent.pid) == agent.pid
    assert not Path(command[command.index("--credentials") + 1]).exists()


def test_shutdown_ends_a_job_and_it_can_be_applied_again(new_job):
    farm = new_job({"farm": 1})
    for _ in range(2):
        hosts = farm.state().farm
        pid = hosts.spawn_procs().spawn("runner", Runner).run.call_one(os.getpid).get(WAIT)
        hosts.shutdown().get(WAIT)
        eventually(lambda: not farm.active)
        assert not is_alive(pid)
        with pytest.raises(RuntimeError, match="shut down"):
            hosts.spawn_procs()


def test_a_killed_agent_is_lost_after_the_jobs_lease(new_job, faults):
    runner = new_job({"farm": 1}, lease=2).state().farm.spawn_procs().spawn("runner", Runner)
    runner.get(WAIT)
    agents_of()[0].kill()
    with pytest.raises(SupervisionError, match="was lost"):
        runner.run.call_one(signal.pause).get(20)
    eventually(lambda: faults)


def test_a_program_goes_on_with_the_healthy_hosts_and_state_replaces_the_rest(new_job):
    farm = new_job({"fields": 3})
    fields = farm.state().fields
    north, middle, south = (each.name for each in fields.resources().get(WAIT).values())
    assert fields.healthy() == fields
    assert fields.select(lambda host: host.name != middle) == fields.select([0, 2])
    for ranks, error in ([3], IndexError), ([1, 1], ValueError), ([], ValueError), (1, TypeError):
        with pytest.raises(error):
            fields.select(ranks)
    hands = fields.select([2, 0]).spawn_procs({"slot": 2}).spawn("hands", Runner)
    assert hands.sizes == {"hosts": 2, "slot": 2}
    seen = values(hands.run.call(lambda: this_host().resources().get().values()[0].name))
    assert seen == [south, south, north, north]

    os.kill(lost := farm._record["agents"][1]["pid"], signal.SIGKILL)
    eventually(lambda: not is_alive(lost) and fields.healthy() == fields.select([0, 2]))
    assert fields.select(lambda host: True) == fields.healthy()
    with pytest.raises(ConnectionError, match=r"none of the hosts is healthy: .* was lost"):
        fields.slice(hosts=1).healthy()
    assert farm.active
    whole = farm.state().fields
    assert whole.select([0, 2]) == fields.healthy()
    assert len(set(values(whole.spawn_procs().spawn("all", Runner).run.call(this_host)))) == 3
    assert values(hands.run.call(int)) == [0] * 4


def test_an_agent_that_cannot_start_is_an_error_and_leaves_nothing(new_job, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "false")
    farm = new_job({"farm": 2})
    with pytest.raises(RuntimeError, match="exited with code 1"):
        farm.apply()
    assert (farm.active, os.listdir(tmp_path)) == (False, [])


def test_a_dropped_job_lasts_through_the_cleanup_at_exit(run):
    script = run(
        """
        import gc, pathlib
        from mesh_client.job import ProcessJob

        class Tidy(Actor):
            def __cleanup__(self, error):
                pathlib.Path(self.path).touch()

            @endpoint
            def remember(self, path):
                self.path = path
                return mesh_client.__file__

        hosts = ProcessJob({"farm": 1}).state().farm
        gc.collect()
        tidy = hosts.spawn_procs().spawn("tidy", Tidy)
        say(tidy.remember.call_one("tidied").get() == mesh_client.__file__)
        say(os.path.abspath("tidied"))
        """,
        options=["-W", "error"],
    )
    same_copy, sign = script.succeed()
    assert (same_copy, Path(sign).exists()) == ("True", True)


def test_agents_end_with_a_killed_script_whose_fork_lives_on(run):
    script = run(
        """
        from mesh_client.job import ProcessJob

        ProcessJob({"farm": 2}).state().farm.spawn_procs().get()
        if not os.fork():
            say("forked")
            os.read(0, 1)
            os._exit(0)
        hang()
        """
    )
    script.expect("forked")
    agents = agents_of(script.process.pid)
    everyone = [each.pid for agent in agents for each in [agent, *agent.children(recursive=True)]]
    assert len(agents) == 2
    script.process.kill()
    eventually(lambda: not any(map(is_alive, everyone)))
    script.enter()


class Kept(ProcessJob):
    """Saved by default, as a cluster's job is."""

    kind = "kept"
    _saved_by_default = True


def pids_in(path):
    return [agent["pid"] for agent in json.loads(Path(path).read_text())["record"]["agents"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for path in tmp_path.glob(".mesh/*.json"):
        job_load(path).kill()


def test_the_next_run_reattaches_to_a_saved_job(run, tmp_path):
    source = """
        from mesh_client.job import ProcessJob

        job = ProcessJob({"farm": 1}, lease=int(sys.argv[2]))
        runner = job.state(sys.argv[1]).farm.spawn_procs().spawn("runner", Runner)
        say(runner.run.call_one(os.getenv, "RUN").get())
        """
    path = tmp_path / "job.json"
    assert run(source, path, 30, env={"RUN": "first"}).succeed() == ["first"]
    assert run(source, path, 40, env={"RUN": "second"}).succeed() == ["first"]
    assert path.stat().st_mode & 0o777 == 0o600
    job_load(path).kill()
    assert not path.exists()


def test_scripts_that_start_together_share_one_job(run, tmp_path):
    source = """
        from mesh_client.job import ProcessJob

        job = ProcessJob({"farm": 1})
        job.apply(sys.argv[1])
        say(job._addresses())
        """
    first, second = [run(source, tmp_path / "job.json") for _ in range(2)]
    assert first.succeed() == second.succeed()
    job_load(tmp_path / "job.json").kill()


def test_a_job_that_has_changed_or_ended_is_replaced(project, capsys):
    path = project / ".mesh" / "job.json"
    first = ProcessJob({"farm": 1})
    first.apply(path)
    (old,) = pids_in(path)
    ProcessJob({"farm": 1}, env={"CROP": "rye"}).apply(path)
    assert "has changed" in capsys.readouterr().err
    assert not is_alive(old)

    first.kill()
    (changed,) = pids_in(path)
    os.kill(changed, signal.SIGKILL)
    eventually(lambda: not is_alive(changed))
    ProcessJob({"farm": 1}, env={"CROP": "rye"}).apply(path)
    assert "has ended" in capsys.readouterr().err
    assert job_load(path).active


def test_the_next_run_replaces_only_the_agent_that_has_ended(job, project):
    (first := Kept({"fields": 1, "barn": 1})).apply()
    kept, lost = pids_in(path := first._path)
    os.kill(lost, signal.SIGKILL)
    eventually(lambda: not is_alive(lost))
    (second := Kept({"fields": 1, "barn": 1})).state().barn.get(WAIT)
    assert pids_in(path)[0] == kept
    assert is_alive(new := pids_in(path)[1])
    first.kill()  # It has not heard of the new agent.
    assert not any(map(is_alive, (kept, new)))
    second.kill()


def test_different_jobs_have_different_files_that_git_ignores(project, capsys):
    fields, barn = Kept({"fields": 1}), Kept({"barn": 1})
    fields.apply()
    (path,) = project.glob(".mesh/*.json")
    barn.apply()
    assert f"job_load({str(path)!r}).kill()" in capsys.readouterr().err
    assert fields.active and barn.active
    assert (project / ".mesh" / ".gitignore").read_text() == "*\n"
    fields.kill()
    barn.kill()
    assert os.listdir(".mesh") == [".gitignore"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_wait_kills_the_job(project, monkeypatch, error):
    def interrupt():
        raise error

    farm = Kept({"farm": 1})
    farm.apply()
    (pid,) = pids_in(*project.glob(".mesh/*.json"))
    monkeypatch.setattr(farm, "_addresses", interrupt)
    with pytest.raises(error):
        farm.state()
    assert (is_alive(pid), os.listdir(".mesh")) == (False, [".gitignore"])


def test_an_unsaved_job_writes_nothing_until_it_is_dumped(new_job, project):
    farm = new_job({"farm": 1})
    hosts = farm.state().farm
    assert os.listdir() == []
    with pytest.raises(ValueError, match="applied with cached_path=None"):
        farm.state("job.json")
    farm.dump("job.json")
    assert job_load("job.json").state().farm == hosts


def test_a_job_can_be_dumped_before_it_is_applied(job, project):
    LocalJob(["front"]).dump("job.json")
    loaded = job_load("job.json")
    assert not loaded.active
    assert loaded.state().front == this_host()


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        ("", "Expecting value"),
        ("[]", "format is None"),
        ({"version": 3}, "format is 3, and this release reads 1 and 2"),
        ({"kind": "cloud"}, "kind 'cloud'"),
        ({"spec": 3}, "'spec' is missing or is not a dict"),
        ({"spec": {"colour": 1}}, "colour"),
        ({"record": {}, "addresses": {"farm": []}}, "do not fit"),
        ({"addresses": {"farm": ["nowhere"]}}, "not an address"),
        ({"credentials": {"version": 1}}, "'token' is missing"),
        ({"directory": "photos"}, "not a job's directory"),
        ({"record": {}}, "KeyError.*agents"),
    ],
)
def test_a_damaged_or_newer_file_is_an_error_and_is_kept(tmp_path, damage, match):
    path, farm = tmp_path / "job.json", ProcessJob({"farm": 1})
    farm.dump(path)
    text = damage if isinstance(damage, str) else json.dumps(json.loads(path.read_text()) | damage)
    path.write_text(text)
    with pytest.raises(ValueError, match=f"job.json: .*{match}"):
        farm.state(path)
    assert path.read_text() == text
