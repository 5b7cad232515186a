"""Signalled processes whose time runs out."""

import signal
import time

import pytest

from support import WAIT
from support.loopback_agents import Agent

KEEPER = """
    class Keeper(Runner):
        def __cleanup__(self, error):
            say("cleaned")
"""


def test_agent_and_coordinator_serve_on_and_then_clean_up(run):
    source = """
    hosts = mesh_client.attach_to_workers(workers=sys.argv[1:]) if sys.argv[1:] else this_host()
    keeper = hosts.spawn_procs().spawn("keeper", Keeper).get()
    say("ready")
    input()
    hang(keeper.run.call_one(str, "served").get())
    """
    with Agent() as agent:
        remote, local = run(KEEPER + source, agent.address), run(KEEPER + source)
        for script in (remote, local):
            script.expect("ready")
        agent.process.terminate()
        local.children()[0].terminate()
        time.sleep(2)
        for script in (remote, local):
            script.enter()
        for script, cause in [(remote, "agent was shut down"), (local, "coordinator got SIGTERM")]:
            assert script.wait(30 + WAIT) == 1
            assert cause in script.stderr
            assert "served" in script.stdout
            assert "cleaned" in script.stdout
        assert agent.process.wait(WAIT) == 0


def test_script_that_swallows_its_exit_still_ends(run):
    source = """
    this_host().spawn_procs().spawn("keeper", Keeper).get()
    try:
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        hang()
    """
    script = run(KEEPER + source)
    assert script.wait() == -signal.SIGTERM
    assert "cleaned" in script.stdout


def test_signal_ends_the_wait_for_work_at_exit(run):
    source = """
    import atexit, time
    procs = this_host().spawn_procs()
    procs.spawn("keeper", Keeper).get()
    procs.spawn("busy", Runner).get().run.broadcast(hang)
    atexit.register(say, "exiting")
    """
    script = run(KEEPER + source)
    script.expect("exiting")
    time.sleep(0.5)
    script.process.terminate()
    assert script.wait() == -signal.SIGTERM
    assert "cleaned" in script.stdout


def test_async_checkpoint_is_finished(run):
    script = run("""
        def save():
            import time, warnings, torch, torch.distributed.checkpoint as dcp

            class SlowWriter(dcp.FileSystemWriter):
                def write_data(self, *args):
                    time.sleep(1)
                    return super().write_data(*args)

            warnings.simplefilter("ignore")
            dcp.async_save({"w": torch.ones(4)}, storage_writer=SlowWriter("saved"), no_dist=True)

        with this_host().spawn_procs() as procs:
            procs.spawn("trainer", Runner).run.call_one(save).get()
        say(os.path.exists("saved/.metadata"))
    """)
    assert script.succeed() == ["True"]


def test_job_that_is_not_saved_outlasts_its_work(run):
    script = run("""
        import time
        from mesh_client.job import ProcessJob

        runner = ProcessJob({"pool": 1}).state().pool.spawn_procs().spawn("runner", Runner)
        runner.run.broadcast(lambda: (time.sleep(11), say("saved")))
    """)
    assert script.wait(11 + WAIT) == 0
    assert "saved" in script.stdout


@pytest.mark.parametrize("restart", [None, "mesh_client.Restart()"])
def test_cleanup_of_a_signalled_proc_can_call_another_host(run, restart):
    script = run(f"""
        from mesh_client.job import ProcessJob

        store = start_runners()

        class Keeper(Runner):
            def __cleanup__(self, error):
                say(*[store.run.call_one(str, word).get() for word in ("first", "second")])

        procs = ProcessJob({{"pool": 1}}).state().pool.spawn_procs(restart={restart})
        procs.spawn("keeper", Keeper).run.call_one(signal.raise_signal, signal.SIGTERM).get()
        hang()
    """)
    script.expect("first second")
    script.process.kill()
