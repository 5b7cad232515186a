"""Machines that are set up otherwise than this one: their resolver, and their operating system."""

import subprocess
import sys

import pytest

from support.loopback_agents import Agent


def test_a_host_is_looked_up_as_the_system_does(run):
    """Like a name from LDAP or NIS, "127.1" is known only to the C library's resolver."""
    source = """
        hosts = mesh_client.attach_to_workers(workers=[f"127.1:{sys.argv[1]}"], timeout=60)
        say(hosts.spawn_procs().spawn("runner", Runner).run.call_one(abs, -1).get())
    """
    with Agent() as agent:
        port = agent.address.rpartition(":")[2]
        assert run(source, port, env={"GRPC_DNS_RESOLVER": None}).succeed() == ["1"]


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_importing_elsewhere_says_that_linux_is_needed(platform):
    source = (
        f"import sys; sys.platform = {platform!r}; sys.modules['fcntl'] = None; import mesh_client"
    )
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert f"ImportError: actormesh needs Linux, and this is {platform}." in done.stderr
