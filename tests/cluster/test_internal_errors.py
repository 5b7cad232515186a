"""A bug that is planted in a host agent or a coordinator fails the job, with its traceback."""

import os
import textwrap

import pytest

from support import eventually
from support.loopback_agents import reserved_address

PLANT = """
import asyncio, importlib, os, sys

def planted_bug(*_):
    raise ValueError("planted")

def in_a_callback(*_):
    asyncio.get_running_loop().call_soon(planted_bug)

def plant(place, bug, trigger):
    module, owner, name = place.rsplit(".", 2)
    owner = getattr(importlib.import_module("mesh_server." + module), owner)
    sound = getattr(owner, name)
    setattr(owner, name, lambda *args: (bug if os.path.exists(trigger) else sound)(*args))
"""
SCRIPT = """
    import pathlib
    hosts = mesh_client.attach_to_workers(workers=[sys.argv[1]], lease=600)
    runner = hosts.spawn_procs().spawn("runner", Runner)
    say(runner.run.call_one(str, "sound").get())
    if sys.argv[2:]:
        pathlib.Path(sys.argv[2]).touch()
        runner.run.call_one(print, "output").get()
        hosts.spawn_procs().get()
        hang()
"""


def start_host_agent(run, address, planting=""):
    serve = "mesh_client.run_worker_loop_forever(address=sys.argv[1])"
    return run(f"{PLANT}\n{planting}\n{serve}", address)


@pytest.mark.parametrize(
    ("place", "bug"),
    [
        ("host.network.relay.Relay.expect", "planted_bug"),
        ("host.network.relay.Relay.deliver", "planted_bug"),
        ("host.network.relay.Relay.deliver", "in_a_callback"),
        ("transport.grpc.link.Packer.fill", "planted_bug"),
        ("host.logs.log_files.LogFiles._store", "planted_bug"),
    ],
    ids=["command", "frame", "callback", "writer", "task"],
)
def test_a_host_agents_bug_is_reported_as_such_and_ends_only_the_session(run, tmp_path, place, bug):
    trigger = tmp_path / "trigger"
    with reserved_address() as address:
        agent = start_host_agent(run, address, f"plant({place!r}, {bug}, {str(trigger)!r})")
        script = run(SCRIPT, address, trigger)
        assert script.wait() == 1
        assert "internal error of actormesh in its host agent" in script.stderr
        assert "malformed" not in script.stderr
        for process in (script, agent):
            assert "in planted_bug" in process.stderr
        eventually(lambda: not agent.children())
        trigger.unlink()
        assert run(SCRIPT, address).succeed() == ["sound"]
        agent.process.terminate()
        assert agent.wait() == 0


@pytest.mark.parametrize(
    ("place", "bug"),
    [
        ("coordinator.job.Job.on_host_event", "planted_bug"),
        ("host.network.relay.Relay.deliver", "planted_bug"),
        ("host.network.relay.Relay.deliver", "in_a_callback"),
    ],
    ids=["event", "frame", "callback"],
)
def test_a_coordinators_bug_fails_the_script_and_blames_no_host(run, tmp_path, place, bug):
    trigger = tmp_path / "trigger"
    planting = f"""
        if "mesh_server.coordinator.boot" in " ".join(sys.orig_argv):
            plant({place!r}, {bug}, {str(trigger)!r})
    """
    (tmp_path / "sitecustomize.py").write_text(PLANT + textwrap.dedent(planting))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("PYTHONPATH")]))
    with reserved_address() as address:
        agent = start_host_agent(run, address)
        script = run(SCRIPT, address, trigger, env={"PYTHONPATH": path})
        assert script.wait() == 1
        assert "internal error in the job's coordinator" in script.stderr
        assert "in planted_bug" in script.stderr and "was lost" not in script.stderr
        eventually(lambda: not agent.children())
        agent.process.terminate()
        assert agent.succeed() == []
