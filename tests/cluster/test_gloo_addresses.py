"""Gloo on machines whose own names resolve to 127.0.1.1, as Debian sets them up."""

import contextlib
import sys

import pytest

from mesh_server.transport.grpc.certificates import new_credentials
from support import MESH
from support.network import Launcher, Network, address_of, require_namespaces

# Gives the command a host name and an /etc/hosts of its own.
NAMED = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'

SCRIPT = """
import sys, torch, torch.distributed as dist
from mesh_client import Actor, attach_to_workers, endpoint
from mesh_client.spmd import setup_torch_elastic_env
from mesh_client.tensor import fetch_shard

class Rank(Actor):
    @endpoint
    def gather(self):
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        return int(total)

for workers in ("login:7777", "node:7777"), ("node:7777", "127.0.0.1:7777"):
    hosts = attach_to_workers(workers=workers, ca=sys.argv[1])
    procs = hosts.spawn_procs()
    setup_torch_elastic_env(procs)
    with procs.activate():
        total = fetch_shard(torch.ones(1).reduce("hosts")).get()
    print(*procs.spawn("ranks", Rank).gather.call().get().values(), total.item())
    hosts.stop().get()
"""


@pytest.fixture
def stack():
    require_namespaces()
    with contextlib.ExitStack() as stack:
        yield stack


def test_ranks_find_each_other_when_one_is_on_the_scripts_machine(stack, tmp_path):
    network = Network(stack)
    launcher = stack.enter_context(contextlib.closing(Launcher(tmp_path)))
    credentials = new_credentials().save(tmp_path / "credentials").parent
    machines = {"login": network.controller, "node": network.a}
    (tmp_path / "login").write_text(f"127.0.1.1 login\n{network.a.address} node\n")
    (tmp_path / "node").write_text(f"127.0.1.1 node\n{network.controller.address} login\n")

    def start(name, *command):
        named = ["unshare", "--uts", "--mount", "sh", "-c", NAMED, name, tmp_path / name]
        return launcher.start([*named, *command], machines[name])

    agent = [*MESH, "host", "--until-eof", "--listen", "0.0.0.0:7777", "--credentials", credentials]
    for each in [start(name, *agent) for name in machines]:
        address_of(each)
    script = start("login", sys.executable, "-c", SCRIPT, credentials)
    assert script.wait(150) == 0, script.stderr
    assert script.stdout.splitlines() == ["2 2 2.0"] * 2
