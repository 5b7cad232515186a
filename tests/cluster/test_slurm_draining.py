"""A cancelled Slurm job drains: its batch script does not end it before the host agents have."""

import sys

from support import eventually
from support.slurm_cluster import cluster  # noqa: F401 (a fixture)

KILL_WAIT = 120  # The host agents exit by themselves, as soon as the script has ended.

SOURCE = """\
import os
from mesh_client.job import SlurmJob
from support import Runner

procs = SlurmJob({"hosts": 2}).state().hosts.spawn_procs()
runners, events = procs.spawn("runners", Runner).get(), procs.monitor().get()
print("up", flush=True)
next(event for event in events if event.kind == "draining")
print(runners.run.call(os.getenv, "SLURMD_NODENAME").get().values())
"""


def test_the_procs_of_a_cancelled_job_serve_on_while_it_drains(cluster, tmp_path):  # noqa: F811
    command = ["env", "-C", tmp_path, sys.executable, "-c", SOURCE]
    script = cluster.start(*command, env={"PYTHONPATH": ":".join(sys.path)})
    script.expect("up")
    cluster.ask("scancel", *cluster.queue())
    assert script.wait() == 0, script.stderr
    assert "['alpha', 'beta']" in script.stdout
    eventually(lambda: not cluster.ask("squeue", "-h"))
