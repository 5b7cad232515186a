"""The controller of `mesh run --monarch`: `python -m mesh_client.cli.aliased SCRIPT ARGS`."""

import sys

from mesh_client.monarch import aliases
from mesh_server.host.processes.run_main import run_as_main

if __name__ == "__main__":
    aliases.install()
    run_as_main(sys.argv[1:])
