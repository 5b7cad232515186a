"""The controller of `mesh run --monarch`: `python -m mesh_client.cli.aliased SCRIPT ARGS`."""

import sys

from mesh_client import aliasing
from mesh_client.programs import run_as_main

if __name__ == "__main__":
    aliasing.install()
    run_as_main(sys.argv[1:])
