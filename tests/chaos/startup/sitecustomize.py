"""Python imports this as it starts, which is how patches reach every process of a job."""

import os

from chaos import patches

for name in os.environ.get("CHAOS_PATCHES", "").split():
    getattr(patches, name)()
