"""`python -m mesh_client.cli` is `mesh`."""

import gc
import sys

from mesh_client.cli.main import main

gc.enable()  # A `ProcessJob` starts this module through `boot.py`, which turns the collector off.
sys.exit(main())
