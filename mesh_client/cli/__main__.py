"""`python -m mesh_client.cli` is `mesh`."""

import sys

from mesh_client.cli.main import main

sys.exit(main())
