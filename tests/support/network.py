"""Separate hosts on one machine: network namespaces on a bridge, with nftables for faults.

Each namespace is held by a process and has no name, so the machine's own network is never
touched and nothing stays behind.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from support import MESH, WAIT, eventually, is_alive
from support.scripts import Script

_PREAMBLE = """\
import ctypes, os, queue, sys
import mesh_client
from mesh_client import Actor, attach_to_workers, endpoint, this_host

failures = queue.Queue()
mesh_client.unhandled_fault_hook = failures.put

class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

def attach(**options):
    return attach_to_workers(workers=sys.argv[2:], ca=sys.argv[1] or None, **options)

def say(*words):
    print(*words, flush=True)

def pause(*words):
    say(*words)
    input()
"""


def require_namespaces():
    """Skip the test where namespaces cannot be made, or in CI fail it."""
    missing = [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]
    if not missing and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        missing = ["root"]
    if missing:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"network namespaces need {', '.join(missing)}")


class Namespace:
    """A network of its own, with only loopback at first."""

    def __init__(self, address=None):
        self.address = address
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo made; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"made\n"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        self._run(["ip", "-batch", "-"], commands)

    def filter(self, *inbound, outbound=()):
        """Replace the rules for packets."""
        lines = ["flush ruleset", "table inet faults {"]
        for hook, rules in ("input", inbound), ("output", outbound):
            lines += [f"chain {hook} {{ type filter hook {hook} priority 0;", *rules, "}"]
        self._run(["nft", "-f", "-"], [*lines, "}"])

    def processes(self):
        """The live processes in it, but for the one that holds it."""
        mine, found = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):  # A zombie has no namespace.
                if os.readlink(f"/proc/{process.pid}/ns/net") == mine and process.pid != self.pid:
                    found.append(process)
        return found

    def matched(self):
        """The number of packets that the rules with a `counter` have matched."""
        words = self._run(["nft", "list", "ruleset"]).split()
        return sum(int(words[at + 1]) for at, word in enumerate(words) if word == "packets")

    def traffic(self):
        """The bytes that it has received from the bridge, and sent to it."""
        fields = Path(f"/proc/{self.pid}/net/dev").read_text().partition("eth0:")[2].split()
        return int(fields[0]), int(fields[8])

    def ports(self):
        """The TCP ports that are listened on."""
        rows = self._run(["ss", "--no-header", "--listening", "--tcp", "--numeric"]).splitlines()
        return [int(row.split()[3].rpartition(":")[2]) for row in rows]

    def close(self):
        self._holder.communicate(timeout=WAIT)

    def _run(self, command, lines=()):
        text = "".join(f"{line}\n" for line in lines)
        done = subprocess.run([*self.enter, *command], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout


class Launcher:
    """Starts agents and scripts, in a namespace or outside, and ends them all."""

    def __init__(self, directory):
        self._directory = directory
        self._started = []
        # A socket's path is too short for `tmp_path`.
        self._sockets = tempfile.TemporaryDirectory(prefix="mesh-test-", dir="/tmp")

    def sites(self):
        """The directories of sockets that the jobs have now."""
        return list(Path(self._sockets.name).iterdir())

    def start(self, command, inside=None, env=()):
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        variables = {**os.environ, "MESH_RUNTIME_DIR": self._sockets.name, **dict(env)}
        command = [*(inside.enter if inside else ()), *map(str, command)]
        self._started.append(Script(command, directory, variables))
        return self._started[-1]

    def agent(self, listen, *options, inside=None):
        """Start `mesh host`. `address_of` waits for it."""
        return self.start([*MESH, "host", "--until-eof", "--listen", listen, *options], inside)

    def script(self, source, credentials, addresses, inside=None):
        """Start a controller, whose `attach()` gives the hosts at `addresses`."""
        program = _PREAMBLE + textwrap.dedent(source)
        return self.start([sys.executable, "-c", program, credentials or "", *addresses], inside)

    def end_all_but(self, spared):
        """End what was started. A descendant that outlives it is an error."""
        family = []
        for each in [each for each in self._started if each not in spared]:
            self._started.remove(each)
            if each.process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    family += each.children(recursive=True)
                each.process.kill()
            each.wait()
            each.process.stdin.close()
            print(f"stdout:\n{each.stdout[-3000:]}\nstderr:\n{each.stderr[-3000:]}")
        eventually(lambda: not any(is_alive(each.pid) for each in family))

    def close(self):
        self.end_all_but([])
        self._sockets.cleanup()


def address_of(agent):
    """Wait until an agent listens, and return where."""
    agent.expect("\n")
    return agent.stdout.split()[2]


class Network:
    """A controller's machine and some hosts, of which `a` and `b` are the first two."""

    def __init__(self, stack, hosts=2):
        def namespace(address=None):
            return stack.enter_context(contextlib.closing(Namespace(address)))

        switch = namespace()
        switch.ip("link add name bridge0 up type bridge")
        self.machines = [namespace(f"192.0.2.{number}") for number in range(1, hosts + 2)]
        self.controller, *self.hosts = self.machines
        self.a, self.b = self.hosts[:2]
        for number, machine in enumerate(self.machines):
            switch.ip(
                f"link add name port{number} type veth peer name eth0 netns {machine.pid}",
                f"link set port{number} master bridge0 up",
            )
            machine.ip(f"address add {machine.address}/24 dev eth0", "link set eth0 up")

    def cut(self, one, *others):
        """Drop every packet between `one` and the others."""
        one.filter(*(f"ip saddr {other.address} counter drop" for other in others))
        for other in others:
            other.filter(f"ip saddr {one.address} counter drop")

    def heal(self):
        for machine in self.machines:
            machine.filter()
