"""The coordinator's entry point. Its arguments are `ENTRY [torch]`; procs run the module ENTRY.

It imports the modules that procs also need, forks the first template (the process from which procs
are forked), and only then imports the coordinator's own modules, so that procs do not carry them.
"""

import gc
import importlib
import os
import sys
from collections.abc import Callable

import uvloop

import mesh_server.agent.server  # noqa: F401 (the template inherits it)
from mesh_server.host.processes import signals
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.model import descriptors
from mesh_server.model.job_directory import JobDirectory


async def _serve(
    job_dir: JobDirectory, processes: ProcessLauncher, adopt: Callable[[], object]
) -> None:
    adopt()
    rest = importlib.import_module("mesh_server.coordinator.main")
    gc.freeze()  # A collection would copy every page that is shared with the template.
    gc.enable()
    await rest.serve(job_dir, processes)


def main(entry: str, preload_torch: bool) -> None:
    """Serve the job that the environment names. Its procs run the module `entry`."""
    signals.block()  # Until `serve` has its handlers.
    descriptors.raise_limit()
    job_dir = JobDirectory.from_environ(os.environ)
    processes = ProcessLauncher(entry, job_dir.path)
    adopt = processes.fork_template(preload_torch=preload_torch)
    uvloop.run(_serve(job_dir, processes, adopt))


if __name__ == "__main__":
    main(sys.argv[1], "torch" in sys.argv[2:])
