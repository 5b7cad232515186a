"""A real Slurm of two nodes, in a network namespace that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support import WAIT, eventually
from support.network import Launcher, Namespace, require_namespaces
from support.scripts import Family, adopting_orphans

NODES = {"alpha": "127.0.0.11", "beta": "127.0.0.12"}
"""No resolver knows these names, so only NodeAddr leads to the nodes."""

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "sinfo")
_CONFIGURATION = """\
ClusterName=mesh
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
KillWait={kill_wait}
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
{nodes}
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    """Runs the daemons, and the commands of a user on the login node."""

    def __init__(self, home):
        self.home = home
        self._namespace = Namespace()
        self._launcher = Launcher(home)
        self._env = {"SLURM_CONF": str(home / "slurm.conf")}
        self._daemons = []
        self._family = Family()

    def boot(self, kill_wait):
        # With 127.0.0.1 alone, getaddrinfo's AI_ADDRCONFIG finds no IPv4 address.
        self._namespace.ip(*(f"address add {address}/8 dev lo" for address in NODES.values()))
        home, host = self.home, socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={host} NodeAddr={address} Port={port} CPUs=8"
            for port, (name, address) in enumerate(NODES.items(), 7001)
        )
        settings = _CONFIGURATION.format(home=home, host=host, nodes=nodes, kill_wait=kill_wait)
        (home / "slurm.conf").write_text(settings)
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "pid-file": "pid", "seed-file": "seed", "socket": "socket"}
        options = [f"--{option}={home}/munge.{suffix}" for option, suffix in files.items()]
        self._daemons.append(self.start("munged", "--foreground", "--force", *options))
        eventually((home / "munge.socket").exists)
        self._daemons.append(self.start("slurmctld", "-D", "-c"))
        eventually(lambda: "Running as primary" in self._daemons[-1].stderr)
        self._daemons += [self.start("slurmd", "-D", "-N", name) for name in NODES]
        eventually(lambda: self.ask("sinfo", "-h", "-p", "main", "-o", "%D %t") == ["2 idle"])

    def start(self, *command, env=()):
        """Start a `Script` that can reach the cluster."""
        return self._launcher.start(command, self._namespace, {**self._env, **dict(env)})

    def ask(self, *command):
        """Return the lines that a command prints."""
        done = subprocess.run(
            [*self._namespace.enter, *command],
            env={**os.environ, **self._env},
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=WAIT,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def queue(self, columns="%i"):
        """A line for each job that waits or runs."""
        return self.ask("squeue", "-h", "--states=PENDING,RUNNING", "--sort=i", "-o", columns)

    def agent(self, job, node):
        """The process of a job's host agent on a node."""
        wanted = {"SLURM_JOB_ID": job, "SLURMD_NODENAME": node}.items()
        for process in self._family.members():
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()
                is_agent = "mesh_client.job.slurm_agent" in words and words[0] == sys.executable
                if is_agent and wanted <= process.environ().items():
                    return process
        raise LookupError(f"job {job} has no agent on {node}")

    def close(self):
        """Kill what the cluster started. Its steps detach, and are adopted by this process."""
        self._family.kill()
        self._launcher.close()
        self._namespace.close()


@pytest.fixture(scope="module")
def cluster(request):
    """A `Cluster` whose nodes are idle. A file's `KILL_WAIT` sets the seconds before SIGKILL."""
    require_namespaces()
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"a Slurm cluster needs {', '.join(missing)}")
    # A socket's path is too short for `tmp_path`.
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as home,
        adopting_orphans(),
        contextlib.closing(Cluster(Path(home))) as cluster,
    ):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_")):
                patch.delenv(name)
        cluster.boot(getattr(request.module, "KILL_WAIT", 5))
        yield cluster
