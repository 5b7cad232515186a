"""A container's CPU quota, which is far below the cores that its processes can see."""

import subprocess
import sys

from support import WAIT
from support.network import require_namespaces

LIMITED = """
mount -t tmpfs limits /sys/fs/cgroup &&
echo 150000 100000 > /sys/fs/cgroup/cpu.max &&
echo 1073741824 > /sys/fs/cgroup/memory.max &&
unset OMP_NUM_THREADS && exec "$@"
"""

SCRIPT = """
import os
from mesh_client import Actor, endpoint, this_host

class Probe(Actor):
    @endpoint
    def threads(self):
        return os.environ["OMP_NUM_THREADS"]

host = this_host().resources().get().item()
probe = this_host().spawn_procs().spawn("probe", Probe)
print(host.cores, host.memory, probe.threads.call_one().get())
"""


def test_resources_and_thread_shares_keep_within_the_cgroup():
    require_namespaces()
    command = ["unshare", "--mount", "sh", "-c", LIMITED, "sh", sys.executable, "-c", SCRIPT]
    assert subprocess.check_output(command, text=True, timeout=WAIT) == "1 1073741824 1\n"
