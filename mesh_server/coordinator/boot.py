"""The coordinator's first code, which imports little so that a template can start beside it."""

import importlib
import os
import resource

import uvloop

from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.model.site import Site


async def _start(entry: str, preload_torch: bool) -> None:
    site = Site.from_environ(os.environ)
    processes = ProcessLauncher(entry, site.directory)
    processes.prepare(preload_torch=preload_torch)
    await importlib.import_module("mesh_server.coordinator.main").serve(site, processes)


def main(entry: str, preload_torch: bool) -> None:
    """Serve the job that the environment names. Its procs run the module `entry`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_start(entry, preload_torch))
