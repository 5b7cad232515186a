"""What a template kills as it ends."""

import subprocess
import sys

from support import WAIT, eventually, is_alive

# The pause stands for a child that takes longer to die than its killer waits.
PROGRAM = """
import subprocess
from mesh_server.host.processes import linux, orphans

linux.adopt_orphans()
child = subprocess.Popen(["sh", "-c", "sleep 100 & echo $!; wait"], stdout=subprocess.PIPE)
print(int(child.stdout.readline()))
orphans._POLL_SECONDS = orphans._KILL_SECONDS
list(orphans.kill_descendants())
"""


def test_the_children_of_a_proc_that_is_slow_to_die_are_killed_too():
    grandchild = int(subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=WAIT))
    eventually(lambda: not is_alive(grandchild), 10)
