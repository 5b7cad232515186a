"""`guard PARENT COMMAND...` becomes COMMAND, which the kernel kills if the process PARENT dies.

Its parent has threads, so it cannot safely ask for that between fork and exec.
"""

import os
import signal
import sys

from mesh_server.host.processes import linux

if __name__ == "__main__":
    linux.signal_on_parent_death(signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        os.execv(sys.argv[2], sys.argv[2:])
