"""An entry module for tests of the launcher: each proc runs the code in MESH_TEST_CODE.

The code gets a namespace that calls itself `__main__` but is not that module, as code that came
by value from a controller does.
"""

import json
import os
import signal
import subprocess
import sys

from mesh_server.host.processes import proc_setup, template


def say(value):
    print(json.dumps(value))


if __name__ == "__main__":
    os.environ["SET_BY_AN_IMPORT"] = "yes"
    template.serve()
    names = {"os": os, "signal": signal, "subprocess": subprocess, "sys": sys, "say": say}
    exec(os.environ["MESH_TEST_CODE"], {"__name__": "__main__", "proc_setup": proc_setup, **names})
    proc_setup.exit_proc(0)
