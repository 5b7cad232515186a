"""The forms of address that a host agent listens on, beyond a plain TCP port."""

import contextlib
import os
import socket
import stat
import subprocess

import pytest

from mesh_client import SupervisionError, attach_to_workers
from mesh_server.model.address import Address
from mesh_server.transport.grpc.certificates import new_credentials
from support import MESH, WAIT, Runner, values
from support.loopback_agents import Agent


def refusal(listen, **options):
    command = [*MESH, "host", "--listen", listen, "--until-eof"]
    result = subprocess.run(command, input="", capture_output=True, text=True, **options)
    assert result.returncode == 1
    return result.stderr


def test_hosts_at_every_form_of_address_call_each_other(job, tmp_path_factory):
    path = tmp_path_factory.mktemp("ipc") / "an agent 100%41?"
    with contextlib.ExitStack() as stack:
        held = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        agents = [
            stack.enter_context(Agent("file", f"ipc://{path}")),
            stack.enter_context(Agent("pair", "tcp://localhost:0@tcp://127.0.0.1:0")),
            stack.enter_context(Agent("fd", f"localhost:fd{held.fileno()}", [held.fileno()])),
        ]
        file, pair, inherited = (agent.address for agent in agents)
        assert (file, inherited) == (f"ipc://{path}", f"localhost:{held.getsockname()[1]}")
        assert Address.parse(pair).host == "localhost"
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
        assert "it is in use" in refusal(file)

        hosts = attach_to_workers(workers=[file, f"{pair}@0.0.0.0:1", inherited])
        runners = hosts.spawn_procs().spawn("runners", Runner)
        first = runners.slice(hosts=0)
        assert values(runners.run.call(os.getenv, "AGENT")) == ["file", "pair", "fd"]
        ask_first = lambda: first.run.call_one(os.getenv, "AGENT").get(WAIT)  # noqa: E731
        assert runners.slice(hosts=2).run.call_one(ask_first).get(WAIT) == "file"
        hosts.shutdown().get(WAIT)
    assert not path.exists()


def test_a_killed_agent_is_lost_and_its_socket_file_can_be_used_again(faults, tmp_path_factory):
    address = f"ipc://{tmp_path_factory.mktemp('ipc') / 'agent'}"
    with Agent("first", address) as agent:
        hosts = attach_to_workers(workers=[agent.address], lease=3600)
        procs = hosts.spawn_procs(on_failure=lambda _: True)
        runner = procs.spawn("runner", Runner)
        runner.initialized.get(WAIT)
        agent.process.kill()
        agent.process.wait()
        with pytest.raises(SupervisionError):
            runner.run.call_one(os.getpid).get(WAIT)
    with Agent("second", address) as agent:
        assert agent.address == address
        procs.respawn().get(WAIT)
        assert runner.run.call_one(os.getenv, "AGENT").get(WAIT) == "second"
        hosts.stop().get(WAIT)


def test_an_abstract_socket_needs_credentials(job, tmp_path):
    address = f"ipc://@agent-{os.urandom(8).hex()}"
    assert "could run code here" in refusal(address)
    new_credentials().save(tmp_path)
    with Agent("abstract", address, options=["--credentials", tmp_path]) as agent:
        hosts = attach_to_workers(workers=[agent.address], ca=tmp_path)
        runner = hosts.spawn_procs().spawn("runner", Runner)
        assert runner.run.call_one(os.getenv, "AGENT").get(WAIT) == "abstract"
        hosts.stop().get(WAIT)


def test_a_descriptor_must_be_a_bound_tcp_socket():
    assert "descriptor 900: Bad file descriptor" in refusal("localhost:fd900")
    with socket.socket() as unbound:
        listen = f"localhost:fd{unbound.fileno()}"
        assert "not a bound TCP socket" in refusal(listen, pass_fds=[unbound.fileno()])


@pytest.mark.parametrize(
    "text", ["ipc://", "ipc://@", "ipc:///" + "x" * 107, "a:1@", "a:1@b:2@c:3"]
)
def test_a_malformed_address_is_named(text):
    with pytest.raises(ValueError, match="is not an address"):
        Address.parse(text)
