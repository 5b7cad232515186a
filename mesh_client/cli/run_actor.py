"""The actor that runs the user's script on each rank of `mesh run`."""

import os
from pathlib import Path

from mesh_client.actors.actor import endpoint
from mesh_client.spmd import SPMDActor
from mesh_server.host.processes.run_main import run_as_main


class ScriptRank(SPMDActor):
    """One rank of a torchrun script."""

    @endpoint
    def run(self, directory: Path, program: list[str]) -> None:
        """Run the program, in `directory` if this host has it. An exit with a status raises."""
        if directory.is_dir():
            os.chdir(directory)
        run_as_main(program)
