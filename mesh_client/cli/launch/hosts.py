"""The option `--hosts`, which `mesh run` and `mesh exec` share."""

import argparse

from mesh_client.meshes.context import this_host
from mesh_client.meshes.hosts_and_procs import HostMesh


def add_option(parser: argparse.ArgumentParser) -> None:
    """Add `--hosts` to a command."""
    parser.add_argument("--hosts", metavar="NAME", help="hosts of mesh.toml (default: this one)")


def chosen(options: argparse.Namespace) -> HostMesh:
    """Return the hosts that the option names, in one dimension. This starts their job."""
    if options.hosts is None:
        return this_host().flatten("hosts")
    from mesh_client.job import hosts_from_config  # Late, so that other commands start faster.

    return hosts_from_config(options.hosts).flatten("hosts")
