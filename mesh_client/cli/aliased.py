"""The controller of `mesh run --monarch`: `python -m mesh_client.cli.aliased SCRIPT ARGS`."""

import sys

from mesh_client.calls.features import register_feature
from mesh_server.host.processes.run_main import run_as_main

if __name__ == "__main__":
    register_feature("mesh_client.monarch.aliases")
    run_as_main(sys.argv[1:])
