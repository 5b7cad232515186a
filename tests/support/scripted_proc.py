"""An entry module for tests of the launcher: each proc runs the code in MESH_TEST_CODE.

The code gets a namespace that calls itself `__main__` but is not that module, as code that came
by value from a controller does.
"""

import json
import os
import signal
import subprocess
import sys

from mesh_server.host.processes import proc_setup, signals, template
from mesh_server.host.processes.interpreter_exit import exit_proc


def say(value):
    print(json.dumps(value))


if __name__ == "__main__":
    os.environ["SET_BY_AN_IMPORT"] = "yes"
    template.serve()
    signals.unblock()
    names = {"os": os, "signal": signal, "subprocess": subprocess, "sys": sys, "say": say}
    names |= {"proc_setup": proc_setup, "exit_proc": exit_proc}
    exec(os.environ["MESH_TEST_CODE"], {"__name__": "__main__", **names})
    exit_proc(0)
