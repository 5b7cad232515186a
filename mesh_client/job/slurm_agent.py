"""The entry point of each Slurm task: a host agent that writes its node and port to a file.

Its arguments are `DIRECTORY [STEM]`: the job's directory, and the file's name less ".port".
"""

import gc
import os
import sys
from pathlib import Path

from mesh_client.meshes.host_agent import serve
from mesh_server.host.network.interfaces import source_address
from mesh_server.model.address import Address
from mesh_server.transport.grpc.credentials import Credentials


def _own_address() -> str:
    """Return this node's address on the network that leads to `srun`, or "" if there is none."""
    try:
        return source_address(os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    except (KeyError, OSError):
        return ""


def announce(address: Address, directory: str, stem: str = "") -> None:
    """Write this task's port file. A shared log would not do: on NFS, others see it late."""
    stem = stem or f"host-{os.environ['SLURM_PROCID']}"
    partial = Path(directory, f"{stem}.partial")
    partial.write_text(f"{os.environ['SLURMD_NODENAME']} {address.port} {_own_address()}")
    partial.replace(partial.with_suffix(".port"))


if __name__ == "__main__":
    gc.enable()
    serve(
        "*:0",
        Credentials.load(sys.argv[1]),
        on_listening=lambda address: announce(address, *sys.argv[1:]),
    )
