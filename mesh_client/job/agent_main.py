"""The `mesh` command, for an interpreter that was booted with its collector off."""

import gc
import sys

from mesh_client.cli.main import main

if __name__ == "__main__":
    gc.enable()
    sys.exit(main())
